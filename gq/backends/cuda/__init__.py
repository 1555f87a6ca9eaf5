"""The CUDA backend: plans of generated kernels, run by a GPU or by the emulator."""

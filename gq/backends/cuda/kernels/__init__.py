"""One module for each family of kernels: when it applies, what it costs, how it is launched."""

"""The stages of `bench/gpu_suite.py`."""

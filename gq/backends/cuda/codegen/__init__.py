"""From formulas to CUDA C++."""

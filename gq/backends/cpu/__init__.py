"""The CPU backend.

The modules here plan: they choose kernels, pack weights and fill in the records of `jobs`. The
code that runs is in `kernels`, which is imported, and Numba with it, only when the cache misses.
"""

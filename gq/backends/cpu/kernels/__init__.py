"""The code that runs, as Numba functions of integers.

A kernel is named by a factory `(isa, *parameters)` that returns such a function. `drivers` and
`scheduler` hold the loop nests, in plain Python. They call, by address, the vector kernels of the
other modules, whose bodies are intrinsics. So a new formula compiles one small loop and no more.
"""

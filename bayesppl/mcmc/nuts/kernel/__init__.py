"""The Numba kernels of a chain. They are independent of the model, so they are compiled once and cached.

Each module lists its functions in `HELPERS`, for `compile_kernel`. None of them allocates memory.
"""

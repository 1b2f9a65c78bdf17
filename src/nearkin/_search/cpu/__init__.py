"""The search strategies and their Numba kernels."""

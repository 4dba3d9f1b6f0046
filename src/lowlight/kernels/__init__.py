"""Numba kernels for the CPU, and the compiler decorators and SIMD types that they are written with."""

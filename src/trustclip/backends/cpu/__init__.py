"""Numba kernels, written over the explicit vectors of `simd`."""

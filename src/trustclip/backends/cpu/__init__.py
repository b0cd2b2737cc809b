"""Numba kernels. Those of the losses are here, written over the explicit vectors of `vectors`."""

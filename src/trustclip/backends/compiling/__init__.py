"""Every hook into Numba's compiler and its cache. They make a first run shorter."""

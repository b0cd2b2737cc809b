"""The kernels of the compiled engine's layers, and of Adam."""

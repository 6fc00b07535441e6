"""Compiles, caches and runs kernels, on CPU threads or on a GPU."""

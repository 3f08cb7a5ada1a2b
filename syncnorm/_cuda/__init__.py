"""Compiles, loads and launches kernels. CuPy is imported only when one of them is needed."""

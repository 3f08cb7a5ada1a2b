"""Compiles, loads and launches kernels."""

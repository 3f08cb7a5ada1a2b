"""Batch norm on CUDA."""

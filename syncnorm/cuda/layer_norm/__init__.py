"""The layer norm on CUDA."""

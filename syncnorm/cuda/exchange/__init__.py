"""The kernels and the host memory of the exchange."""

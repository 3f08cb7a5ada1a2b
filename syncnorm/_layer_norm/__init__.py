"""The fused layer norm: module, functional, autograd, and the steps under it."""

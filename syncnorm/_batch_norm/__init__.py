"""Synchronised batch norm: module, functional, autograd, and the local steps under it."""

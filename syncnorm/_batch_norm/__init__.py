"""Synchronised batch norm. A layer's `forward` calls the engine with `norm`, which describes it."""

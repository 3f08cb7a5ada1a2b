"""The fused layer norm. `module` calls the engine with `norm`, its description."""

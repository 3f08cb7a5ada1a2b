"""The layer norm's steps in plain torch: the twins of the CUDA kernels."""

from typing import Any

import torch
from torch import Tensor

from .._engine.norm import Call, Spec, accumulator
from . import formulas
from .call import Inputs, drop_threshold, drops_and_scale, z_dtype


def _keep_mask(spec: Spec, seed: Tensor | None) -> Tensor | None:
    if seed is None:
        return None
    generator = torch.Generator().manual_seed(int(seed))
    draws = torch.empty(spec.shape, dtype=torch.int32, device="cpu")
    return draws.random_(65536, generator=generator) >= drop_threshold(spec.options)


def forward(call: Call, given: Any, made: Any) -> None:
    options, wide = call.spec.options, accumulator(given.input.dtype)
    z, mask = given.input.to(wide), _keep_mask(call.spec, given.seed)
    z = z if given.input_bias is None else z + given.input_bias
    z = formulas.dropout(z, mask, drops_and_scale(options)[1], given.row_scale)
    z = (z if given.residual is None else z + given.residual).to(z_dtype(call.spec))
    output, mean, rstd = formulas.normalise(z.to(wide), options.eps, options.rms)
    if given.weight is not None:
        output *= formulas.gain(given.weight, options)
    made.output.copy_(output if given.bias is None else output.add_(given.bias))
    if made.z is not None:
        made.z.copy_(z)
    if made.mask is not None:
        made.mask[...] = True if mask is None else mask
    if made.stats is not None:
        torch.stack([mean.squeeze(-1), rstd.squeeze(-1)], out=made.stats)


def backward(call: Call, given: Any, made: Any) -> None:
    (mean, rstd), mask = given.stats.unsqueeze(-1), _keep_mask(call.spec, given.seed)
    targets = [getattr(made, f"grad_{name}") for name in Inputs._fields[:5]]
    needs = [target is not None for target in targets]
    found = formulas.gradients(given, (given.z - mean) * rstd, rstd, mask, call.spec.options, needs)
    for target, gradient in zip(targets, found, strict=True):
        if target is not None:
            target.copy_(gradient)

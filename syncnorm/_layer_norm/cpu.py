"""The layer norm's steps in plain torch: the twin of the CUDA kernels. See `Steps`."""

import torch
from torch import Tensor

from .._checks import accumulator
from . import formulas
from .steps import SEEDS, GradientTypes, Options, drop_threshold


def draw_seed(input: Tensor) -> Tensor:
    return torch.randint(SEEDS, (1,), device=input.device)


def _keep_mask(seed: Tensor | None, like: Tensor, p: float) -> Tensor | None:
    if seed is None:
        return None
    generator = torch.Generator().manual_seed(int(seed))
    draws = torch.empty_like(like, dtype=torch.int32).random_(65536, generator=generator)
    return draws >= drop_threshold(p)


def forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_bias: Tensor | None,
    seed: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    wide = accumulator(input.dtype)
    mask = _keep_mask(seed, input, options.p)
    z = input.to(wide) if input_bias is None else input.to(wide) + input_bias
    z = formulas.dropout(z, mask, options.scale)
    z = (z if residual is None else z + residual).to(options.z_dtype)
    output, mean, rstd = formulas.normalise(z.to(wide), options.eps, options.rms)
    if weight is not None:
        output *= weight
    if bias is not None:
        output += bias
    if options.wants_mask and mask is None:
        mask = torch.ones_like(input, dtype=torch.bool)
    return (
        output.to(input.dtype),
        (z.clone() if z is input else z) if options.wants_z else None,
        mask if options.wants_mask else None,
        torch.stack([mean.flatten(), rstd.flatten()]) if options.wants_stats else None,
    )


def backward(
    grad_output: Tensor,
    grad_z: Tensor | None,
    z: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    seed: Tensor | None,
    options: Options,
    types: GradientTypes,
) -> list[Tensor | None]:
    mean, rstd = stats.view(2, *z.shape[:-1], 1)
    mask = _keep_mask(seed, z, options.p)
    return formulas.gradients(
        grad_output,
        grad_z,
        (z - mean) * rstd,
        rstd,
        weight,
        mask,
        options.scale,
        options.rms,
        types,
    )

"""The fused layer norm in differentiable torch ops: for the CPU, tracers and double backward."""

import torch
from torch import Tensor


def dropout(values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    values = values if scale == 1 else values * scale
    return values if mask is None else torch.where(mask, values, 0)


def normalise(z: Tensor, eps: float, rms: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised rows, their means and their rstd."""
    if rms:
        mean, deviation = torch.zeros_like(z[..., :1]), z
    else:
        mean = z.mean(-1, keepdim=True)
        deviation = z - mean
        remainder = deviation.mean(-1, keepdim=True)  # What rounding took from the mean.
        mean, deviation = mean + remainder, deviation - remainder
    rstd = (deviation.square().mean(-1, keepdim=True) + eps).rsqrt()
    return deviation * rstd, mean, rstd


def gradients(
    grad_output: Tensor,
    grad_z: Tensor | None,
    normalised: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    scale: float,
    rms: bool,
    types: tuple[torch.dtype | None, ...],
) -> list[Tensor | None]:
    """The input, residual, weight, bias and input-bias gradients, for those that have a type."""
    grad_output = grad_output.to(normalised.dtype)
    g = grad_output if weight is None else grad_output * weight
    centred = g if rms else g - g.mean(-1, keepdim=True)
    at_z = (centred - normalised * (g * normalised).mean(-1, keepdim=True)) * rstd
    if grad_z is not None:
        at_z = at_z + grad_z
    at_input = dropout(at_z, mask, scale)

    def column_sums(values: Tensor) -> Tensor:
        return values.reshape(-1, values.shape[-1]).sum(0)

    formulas = (
        lambda: at_input,
        lambda: at_z,
        lambda: column_sums(grad_output * normalised),
        lambda: column_sums(grad_output),
        lambda: column_sums(at_input),
    )
    return [None if t is None else f().to(t) for f, t in zip(formulas, types, strict=True)]

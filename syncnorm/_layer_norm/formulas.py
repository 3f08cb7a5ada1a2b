"""The fused layer norm in differentiable torch ops: for the CPU, tracers and double backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._engine.gate import strided
from .._engine.ops import TracedPlan
from .call import Inputs, Options, check_row_scale, check_settings, drops_and_scale


def dropout(values: Tensor, mask: Tensor | None, scale: float, row_scale: Tensor | None) -> Tensor:
    values = values if scale == 1 else values * scale
    values = values if row_scale is None else values * row_scale.detach()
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


def widen(z: Tensor) -> Tensor:
    return z.to(torch.promote_types(z.dtype, torch.float32))


def gain(weight: Tensor, options: Options) -> Tensor:
    """What a normalised value is multiplied by. In 16 bits, the 1 would cost it digits."""
    return 1 + widen(weight) if options.zero_centered_weight else weight


def forward(inputs: Inputs, options: Options, *_: bool) -> tuple[Any, ...]:
    """The mask is drawn by torch."""
    input, residual, weight, bias, input_bias, row_scale = inputs
    check_settings(options.p, options.eps, options.mode, options.out_dtype)
    if isinstance(input, Tensor) and not input.is_nested:
        check_row_scale(row_scale, input)
    drops, scale = drops_and_scale(options)
    mask = torch.rand_like(input, dtype=torch.float32) >= options.p if drops else None
    z = dropout(input if input_bias is None else input + input_bias, mask, scale, row_scale)
    z = z if residual is None else (z + residual).to(residual.dtype)
    z = z.float() if options.residual_in_fp32 else z.to(input.dtype) if residual is None else z
    weight = None if weight is None else gain(weight, options)
    output = _layer_norm(widen(z), weight, bias, options).to(options.out_dtype or input.dtype)
    if options.return_mask and mask is None:
        mask = torch.ones_like(input, dtype=torch.bool)
    stats = normalise(widen(z), options.eps, options.rms)[1:] if options.return_stats else ()
    return output, z, mask, [each.squeeze(-1).detach() for each in stats]


def _layer_norm(z: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options) -> Tensor:
    if not options.rms and weight is not None:  # As one op, which runtimes have kernels for.
        shift = None if bias is None else bias.to(z.dtype)
        return F.layer_norm(z, weight.shape, weight.to(z.dtype), shift, options.eps)
    if not options.rms and isinstance(z, Tensor) and z.is_nested:
        return F.layer_norm(z, (z.size(-1),), None, bias, options.eps)
    output = normalise(z, options.eps, options.rms)[0]
    output = output if weight is None else output * weight
    return output if bias is None else output + bias


def backward(plan: Any, given: Any, needs: Sequence[bool], _: object) -> list[Tensor | None]:
    spec, mask = plan.spec, None
    if given.seed is not None:  # Only the steps know how the mask is drawn from it.
        options = spec.options._replace(prenorm=False, return_mask=True, return_stats=False)
        zeros = Inputs(torch.zeros(spec.shape, dtype=spec.types.input, device=spec.device))
        mask = TracedPlan(spec.norm.spec(zeros, options, False, True)).run(
            zeros, None, 0, given.seed
        )[2]
    normalised, _, rstd = normalise(widen(given.z), spec.options.eps, spec.options.rms)
    found = gradients(given, normalised, rstd, mask, spec.options, needs)
    return [g if g is None else g.to(dtype) for g, dtype in zip(found, spec.types, strict=False)]


def gradients(
    given: Any, normalised: Tensor, rstd: Tensor, mask: Tensor | None, options: Options, needs: Any
) -> list[Tensor | None]:
    """Those of the input, the residual, the weight, the bias and the input's bias, if needed."""
    grad_output = strided(given.grad_output).to(normalised.dtype)
    g = grad_output if given.weight is None else grad_output * gain(given.weight, options)
    centred = g if options.rms else g - g.mean(-1, keepdim=True)
    at_z = (centred - normalised * (g * normalised).mean(-1, keepdim=True)) * rstd
    if given.grad_z is not None:
        at_z = at_z + strided(given.grad_z)
    at_input = dropout(at_z, mask, drops_and_scale(options)[1], given.row_scale)

    def column_sums(values: Tensor) -> Tensor:
        return values.reshape(-1, values.shape[-1]).sum(0)

    formulas = (
        lambda: at_input,
        lambda: at_z,
        lambda: column_sums(grad_output * normalised),
        lambda: column_sums(grad_output),
        lambda: column_sums(at_input),
    )
    return [
        formula() if is_needed else None for formula, is_needed in zip(formulas, needs, strict=True)
    ]

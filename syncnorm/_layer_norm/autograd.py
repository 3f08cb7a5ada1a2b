"""Connects the layer norm's two steps to autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._tracing import wants_double_backward
from . import formulas, ops
from .steps import GradientTypes, Options, Steps


class Call(NamedTuple):
    """All that follows from a call's settings and the form of its tensors."""

    steps: Steps
    options: Options
    returns_z: bool
    returns_stats: bool
    dtype: torch.dtype  # Of the input and the output.
    gradients: GradientTypes
    is_shared: bool  # The residual's gradient is the input's, and so is not in `gradients`.


class LayerNormFunction(torch.autograd.Function):
    """Returns the output, then those of z, the mask and the statistics that the call asks for.

    Without `wants_z`, z is the input itself, or backward will not run.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        input_bias: Tensor | None,
        seeded_call: tuple[Tensor | None, Call],
    ) -> tuple[Tensor, ...]:
        seed, call = seeded_call
        output, z, mask, stats = call.steps.forward(
            input, residual, weight, bias, input_bias, seed, call.options
        )
        ctx.save_for_backward(input if z is None else z, weight, stats, seed)
        ctx.call = call
        results: list[Any] = [output, z] if call.returns_z else [output]
        if mask is not None:
            results.append(mask)
        if call.returns_stats:
            results.append(stats)
            ctx.mark_non_differentiable(stats)
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        steps, options, returns_z, _, dtype, types, is_shared = ctx.call
        z, weight, stats, seed = ctx.saved_tensors
        grad_output, grad_z = gradients[0], gradients[1] if returns_z else None
        if grad_output is None:  # Only z was used.
            grad_output = torch.zeros_like(z, dtype=dtype)
            types = types[0], types[1], None, None, types[4]
        grad_z = None if grad_z is None else grad_z.contiguous()

        backward = _differentiable_backward if wants_double_backward() else steps.backward
        results = backward(grad_output.contiguous(), grad_z, z, weight, stats, seed, options, types)
        if is_shared:
            results[1] = results[0]
        return *results, None


def _differentiable_backward(
    grad_output: Tensor,
    grad_z: Tensor | None,
    z: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    seed: Tensor | None,
    options: Options,
    types: GradientTypes,
) -> list[Tensor | None]:
    mask = None
    if seed is not None:
        only_mask = options._replace(wants_z=False, wants_mask=True, wants_stats=False)
        mask = ops.forward(z.detach(), None, None, None, None, seed, only_mask)[2]
    normalised, _, rstd = formulas.normalise(z.to(stats.dtype), options.eps, options.rms)
    return formulas.gradients(
        grad_output, grad_z, normalised, rstd, weight, mask, options.scale, options.rms, types
    )

"""Connects the layer norm's two steps to autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._tracing import wants_double_backward
from . import formulas
from .steps import Options, Steps


class LayerNormFunction(torch.autograd.Function):
    """Returns the output, then z and the mask if they are wanted, then the statistics if asked.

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
        call: tuple[Steps, Options, Tensor | None, bool, bool],
    ) -> tuple[Tensor, ...]:
        steps, options, seed, return_z, return_stats = call
        output, z, mask, stats = steps.forward(
            input, residual, weight, bias, input_bias, seed, options
        )
        ctx.save_for_backward(input if z is None else z, weight, stats, seed)
        results = [output]
        # In eager mode z is always a result, as double backward reaches the inputs through it.
        returns_z = z is not None and (return_z or not is_dynamo_compiling())
        if z is not None and returns_z:
            results.append(z)
        if mask is not None:
            results.append(mask)
        if stats is not None and return_stats:
            results.append(stats)
            ctx.mark_non_differentiable(stats)
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        tensors = input, residual, weight, bias, input_bias
        ctx.call = steps, options, returns_z, [None if t is None else t.dtype for t in tensors]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        steps, options, returns_z, dtypes = ctx.call
        z, weight, stats, seed = ctx.saved_tensors
        needs = ctx.needs_input_grad
        types = [dtypes[i] if needs[i] else None for i in range(5)]
        grad_output, grad_z = gradients[0], gradients[1] if returns_z else None
        if grad_output is None:  # Only z was used.
            grad_output = torch.zeros_like(z, dtype=dtypes[0])
            types[2] = types[3] = None

        if wants_double_backward():
            mask = None
            if seed is not None:
                with torch.no_grad():
                    only_mask = options._replace(wants_z=False, wants_mask=True, wants_stats=False)
                    mask = steps.forward(z, None, None, None, None, seed, only_mask)[2]
            normalised, _, rstd = formulas.normalise(z.to(stats.dtype), options.eps, options.rms)
            return *formulas.gradients(
                grad_output,
                grad_z,
                normalised,
                rstd,
                weight,
                mask,
                options.scale,
                options.rms,
                tuple(types),
            ), None

        # With nothing between them, the input and the residual have one gradient.
        is_shared = seed is None and options.scale == 1 and types[0] == types[1]
        if is_shared:
            types[1] = None
        grad_z = None if grad_z is None else grad_z.contiguous()
        results = steps.backward(
            grad_output.contiguous(), grad_z, z, weight, stats, seed, options, tuple(types)
        )
        if is_shared:
            results[1] = results[0]
        return *results, None

"""Connects a layer-norm plan to autograd."""

from typing import Any

import torch
from torch import Tensor

from .._backend import warn_of_formulas
from .._gate import is_beyond_kernels, strided
from .._plan_cache import record
from .._torch.tensors import may_have_tangents
from . import formulas, ops
from .call import Incoming, Inputs, Saved, Spec, Types
from .plan import EagerPlan, Plan


class LayerNormFunction(torch.autograd.Function):
    """Returns the plan's `Results`, up to the last that is asked for. z is among them whenever it
    is made, as double backward reaches the inputs through it."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        input_bias: Tensor | None,
        row_scale: Tensor | None,
        plan: Plan,
    ) -> tuple[Tensor | None, ...]:
        seed = plan.steps.draw_seed() if plan.drops else None
        inputs = record(Inputs, (input, residual, weight, bias, input_bias, row_scale))
        output, z, mask, stats = plan.steps.forward(inputs, seed)
        ctx.save_for_backward(input if z is None else z, weight, stats, row_scale)
        ctx.call = plan, seed  # No hook sees the seed, since one that rounds would change the mask.
        ctx.set_materialize_grads(False)
        if plan.returns_stats:
            ctx.mark_non_differentiable(stats)
            return output, z, mask, stats
        return (output, z) if mask is None else (output, z, mask)

    @staticmethod
    def backward(ctx: Any, grad_output: Any, grad_z: Any, *_: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        plan, seed = ctx.call
        saved = record(Saved, ctx.saved_tensors)
        needs, is_shared = plan.needs(ctx.needs_input_grad[:6])
        if grad_output is None:  # Only z was used.
            spec = plan.spec
            grad_output = torch.zeros(spec.shape, dtype=spec.out_dtype, device=spec.device)
            needs = needs._replace(weight=None, bias=None)

        incoming, needs_formulas = record(Incoming, (grad_output, grad_z)), torch.is_grad_enabled()
        tensors, is_eager = (*incoming, *saved), type(plan) is EagerPlan
        if (
            not is_eager
            or may_have_tangents()
            or not plan.backward_gates[grad_z is not None].knows(tensors)
        ):
            if is_beyond_kernels(tensors, is_eager):
                warn_of_formulas(grad_output)
                needs_formulas = True
            elif not needs_formulas:
                incoming, saved = plan.admit_backward(incoming, saved)
        if needs_formulas:
            results = _differentiable_backward(plan.spec, incoming, saved, seed, needs)
        else:
            results = plan.steps.backward(incoming, saved, seed, needs)
        if is_shared:
            results[1] = results[0]
        return *results, None, None


def _differentiable_backward(
    spec: Spec, incoming: Incoming, saved: Saved, seed: Tensor | None, needs: Types
) -> list[Tensor | None]:
    mask = None if seed is None else ops.keep_mask(spec, seed)
    options = spec.options
    normalised, _, rstd = formulas.normalise(formulas.widen(saved.z), options.eps, options.rms)
    dense = Incoming(*(None if each is None else strided(each) for each in incoming))  # type: ignore[arg-type]
    return formulas.gradients(dense, normalised, rstd, saved, mask, options, needs)

"""Connects a layer-norm plan to autograd: by a node of the C++ interpreter, or one in Python."""

from typing import Any

import torch
from torch import Tensor

from .._backend import warn_of_formulas
from .._gate import is_beyond_kernels, strided
from .._native import loader
from .._program.ops import Guards
from .._program.runner import Node
from .._torch.autograd import direct_apply
from .._torch.tensors import may_have_tangents
from . import formulas, ops, programs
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
        inputs = Inputs(input, residual, weight, bias, input_bias, row_scale)
        output, z, mask, stats = results = plan.steps.forward(inputs, seed)
        ctx.save_for_backward(*Saved.of(inputs, results))
        ctx.call = plan, seed  # No hook sees the seed, since one that rounds would change the mask.
        ctx.set_materialize_grads(False)
        if plan.spec.options.return_stats:
            ctx.mark_non_differentiable(stats)
            return output, z, mask, stats
        return (output, z) if mask is None else (output, z, mask)

    @staticmethod
    def backward(ctx: Any, grad_output: Any, grad_z: Any, *_: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        plan, seed = ctx.call
        tensors = grad_output, grad_z, *ctx.saved_tensors, seed
        return *_backward(plan, None, 0, ctx.needs_input_grad[:5], *tensors), None, None


def _backward(plan: Any, _: None, __: int, flags: tuple[bool, ...], *given: Any) -> list[Any]:
    grad_output, grad_z, *rest, seed = given
    saved, (needs, is_shared) = Saved(*rest), plan.needs(flags)
    if grad_output is None:  # Only z was used.
        spec = plan.spec
        grad_output = torch.zeros(spec.shape, dtype=spec.out_dtype, device=spec.device)
        needs = needs._replace(weight=None, bias=None)

    incoming, needs_formulas = Incoming(grad_output, grad_z), torch.is_grad_enabled()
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
    return results


def _differentiable_backward(
    spec: Spec, incoming: Incoming, saved: Saved, seed: Tensor | None, needs: Types
) -> list[Tensor | None]:
    mask = None if seed is None else ops.keep_mask(spec, seed)
    options = spec.options
    normalised, _, rstd = formulas.normalise(formulas.widen(saved.z), options.eps, options.rms)
    dense = Incoming(*(None if each is None else strided(each) for each in incoming))  # type: ignore[arg-type]
    return formulas.gradients(dense, normalised, rstd, saved, mask, options, needs)


def _backward_program(plan: EagerPlan, needs: tuple[bool, ...], given: tuple[bool, ...]) -> Any:
    guards = Guards(plan.backward_forms(given[1]), programs.BACKWARD_VECTORS)
    return programs.backward, (True, given[1], *plan.needs(needs)), guards


_apply_in_python = direct_apply(LayerNormFunction)
_NODE = Node("LayerNormFunctionBackward", 5, 2, 4, _backward_program, _backward)


def native_function(plan: EagerPlan) -> Any:
    """None unless the C++ interpreter can be the plan's node."""
    if plan.function is None and plan.runner is not None and loader.interpreter():
        guards = Guards(plan.forms(), programs.FORWARD_VECTORS)
        plan.function = plan.runner.function(_NODE, programs.whole_forward, (), guards)
    return plan.function


def apply(plan: EagerPlan, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The tensors have passed the gate."""
    function = native_function(plan)
    return (function and function(plan, inputs, None, 0)) or _apply_in_python(*inputs, plan)

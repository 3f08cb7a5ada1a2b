"""Connects a batch-norm plan to autograd: by a node of the C++ interpreter, or one in Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend import warn_of_formulas
from .._distributed.exchange import Exchange
from .._distributed.mismatch import is_backward_needed
from .._gate import is_beyond_kernels
from .._native import loader
from .._program.ops import Guards
from .._program.runner import Node
from .._torch.autograd import direct_apply
from .._torch.tensors import is_traced, may_have_tangents
from . import formulas, programs
from .algorithm import Gradients
from .call import Inputs, Needs, Saved
from .plan import EagerPlan, Plan, ProgramPlan


class SyncBatchNormFunction(torch.autograd.Function):
    """The four tensors that can get a gradient are those of `inputs`, given again for autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: tuple[Plan, Inputs, Exchange | None, int],
    ) -> Tensor:
        plan, inputs, exchange, identity = call
        output, *saved, statistics = plan.forward(inputs, exchange, identity)
        if output is input:
            ctx.mark_dirty(input)
        ctx.save_for_backward(*saved)
        # No hook sees the statistics, since one that rounds would ruin them.
        ctx.call, ctx.statistics = (plan, exchange, identity), statistics
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:  # type: ignore[override]
        needs, tensors = ctx.needs_input_grad[:4], (gradient, *ctx.saved_tensors, ctx.statistics)
        return *_backward(*ctx.call, needs, *tensors)[:4], None


def _backward(
    plan: Plan, exchange: Exchange | None, identity: int, flags: Sequence[bool], *tensors: Any
) -> Sequence[Any]:
    gradient, saved, statistics = tensors[0], Saved(*tensors[1:-1]), tensors[-1]
    if gradient is None:  # The other ranks wait for this one's sums all the same.
        gradient = torch.zeros(
            plan.spec.shape, dtype=plan.spec.types.input, device=plan.spec.device
        )
    needs, needs_formulas, gated = Needs(*flags), torch.is_grad_enabled(), (gradient, *saved)
    is_constant = not (exchange is None or needs.input or is_traced(statistics))
    if is_constant := is_constant and not is_backward_needed(statistics, identity):
        exchange = None
    gate = plan.backward_gate if isinstance(plan, EagerPlan) else None
    if gate is None or may_have_tangents() or not (gate.knows(gated) or gate.learns(gated)):
        if is_beyond_kernels(gated, is_eager=gate is not None):
            _check_alone(exchange)
            warn_of_formulas(gradient)
            needs_formulas = True
        elif not needs_formulas:
            gradient, saved = plan.admit_backward(gradient, saved)
    if needs_formulas:
        call = gradient, saved, statistics, needs, exchange, identity
        return formulas.backward(plan, *call, is_constant)
    return plan.backward(gradient, saved, statistics, needs, exchange, identity)


def _check_alone(exchange: Exchange | None) -> None:
    if exchange is not None:
        raise RuntimeError(
            "a synchronised SyncBatchNorm got a gradient or a saved tensor that cannot be sent to "
            "other ranks: one that is batched, has a forward-mode tangent, or wraps other "
            "tensors. Call model.eval() first, or run the forward pass in syncnorm.local(model)"
        )


def _backward_program(plan: EagerPlan, needs: Sequence[bool], _: object) -> Any:
    if plan.spec.options.training and not needs[0]:  # Python asks whether another rank needs one.
        return None
    return programs.backward, (Needs(*needs),), Guards(plan.backward_forms())


_apply_in_python = direct_apply(SyncBatchNormFunction)
_NODE = Node("SyncBatchNormFunctionBackward", 4, 1, 1, _backward_program, _backward)


def native_function(plan: EagerPlan) -> Any:
    """None unless the C++ interpreter can be the plan's node. It overwrites no input."""
    if plan.function is None and type(plan) is ProgramPlan and loader.interpreter():  # noqa: SIM102
        if not plan.spec.options.inplace:
            plan.function = plan.runner.function(_NODE, programs.forward, (), Guards(plan.forms()))
    return plan.function


def apply(plan: EagerPlan, inputs: Inputs, exchange: Exchange | None, identity: int) -> Tensor:
    """The tensors have passed the gate."""
    function = native_function(plan)
    if function is not None and (outputs := function(plan, inputs, exchange, identity)):
        return outputs[0]
    return _apply_in_python(*inputs[:4], (plan, inputs, exchange, identity))

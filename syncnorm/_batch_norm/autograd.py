"""Connects a batch-norm plan to autograd."""

from typing import Any

import torch
from torch import Tensor

from .._backend import warn_of_formulas
from .._exchange.exchange import Exchange
from .._gate import is_beyond_kernels
from .._torch.tensors import may_have_tangents
from . import formulas
from .call import Inputs, Needs, Saved
from .plan import EagerPlan, Gradients, Plan


class SyncBatchNormFunction(torch.autograd.Function):
    """The four tensors that can get a gradient are those of `inputs`, given again for autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: tuple[Plan, Inputs, Exchange | None],
    ) -> Tensor:
        plan, inputs, exchange = call
        output, saved, statistics = plan.forward(inputs, exchange)
        if output is input:
            ctx.mark_dirty(input)
        ctx.save_for_backward(*saved)
        ctx.call = plan, statistics, exchange
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:  # type: ignore[override]
        plan, statistics, exchange = ctx.call
        saved, needs = Saved(*ctx.saved_tensors), Needs(*ctx.needs_input_grad[:4])
        tensors, needs_formulas = (grad_output, *saved), torch.is_grad_enabled()
        is_eager = type(plan) is EagerPlan
        if not is_eager or may_have_tangents() or not plan.backward_gate.knows(tensors):
            if is_beyond_kernels(tensors, is_eager):
                _check_alone(exchange)
                warn_of_formulas(grad_output)
                needs_formulas = True
            elif not needs_formulas:
                grad_output, saved = plan.admit_backward(grad_output, saved)
        if needs_formulas:
            return *formulas.backward(plan, grad_output, saved, statistics, needs, exchange), None
        return *plan.backward(grad_output, saved, statistics, needs, exchange)[0], None


def _check_alone(exchange: Exchange | None) -> None:
    if exchange is not None:
        raise RuntimeError(
            "a synchronised SyncBatchNorm got a gradient or a saved tensor that cannot be sent to "
            "other ranks: one that is batched, has a forward-mode tangent, or wraps other "
            "tensors. Call model.eval() first, or run the forward pass in syncnorm.local(model)"
        )

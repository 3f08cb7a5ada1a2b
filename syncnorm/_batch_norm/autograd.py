"""Connects a batch-norm plan to autograd."""

from typing import Any

import torch
from torch import Tensor

from .._backend import warn_of_formulas
from .._exchange.exchange import Exchange
from .._gate import is_beyond_kernels
from .._plan_cache import record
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
        call: tuple[Plan, Inputs, Exchange | None, int],
    ) -> Tensor:
        plan, inputs, exchange, layer = call
        output, saved, statistics = plan.forward(inputs, exchange, layer)
        if output is input:
            ctx.mark_dirty(input)
        ctx.save_for_backward(*saved)
        # No hook sees the statistics, since one that rounds would ruin them.
        ctx.call = plan, statistics, exchange, layer
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:  # type: ignore[override]
        plan, statistics, exchange, layer = ctx.call
        saved, needs = record(Saved, ctx.saved_tensors), record(Needs, ctx.needs_input_grad[:4])
        tensors, needs_formulas = (gradient, *saved), torch.is_grad_enabled()
        is_eager = type(plan) is EagerPlan
        if not is_eager or may_have_tangents() or not plan.backward_gate.knows(tensors):
            if is_beyond_kernels(tensors, is_eager):
                _check_alone(exchange)
                warn_of_formulas(gradient)
                needs_formulas = True
            elif not needs_formulas:
                gradient, saved = plan.admit_backward(gradient, saved)
        if needs_formulas:
            gradients = formulas.backward(plan, gradient, saved, statistics, needs, exchange, layer)
        else:
            gradients, _ = plan.backward(gradient, saved, statistics, needs, exchange, layer)
        return *gradients, None


def _check_alone(exchange: Exchange | None) -> None:
    if exchange is not None:
        raise RuntimeError(
            "a synchronised SyncBatchNorm got a gradient or a saved tensor that cannot be sent to "
            "other ranks: one that is batched, has a forward-mode tangent, or wraps other "
            "tensors. Call model.eval() first, or run the forward pass in syncnorm.local(model)"
        )

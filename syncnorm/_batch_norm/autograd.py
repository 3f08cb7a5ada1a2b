"""The distributed algorithm: in each direction a local step, an all-reduce, a local step."""

from typing import Any

import torch
from torch import Tensor

from .._distributed import Group, all_reduce
from .._tracing import wants_double_backward
from . import layout, ops
from .double_backward import differentiable_backward
from .steps import Options, Steps


class SyncBatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: tuple[Steps, Options, "Group | None", str | None, tuple[Any, Any, Any]],
    ) -> Tensor:
        steps, options, group, name, running = call
        sums, is_eager = None, steps is not ops
        if options.training:
            sums = steps.local_stats(input, running[2])
            if group is not None:
                all_reduce(sums, group, name, "forward", is_eager)
        overwrite = options.inplace and is_eager
        output, stats, gate = steps.affine(
            input, sums, weight, bias, residual, running, options, overwrite
        )

        if overwrite:
            ctx.mark_dirty(input)
        if options.activation == "silu":
            gate = residual
        ctx.save_for_backward(output if options.inplace else input, stats, weight, bias, gate)
        ctx.call = steps, options, group, name
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        steps, options, group, name = ctx.call
        saved, stats, weight, bias, gate = ctx.saved_tensors
        needs_input, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        if wants_double_backward():
            return differentiable_backward(ctx, grad_output, saved, stats, weight, bias, gate)
        is_eager = steps is not ops
        if is_eager:
            grad_output = layout.match(grad_output, saved)

        grad_input = grad_weight = grad_bias = sums = None
        if options.training or needs_weight or needs_bias or gate is not None:
            sums, grad_weight, grad_bias, gated = steps.backward_stats(
                grad_output, saved, stats, weight, bias, gate, options, needs_weight, needs_bias
            )
            if gate is not None:
                grad_output = gated
        # Even if this rank needs no input gradient: another rank may.
        if group is not None:
            all_reduce(sums, group, name, "backward", is_eager)  # type: ignore[arg-type]
        if needs_input:
            sums = sums if options.training else None
            grad_input = steps.backward_data(
                grad_output, saved, stats, sums, weight, bias, options, gate is not None
            )
        gradients = grad_input, grad_weight, grad_bias, grad_output if needs_residual else None
        if not is_eager and group is not None and not needs_input:
            gradients = ops.after(gradients, sums)  # type: ignore[arg-type]
        return *gradients, None

"""The distributed algorithm: in each direction a local step, an all-reduce, a local step.

On the CPU the steps compute, for a GPU they emit a program, and under a tracer they are custom ops.
"""

from typing import Any

from torch import Tensor

from .._distributed.exchange import BACKWARD, FORWARD
from .call import Inputs, Needs, Saved, Spec, Steps

Gradients = tuple[Tensor | None, ...]  # In the order of `Needs`.


def forward(
    spec: Spec, steps: Steps, inputs: Inputs, exchange: Any, identity: int
) -> tuple[Any, ...]:
    """Returns the output, the values of `Saved`, and the statistics."""
    sums = None
    for _ in range(1 + spec.is_centred if spec.options.training else 0):
        sums = steps.local_stats(inputs, sums, identity)
        if exchange is not None:
            sums = exchange.all_reduce(sums, FORWARD, identity)
    output, statistics, open_bits = steps.affine(inputs, sums, identity)
    values = (None, output) if spec.options.inplace else (inputs.input, None)
    residual = inputs.residual if spec.saves_residual else None
    return output, *values, inputs.weight, inputs.bias, residual, open_bits, inputs.mask, statistics


def backward(
    spec: Spec,
    steps: Steps,
    gradient: Tensor,
    saved: Saved,
    statistics: Tensor,
    needs: Needs,
    exchange: Any,
    identity: int,
) -> tuple[Any, ...]:
    """Returns the gradients, and the sums of all ranks."""
    training, grad_input, grad_weight, grad_bias, sums = spec.options.training, *[None] * 4
    if training or needs.weight or needs.bias or spec.gives_g:
        local = steps.backward_stats(gradient, saved, statistics, needs, identity)
        sums, grad_weight, grad_bias, g = local
        gradient = gradient if g is None else g
        if exchange is not None:  # It is given if any rank needs an input gradient.
            sums = exchange.all_reduce(sums, BACKWARD, identity)
    if needs.input:
        totals = sums if training else None
        grad_input = steps.backward_data(gradient, saved, statistics, totals, identity)
    elif training and exchange is not None:
        steps.finish(sums, identity)
    return grad_input, grad_weight, grad_bias, gradient if needs.residual else None, sums

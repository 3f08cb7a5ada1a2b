"""A backward pass in differentiable torch ops, for `create_graph=True`."""

from typing import Any

import torch
from torch import Tensor

from .._distributed import Group, all_reduce
from .._tracing import is_unwatched
from . import layout
from .steps import PIECEWISE


class _AllReduce(torch.autograd.Function):
    """`anchors` keep this node in the graph of a rank whose sums need no gradient."""

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, group: Group, name: str | None, *anchors: Tensor | None
    ) -> Tensor:
        ctx.call = group, name, len(anchors)
        total = sums.clone(memory_format=torch.contiguous_format)
        all_reduce(total, group, name, "double backward", is_unwatched(total))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        group, name, anchors = ctx.call
        return _AllReduce.apply(gradient, group, name), None, None, *[None] * anchors


def differentiable_backward(
    ctx: Any,
    grad_output: Tensor,
    input: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
) -> tuple[Tensor | None, ...]:
    steps, options, group, name = ctx.call
    if options.inplace:
        raise RuntimeError(
            "double backward (create_graph=True) needs the input, which inplace=True has "
            "overwritten: use inplace=False"
        )
    channels = input.shape[1]
    dims = [0, *range(2, input.dim())]
    shape = [channels] + [1] * (input.dim() - 2)

    def means(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        sums = torch.cat([first, second, first.new_full((1,), input.numel() // channels)])
        if group is not None:
            sums = _AllReduce.apply(sums, group, name, weight, bias)
        first, second = (sums[:-1] / sums[-1].detach().clamp(min=1)).view(2, *shape)
        return first, second

    x, g = input.double(), grad_output.double()
    if options.training:
        x = x - (stats[:channels] / stats[-1].clamp(min=1)).view(shape)  # Keeps the digits.
        mean, mean_square = means(x.sum(dims), x.square().sum(dims))
        variance = (mean_square - mean.square()).clamp(min=0)
    else:
        mean, variance = stats.view(2, *shape)
    inv_std = (variance + options.eps).rsqrt()
    normalised = (x - mean) * inv_std
    gain = 1.0 if weight is None else weight.double().view(shape)

    value = normalised * gain + (0.0 if bias is None else bias.double().view(shape))
    if options.activation in PIECEWISE and gate is not None:
        with torch.no_grad():  # The gradient for an output gradient of ones is the derivative.
            ones = layout.match(torch.ones_like(input), input)
            slopes = steps.backward_stats(
                ones, input, stats, weight, bias, gate, options, False, False
            )[3]
        g = g * slopes
    elif options.activation in PIECEWISE:
        g = torch.where(
            value <= 0, 0 if options.activation == "relu" else g * options.negative_slope, g
        )
    elif options.activation == "silu":
        value = value if gate is None else value + gate
        g = g * value.sigmoid() * (1 + value * (1 - value.sigmoid()))

    grad_bias, grad_weight = g.sum(dims), (g * normalised).sum(dims)
    centred = g
    if options.training:
        mean_g, mean_product = means(grad_bias, grad_weight)
        centred = g - mean_g - normalised * mean_product
    # Autograd casts each gradient to the type of its tensor.
    gradients = (centred * gain * inv_std, grad_weight, grad_bias, g, None)
    return tuple(
        gradient if needed else None
        for gradient, needed in zip(gradients, ctx.needs_input_grad, strict=True)
    )

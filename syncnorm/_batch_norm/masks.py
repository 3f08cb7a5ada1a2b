"""Masks, which say for each position of a padded batch whether it counts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import accumulator
from .._gate import Form
from .call import Inputs
from .layout import split


def mask_form(shape: Sequence[int], strides: Sequence[int]) -> Form:
    """Of the mask [outer][inner] that goes with a dense tensor."""
    _, channels, inner = split(shape, strides)
    steps = (step if step < inner else step // channels for step in (strides[0], *strides[2:]))
    return Form((shape[0], *shape[2:]), tuple(steps), torch.bool)


def keep_valid(valid: Tensor | None, values: Tensor) -> Tensor:
    """By choice, not by a product: what stands at a position that does not count may be NaN."""
    return values if valid is None else torch.where(valid, values, 0)


def normalise_valid(inputs: Inputs, valid: Tensor, share: float, eps: float) -> Tensor:
    """`F.batch_norm` in training, on the valid positions, in ops whose shapes are fixed."""
    input, weight, bias, _, _, running_mean, running_var, _ = inputs
    dims, shape = [0, *range(2, input.dim())], [-1] + [1] * (input.dim() - 2)
    x, count = keep_valid(valid, input).to(accumulator(input.dtype)), valid.sum()
    mean = x.sum(dims) / count.clamp(min=1)
    deviation = keep_valid(valid, x - mean.view(shape))
    squares = deviation.square().sum(dims)
    if running_mean is not None and running_var is not None:
        unbiased = squares / (count - 1).clamp(min=1)
        for old, new, least in (running_mean, mean, 1), (running_var, unbiased, 2):
            old.copy_(torch.where(count >= least, (1 - share) * old + share * new.detach(), old))
    output = deviation * (squares / count.clamp(min=1) + eps).rsqrt().view(shape)
    output = output if weight is None else output * weight.view(shape)
    return (output if bias is None else output + bias.view(shape)).to(input.dtype)

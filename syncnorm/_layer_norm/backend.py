"""Picks the steps for the input's device."""

from torch import Tensor

from .._backend import cuda_backend
from . import cpu
from .steps import Options, Steps


def select(input: Tensor, others: tuple[Tensor | None, ...], options: Options) -> Steps:
    """For calls with these options, and tensors like these: `others` are the rest of the five."""
    return cpu if input.is_cpu else cuda_backend("layer_norm").steps(input, others, options)

"""Picks the steps for the input's device."""

from torch import Tensor

from .._backend import cuda_backend
from . import cpu
from .steps import Steps


def select(input: Tensor) -> Steps:
    return cpu if input.is_cpu else cuda_backend("layer_norm").steps(input)

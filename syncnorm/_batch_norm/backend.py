"""Picks the local steps for the input's device."""

from torch import Tensor

from .._backend import cuda_backend
from . import cpu
from .steps import Options, Steps


def select(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    has_residual: bool,
    options: Options,
) -> Steps:
    if input.is_cpu:
        return cpu
    return cuda_backend("batch_norm").steps(
        input, weight, bias, running_mean, running_var, has_residual, options
    )

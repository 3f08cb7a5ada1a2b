"""The two operations as functions."""

from typing import Any

import torch
from torch import Tensor

from ._batch_norm.call import Inputs, Options
from ._batch_norm.norm import BATCH_NORM
from ._distributed.binding import resolve
from ._engine.route import call
from ._layer_norm.module import layer_norm

__all__ = ["dropout_residual_layer_norm", "sync_batch_norm"]


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    process_group: Any = None,
    num_batches_tracked: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    inplace: bool = False,
    skip_nonfinite: bool = True,
    mask: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(input) + residual)`, with the statistics of all ranks together.

    In training, every rank of the group must make the call, and the running statistics and
    `num_batches_tracked` are updated in place. See `SyncBatchNorm` for the arguments.
    """
    batches = num_batches_tracked if training else None
    inputs = Inputs(input, weight, bias, residual, mask, running_mean, running_var, batches)
    options = Options(
        training, True, momentum, eps, activation, negative_slope, inplace, skip_nonfinite
    )
    return call(BATCH_NORM, inputs, options, resolve(process_group) if training else None)


def dropout_residual_layer_norm(
    input: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    input_bias: Tensor | None = None,
    p: float = 0.0,
    eps: float = 1e-5,
    training: bool = True,
    mode: str = "upscale_in_train",
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    rms: bool = False,
    return_mask: bool = False,
    return_stats: bool = False,
    zero_centered_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    row_scale: Tensor | None = None,
) -> Any:
    """`layer_norm(z)` over the last dimension, for `z = residual + dropout(input + input_bias)`.

    Returns the output, or a tuple of: the output, `z` (`prenorm`), the boolean keep mask
    (`return_mask`), and the mean and rstd of each row (`return_stats`). See
    `FusedDropoutResidualLayerNorm` for the other arguments.
    """
    inputs = input, residual, weight, bias, input_bias, row_scale
    options = (
        p, eps, training, mode, prenorm, residual_in_fp32, rms, return_mask, return_stats,
        zero_centered_weight, out_dtype,
    )  # fmt: skip
    output, z, mask, stats = layer_norm(inputs, options)
    results = output, *[z] * bool(prenorm), *[mask] * bool(return_mask)
    results += (stats[0], stats[1]) if return_stats else ()
    return output if len(results) == 1 else results

"""What the batch-norm kernels are compiled for, and the structs that they take."""

from typing import NamedTuple

import torch

from .._checks import accumulator
from . import batch_norm_plan as plan
from .compiler import Program
from .launch import Fields

GEOMETRY = Fields(
    "total:q row_length:q inner:q channels:i folded_channels:i tile_channels:i width:i steps:i "
    "plane_vectors:I channel_vectors:I magic:I shift:I padding:I"
)
_GEOMETRY = f"geometry:{GEOMETRY.size}s"
_SCRATCH = "scratch.counters:P scratch.partials:P"
_LAYER = "layer.stats:P layer.weight:P layer.bias:P layer.eps:d layer.negative_slope:d"
FIELDS = {
    "local_stats": Fields(f"{_GEOMETRY} {_SCRATCH} input:P sums:P num_batches_tracked:P"),
    "affine": Fields(
        f"{_GEOMETRY} {_LAYER} input:P residual:P output:P mask:P running_mean:P running_var:P "
        "num_batches_tracked:P lost_channel:P momentum:d skip_nonfinite:q"
    ),
    "backward_stats": Fields(
        f"{_GEOMETRY} {_SCRATCH} {_LAYER} grad_output:P saved:P residual:P mask:P sums:P "
        "grad_weight:P grad_bias:P grad_residual:P"
    ),
    "backward_data": Fields(f"{_GEOMETRY} {_LAYER} grad_output:P saved:P sums:P grad_input:P"),
}


class Variant(NamedTuple):
    """All that compiled code depends on. The shape is not part of it."""

    input: torch.dtype
    weight: torch.dtype
    bias: torch.dtype
    running_mean: torch.dtype
    running_var: torch.dtype
    training: bool
    activation: str | None
    residual: bool
    inplace: bool


def program(kernel: str, variant: Variant) -> Program:
    """Names only the macros that the kernel reads, so that variants share programs."""
    macros: dict[str, torch.dtype | str | float] = {
        "INPUT_T": variant.input,
        "ACCUMULATOR_T": accumulator(variant.input),
        "THREADS": plan.THREADS,
        "COLUMNS_BLOCKS": plan.COLUMNS_BLOCKS,
        "PLANES_BLOCKS": plan.PLANES_BLOCKS,
        "MAX_TILE_CHANNELS": plan.MAX_TILE_CHANNELS,
    }
    if kernel == "local_stats":
        return Program.of(kernel, macros)

    activation, residual = variant.activation, variant.residual
    if kernel == "affine":
        macros |= {"RUNNING_MEAN_T": variant.running_mean, "RUNNING_VAR_T": variant.running_var}
    elif residual and (activation is None or kernel == "backward_data"):
        activation, residual = None, False  # Its gradient has passed the activation already.
    macros |= {
        "WEIGHT_T": variant.weight,
        "BIAS_T": variant.bias,
        "TRAINING": bool(variant.training),
        "ACTIVATION": activation or "none",
        "RESIDUAL": residual,
        "INPLACE": bool(variant.inplace),
        "INPUT_EPSILON": torch.finfo(variant.input).eps,
        "INPUT_TINY": torch.finfo(variant.input).tiny,
    }
    return Program.of(kernel, macros)

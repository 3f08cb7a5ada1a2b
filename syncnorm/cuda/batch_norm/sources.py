"""What the batch-norm kernels are compiled for, and the structs that they take."""

from typing import Annotated, NamedTuple

import torch

from ..._batch_norm.call import Spec
from ..._checks import accumulator
from ..exchange.tickets import AlarmField, TicketField
from ..runtime.arguments import Double, Int64, Pointer, layout
from ..runtime.compiler import Source
from . import tiling

PackedGeometry = Annotated[bytes, f"{layout(tiling.Geometry).size}s"]
ScratchPointer = Annotated[Pointer, "scratch"]
NormPointer = Annotated[Pointer, "norm"]
NormDouble = Annotated[Double, "norm"]


class LocalStats(NamedTuple):
    geometry: PackedGeometry
    slot: TicketField
    identity: TicketField
    counters: ScratchPointer
    partials: ScratchPointer
    input: Pointer
    mask: Pointer
    rough: Pointer
    sums: Pointer
    num_batches_tracked: Pointer
    tally: Pointer
    is_followed: Int64


class Affine(NamedTuple):
    geometry: PackedGeometry
    slot: TicketField
    identity: TicketField
    statistics: NormPointer
    weight: NormPointer
    bias: NormPointer
    eps: NormDouble
    negative_slope: NormDouble
    input: Pointer
    residual: Pointer
    mask: Pointer
    output: Pointer
    open_bits: Pointer
    running_mean: Pointer
    running_var: Pointer
    num_batches_tracked: Pointer
    lost_channel: Pointer
    mismatch: AlarmField
    halted: AlarmField
    momentum: Double
    skip_nonfinite: Int64


class BackwardStats(NamedTuple):
    geometry: PackedGeometry
    slot: TicketField
    identity: TicketField
    counters: ScratchPointer
    partials: ScratchPointer
    statistics: NormPointer
    weight: NormPointer
    bias: NormPointer
    eps: NormDouble
    negative_slope: NormDouble
    grad_output: Pointer
    saved: Pointer
    residual: Pointer
    open_bits: Pointer
    mask: Pointer
    sums: Pointer
    grad_weight: Pointer
    grad_bias: Pointer
    grad_residual: Pointer
    is_followed: Int64


class BackwardData(NamedTuple):
    geometry: PackedGeometry
    slot: TicketField
    identity: TicketField
    statistics: NormPointer
    weight: NormPointer
    bias: NormPointer
    eps: NormDouble
    negative_slope: NormDouble
    grad_output: Pointer
    saved: Pointer
    mask: Pointer
    sums: Pointer
    grad_input: Pointer
    mismatch: AlarmField
    halted: AlarmField


RECORDS = {
    "local_stats": LocalStats,
    "affine": Affine,
    "backward_stats": BackwardStats,
    "backward_data": BackwardData,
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
    masked: bool = False

    @classmethod
    def of(cls, spec: Spec) -> "Variant":
        types, options = spec.types, spec.options
        return cls(
            input=types.input,
            weight=types.weight or torch.float32,
            bias=types.bias or torch.float32,
            running_mean=types.running_mean or torch.float32,
            running_var=types.running_var or torch.float32,
            training=bool(options.training),
            activation=options.activation,
            residual=types.residual is not None,
            inplace=bool(options.inplace),
            masked=types.mask is not None,
        )


def source(kernel: str, variant: Variant) -> Source:
    """Names only the macros that the kernel reads, so that variants share sources."""
    macros: dict[str, torch.dtype | str | float] = {
        "INPUT_T": variant.input,
        "ACCUMULATOR_T": accumulator(variant.input),
        "THREADS": tiling.THREADS,
        "COLUMNS_BLOCKS": tiling.COLUMNS_BLOCKS,
        "PLANES_BLOCKS": tiling.PLANES_BLOCKS,
        "MAX_TILE_CHANNELS": tiling.MAX_TILE_CHANNELS,
        "MASKED": variant.masked,
    }
    if kernel == "local_stats":
        return Source.of(f"batch_norm/{kernel}", macros)

    activation, residual = variant.activation, variant.residual
    if kernel == "affine":
        macros |= {"RUNNING_MEAN_T": variant.running_mean, "RUNNING_VAR_T": variant.running_var}
    elif residual and kernel == "backward_data":
        activation, residual = None, False  # Its gradient has passed the activation already.
    elif activation is None and not variant.masked:
        residual = False  # Its gradient is the output's.
    macros |= {
        "WEIGHT_T": variant.weight,
        "BIAS_T": variant.bias,
        "TRAINING": variant.training,
        "ACTIVATION": activation or "none",
        "RESIDUAL": residual,
        "INPLACE": variant.inplace,
        "INPUT_EPSILON": torch.finfo(variant.input).eps,
        "INPUT_TINY": torch.finfo(variant.input).tiny,
    }
    return Source.of(f"batch_norm/{kernel}", macros)

"""What the layer-norm kernels are compiled for, and the structs that they take."""

from typing import Annotated, NamedTuple

import torch

from ..._checks import accumulator
from ..runtime.arguments import Double, Int32, Int64, Pointer, UInt32
from ..runtime.compiler import Source
from ..runtime.gpu import Gpu
from .tiling import Held, Row, Tiling, backward_tiling, forward_tiling

COLUMN_SUMS_THREADS = 512


class Forward(NamedTuple):
    rows: Annotated[Int64, "problem"]
    width: Annotated[Int32, "problem"]
    drop_limit: Annotated[UInt32, "problem"]
    scale: Annotated[Double, "problem"]
    share: Annotated[Double, "problem"]
    seed: Annotated[Pointer, "problem"]
    row_scale: Annotated[Pointer, "problem"]
    rows_per_scale: Annotated[Int64, "problem"]
    input: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    input_bias: Pointer
    output: Pointer
    z: Pointer
    mask: Pointer
    stats: Pointer
    eps: Double


class Backward(NamedTuple):
    rows: Annotated[Int64, "problem"]
    width: Annotated[Int32, "problem"]
    drop_limit: Annotated[UInt32, "problem"]
    scale: Annotated[Double, "problem"]
    share: Annotated[Double, "problem"]
    seed: Annotated[Pointer, "problem"]
    row_scale: Annotated[Pointer, "problem"]
    rows_per_scale: Annotated[Int64, "problem"]
    grad_output: Pointer
    grad_z: Pointer
    z: Pointer
    weight: Pointer
    stats: Pointer
    grad_input: Pointer
    grad_residual: Pointer
    partials: Pointer
    row_sums: Pointer


class ColumnSums(NamedTuple):
    partials: Pointer
    grad_weight: Pointer
    grad_bias: Pointer
    grad_input_bias: Pointer
    blocks: Int32
    width: Int32


RECORDS = {
    "layer_norm/forward": Forward,
    "layer_norm/backward": Backward,
    "layer_norm/column_sums": ColumnSums,
}

OptionalType = torch.dtype | None


class Variant(NamedTuple):
    """What both directions are compiled for. The number of rows is not part of it."""

    width: int
    aligned: bool  # Whether all pointers are.
    input: torch.dtype
    residual: OptionalType
    z: torch.dtype
    weight: OptionalType
    dropout: bool
    rms: bool
    output: torch.dtype
    zero_centered: bool = False
    row_scale: OptionalType = None

    @property
    def row(self) -> Row:
        moved = self.input, self.residual or self.z, self.z, self.output
        lanes = 16 // max(dtype.itemsize for dtype in moved)
        return Row.of(self.width, lanes, self.aligned, bool(self.residual), self.dropout)

    def macros(self, tiling: Tiling) -> dict[str, torch.dtype | str | float]:
        row = self.row
        least_columns, most_columns = tiling.column_bounds(row)
        return {
            "INPUT_T": self.input,
            "RESIDUAL_T": self.residual or self.z,
            "Z_T": self.z,
            "OUTPUT_T": self.output,
            "ROW_SCALE_T": self.row_scale or self.input,
            "HAS_ROW_SCALE": self.row_scale is not None,
            "ZERO_CENTERED": self.zero_centered,
            "WEIGHT_T": self.weight or self.input,
            "HAS_WEIGHT": self.weight is not None,
            "ACCUMULATOR_T": accumulator(self.input),
            "LANES": row.lanes,
            "CHUNKS": tiling.chunks,
            "LEAST_COLUMNS": least_columns,
            "MOST_COLUMNS": most_columns,
            "BLOCKS_PER_SM": tiling.blocks_per_sm,
            "ROW_THREADS": tiling.row_threads,
            "BLOCK_ROWS": tiling.block_rows,
            "SEGMENTED": tiling.segmented,
            "PIECE": row.lanes // row.pieces,
            "PEELED": row.is_peeled,
            "DROPOUT": self.dropout,
            "RMS": bool(self.rms),
        }


def forward_source(
    variant: Variant, bias: OptionalType, input_bias: OptionalType, return_mask: bool
) -> tuple[Source, Tiling]:
    tiling = forward_tiling(variant.row)
    macros = variant.macros(tiling)
    macros |= {
        "BIAS_T": bias or variant.input,
        "INPUT_BIAS_T": input_bias or variant.input,
        "HAS_RESIDUAL": variant.residual is not None,
        "HAS_BIAS": bias is not None,
        "HAS_INPUT_BIAS": input_bias is not None,
        "RETURN_MASK": bool(return_mask),
    }
    return Source.of("layer_norm/forward", macros), tiling


def backward_source(
    variant: Variant, has_grad_z: bool, parameters: tuple[OptionalType, ...], gpu: Gpu
) -> tuple[Source, Tiling]:
    """`parameters` are the types of the weight, bias and input-bias gradients that are needed."""
    needed = [index for index, dtype in enumerate(parameters) if dtype is not None]
    row_bytes = variant.output.itemsize + variant.z.itemsize
    held = Held(row_bytes, len(needed), accumulator(variant.input).itemsize)
    row = variant.row._replace(is_light=False) if has_grad_z else variant.row
    tiling = backward_tiling(row, held, gpu)
    macros = variant.macros(tiling) | {
        "HAS_GRAD_Z": has_grad_z,
        "NEEDED_PARAMETERS": sum(1 << index for index in needed),
        "SHARED_SUMS": tiling.shared_sums,
        "CLUSTER": tiling.cluster,
    }
    return Source.of("layer_norm/backward", macros), tiling


def column_sums_source(input: torch.dtype, parameters: tuple[OptionalType, ...]) -> Source:
    weight, bias, input_bias = (dtype or torch.float32 for dtype in parameters)
    types = {"WEIGHT_T": weight, "BIAS_T": bias, "INPUT_BIAS_T": input_bias}
    return Source.of(
        "layer_norm/column_sums",
        types | {"ACCUMULATOR_T": accumulator(input), "THREADS": COLUMN_SUMS_THREADS},
    )

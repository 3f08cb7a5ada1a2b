"""What the layer-norm kernels are compiled for, and the structs that they take."""

from math import gcd
from typing import Annotated, NamedTuple

import torch

from ..._checks import accumulator
from ..runtime.arguments import Data, Double, Int32, Int64, Pointer, UInt32
from ..runtime.compiler import Program
from .tiling import Tiling, backward_tiling, forward_tiling

COLUMN_SUMS_THREADS = 512


class Forward(NamedTuple):
    rows: Annotated[Int64, "problem"]
    width: Annotated[Int32, "problem"]
    drop_limit: Annotated[UInt32, "problem"]
    scale: Annotated[Double, "problem"]
    share: Annotated[Double, "problem"]
    seed: Annotated[Data, "problem"]
    row_scale: Annotated[Data, "problem"]
    rows_per_scale: Annotated[Int64, "problem"]
    input: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    input_bias: Pointer
    output: Data
    z: Data
    mask: Data
    stats: Data
    eps: Double


class Backward(NamedTuple):
    rows: Annotated[Int64, "problem"]
    width: Annotated[Int32, "problem"]
    drop_limit: Annotated[UInt32, "problem"]
    scale: Annotated[Double, "problem"]
    share: Annotated[Double, "problem"]
    seed: Annotated[Data, "problem"]
    row_scale: Annotated[Data, "problem"]
    rows_per_scale: Annotated[Int64, "problem"]
    grad_output: Pointer
    grad_z: Pointer
    z: Pointer
    weight: Pointer
    stats: Pointer
    grad_input: Data
    grad_residual: Data
    partials: Data
    row_sums: Data


class ColumnSums(NamedTuple):
    partials: Data
    grad_weight: Data
    grad_bias: Data
    grad_input_bias: Data
    blocks: Int32
    width: Int32


RECORDS = {
    "layer_norm/forward": Forward,
    "layer_norm/backward": Backward,
    "layer_norm/column_sums": ColumnSums,
}

OptionalType = torch.dtype | None


class Rows(NamedTuple):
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
    def lanes(self) -> int:
        moved = self.input, self.residual or self.z, self.z, self.output
        return 16 // max(dtype.itemsize for dtype in moved)

    @property
    def vectors(self) -> int:
        return -(-self.width // self.lanes)

    @property
    def pieces(self) -> int:
        """The loads that a vector takes."""
        return self.lanes // gcd(self.width, self.lanes) if self.aligned else self.lanes

    def macros(self, tiling: Tiling) -> dict[str, torch.dtype | str | float]:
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
            "LANES": self.lanes,
            "CHUNKS": tiling.chunks,
            "ROW_THREADS": tiling.row_threads,
            "BLOCK_ROWS": tiling.block_rows,
            "SEGMENTED": tiling.segmented,
            "PIECE": self.lanes // self.pieces,
            "DROPOUT": self.dropout,
            "RMS": bool(self.rms),
        }


def forward_program(
    rows: Rows, bias: OptionalType, input_bias: OptionalType, return_mask: bool
) -> tuple[Program, Tiling]:
    tiling = forward_tiling(rows.vectors, rows.pieces)
    macros = rows.macros(tiling)
    macros |= {
        "BIAS_T": bias or rows.input,
        "INPUT_BIAS_T": input_bias or rows.input,
        "HAS_RESIDUAL": rows.residual is not None,
        "HAS_BIAS": bias is not None,
        "HAS_INPUT_BIAS": input_bias is not None,
        "RETURN_MASK": bool(return_mask),
    }
    return Program.of("layer_norm/forward", macros), tiling


def backward_program(
    rows: Rows, has_grad_z: bool, parameters: tuple[OptionalType, ...], sm_shared_bytes: int
) -> tuple[Program, Tiling]:
    """`parameters` are the types of the weight, bias and input-bias gradients that are needed."""
    needed = [index for index, dtype in enumerate(parameters) if dtype is not None]
    held = rows.output.itemsize + rows.z.itemsize, len(needed), accumulator(rows.input).itemsize
    tiling = backward_tiling(rows.vectors, rows.pieces, rows.lanes, *held, sm_shared_bytes)
    macros = rows.macros(tiling) | {
        "HAS_GRAD_Z": has_grad_z,
        "NEEDED_PARAMETERS": sum(1 << index for index in needed),
        "SHARED_SUMS": tiling.shared_sums,
        "BLOCKS_PER_SM": tiling.backward_blocks_per_sm,
    }
    return Program.of("layer_norm/backward", macros), tiling


def column_sums_program(input: torch.dtype, parameters: tuple[OptionalType, ...]) -> Program:
    weight, bias, input_bias = (dtype or torch.float32 for dtype in parameters)
    types = {"WEIGHT_T": weight, "BIAS_T": bias, "INPUT_BIAS_T": input_bias}
    return Program.of(
        "layer_norm/column_sums",
        types | {"ACCUMULATOR_T": accumulator(input), "THREADS": COLUMN_SUMS_THREADS},
    )

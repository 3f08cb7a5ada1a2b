"""What the layer-norm kernels are compiled for, and the structs that they take."""

from typing import NamedTuple

import torch

from .._checks import accumulator
from .compiler import Program
from .launch import Fields
from .layer_norm_plan import Plan, backward_plan, forward_plan

COLUMN_SUMS_THREADS = 512

_PROBLEM = (
    "problem.rows:q problem.width:i problem.drop_limit:I problem.scale:d problem.share:d "
    "problem.seed:P"
)
FIELDS = {
    "layer_norm_forward": Fields(
        f"{_PROBLEM} input:P residual:P weight:P bias:P input_bias:P output:P z:P mask:P stats:P "
        "eps:d"
    ),
    "layer_norm_backward": Fields(
        f"{_PROBLEM} grad_output:P grad_z:P z:P weight:P stats:P grad_input:P grad_residual:P "
        "partials:P"
    ),
    "column_sums": Fields(
        "partials:P grad_weight:P grad_bias:P grad_input_bias:P blocks:i width:i"
    ),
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

    @property
    def lanes(self) -> int:
        return 16 // max(t.itemsize for t in (self.input, self.residual or self.z, self.z))

    @property
    def vectors(self) -> int:
        return -(-self.width // self.lanes)

    def macros(self, plan: Plan) -> dict[str, torch.dtype | str | float]:
        return {
            "INPUT_T": self.input,
            "RESIDUAL_T": self.residual or self.z,
            "Z_T": self.z,
            "WEIGHT_T": self.weight or self.input,
            "HAS_WEIGHT": self.weight is not None,
            "ACCUMULATOR_T": accumulator(self.input),
            "LANES": self.lanes,
            "CHUNKS": plan.chunks,
            "ROW_THREADS": plan.row_threads,
            "BLOCK_ROWS": plan.block_rows,
            "LOOPED": plan.looped,
            "ALIGNED": self.aligned and self.width % self.lanes == 0,
            "DROPOUT": self.dropout,
            "RMS": bool(self.rms),
        }


def forward_program(
    rows: Rows, bias: OptionalType, input_bias: OptionalType, return_mask: bool
) -> tuple[Program, Plan]:
    plan = forward_plan(rows.vectors)
    macros = rows.macros(plan)
    macros |= {
        "BIAS_T": bias or rows.input,
        "INPUT_BIAS_T": input_bias or rows.input,
        "HAS_RESIDUAL": rows.residual is not None,
        "HAS_BIAS": bias is not None,
        "HAS_INPUT_BIAS": input_bias is not None,
        "RETURN_MASK": bool(return_mask),
    }
    return Program.of("layer_norm_forward", macros), plan


def backward_program(
    rows: Rows, has_grad_z: bool, parameters: tuple[OptionalType, ...], sm_shared_bytes: int
) -> tuple[Program, Plan]:
    """`parameters` are the types of the weight, bias and input-bias gradients that are needed."""
    needed = [index for index, dtype in enumerate(parameters) if dtype is not None]
    held = rows.input.itemsize + rows.z.itemsize, len(needed), accumulator(rows.input).itemsize
    plan = backward_plan(rows.vectors, rows.lanes, *held, sm_shared_bytes)
    macros = rows.macros(plan) | {
        "HAS_GRAD_Z": has_grad_z,
        "NEEDED_PARAMETERS": sum(1 << index for index in needed),
        "SHARED_SUMS": plan.shared_sums,
        "BLOCKS_PER_SM": plan.backward_blocks_per_sm,
    }
    return Program.of("layer_norm_backward", macros), plan


def column_sums_program(input: torch.dtype, parameters: tuple[OptionalType, ...]) -> Program:
    weight, bias, input_bias = (dtype or torch.float32 for dtype in parameters)
    types = {"WEIGHT_T": weight, "BIAS_T": bias, "INPUT_BIAS_T": input_bias}
    return Program.of(
        "column_sums", types | {"ACCUMULATOR_T": accumulator(input), "THREADS": COLUMN_SUMS_THREADS}
    )

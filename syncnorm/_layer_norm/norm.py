"""The layer norm, as the engine sees it. Backward keeps `z`, and in `stats` each row's mean and
rstd. It draws the dropout's mask again from the seed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.norm import (
    DRAW_SEED,
    Direction,
    Form,
    Norm,
    Spec,
    Step,
    accumulator,
    contiguous,
    vector,
)
from .._engine.route import register
from . import cpu, formulas
from .call import Inputs, Options, check_arguments, drops_and_scale, out_dtype, z_dtype
from .cuda import launches

_PER_COLUMN = "a value for each element of the input's last dimension"
_GRADIENTS = "grad_input", "grad_residual", "grad_weight", "grad_bias", "grad_input_bias"


def _scales_input(kind: Spec) -> bool:
    return drops_and_scale(kind.options) != (False, 1) or kind.types.row_scale is not None


class LayerNorm(Norm):
    name, Inputs, trainable, Options = "layer_norm", Inputs, 5, Options
    outputs, differentiable = ("output", "z", "mask", "stats"), 2
    saved, kept = ("z", "weight", "stats", "row_scale"), "seed"
    shape_reasons = {"residual": "the input's shape"} | dict.fromkeys(
        Inputs._fields[2:5], _PER_COLUMN
    )
    cpu, cuda, compiles_width = cpu, launches, True
    vectors = *Inputs._fields[:5], "grad_output", "grad_z", "z"
    check = staticmethod(check_arguments)
    formula = staticmethod(formulas.forward)
    gradients = staticmethod(formulas.backward)

    def forward(self, kind: Spec) -> Direction:
        """z is an output whenever it is made, as double backward reaches the inputs through it."""
        types, options = kind.types, kind.options
        is_added_to = types.residual is not None or types.input_bias is not None
        differs = is_added_to or _scales_input(kind) or z_dtype(kind) != types.input
        made = {
            "output": True,
            "z": options.prenorm or (kind.for_backward and differs),
            "mask": options.return_mask,
            "stats": kind.for_backward or options.return_stats,
        }
        outputs = "output", "z", "mask", "stats" if options.return_stats else None
        saved = "z" if made["z"] else "input", "weight", "stats", "row_scale"
        steps = [DRAW_SEED] * bool(drops_and_scale(options)[0]) + [Step.making("forward", made)]
        return Direction(steps, (*outputs, *saved, "seed"))

    def backward(self, kind: Spec, needs: Sequence[bool], given: Sequence[bool]) -> Direction:
        made, results = dict(zip(_GRADIENTS, needs, strict=True)), [*_GRADIENTS]
        if not given[0]:  # Only z was used.
            made["grad_weight"] = made["grad_bias"] = False
        # With nothing between them, the input and the residual have one gradient.
        if all(needs[:2]) and not _scales_input(kind) and kind.types.input == kind.types.residual:
            made["grad_residual"], results[1] = False, "grad_input"
        return Direction([Step.making("backward", made)], results)

    def forms(self, spec: Spec) -> dict[str, Form | None]:
        shape, strides, types = spec.shape, spec.strides, spec.types
        leading = spec.options.scale_dims
        return {
            "input": Form(shape, strides, types.input),
            "residual": types.residual and Form(shape, strides, types.residual),
            "weight": vector(shape[-1], types.weight),
            "bias": vector(shape[-1], types.bias),
            "input_bias": vector(shape[-1], types.input_bias),
            "row_scale": contiguous(
                shape[:leading] + (1,) * (len(shape) - leading), types.row_scale
            ),
            "seed": vector(1, torch.int64),
            "output": Form(shape, strides, out_dtype(spec)),
            "z": Form(shape, strides, z_dtype(spec)),
            "mask": Form(shape, strides, torch.bool),
            "stats": contiguous((2, *shape[:-1]), accumulator(types.input)),
        }

    def dtypes(self, name: str, input: Tensor, options: Any) -> tuple[torch.dtype, ...]:
        is_cast = name == "residual" and input.dtype is torch.float32 and options.autocast
        return input.dtype, options.autocast if is_cast else torch.float32


LAYER_NORM: LayerNorm = register(LayerNorm())

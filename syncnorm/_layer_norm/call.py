"""A layer-norm call: its records, and the checks that the engine does not make for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._engine.checks import check_eps, check_tensor
from .._engine.norm import FLOAT_TYPES, Spec, accumulator
from .._settings import check_number

_MAX_WIDTH = 2**30  # Columns are 32-bit in the kernels.
LEAST_P = 2**-17  # Up to here, p rounds to no draw of the 65536.


class Options(NamedTuple):
    p: float
    eps: float
    training: bool
    mode: str
    prenorm: bool
    residual_in_fp32: bool
    rms: bool
    return_mask: bool
    return_stats: bool
    zero_centered_weight: bool = False
    out_dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None  # A type that the residual of float32 input may have too.
    scale_dims: int = 0  # Set by the checks: `row_scale` has so many of the input's dimensions.


def drops_and_scale(options: Options) -> tuple[bool, float]:
    """Whether anything is dropped, and the scale of the elements that are kept."""
    drops = options.training and options.p > LEAST_P
    if options.mode == "upscale_in_train":
        return drops, 1 / (1 - options.p) if drops and options.p < 1 else 1.0
    return drops, 1.0 if options.training else 1.0 - options.p


def drop_threshold(options: Options) -> int:
    """An element is dropped if its 16 random bits are below this."""
    return round(options.p * 65536)


class Inputs(NamedTuple):
    input: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    input_bias: Tensor | None = None
    row_scale: Tensor | None = None


def out_dtype(spec: Spec) -> torch.dtype:
    return spec.options.out_dtype or spec.types.input


def z_dtype(spec: Spec) -> torch.dtype:
    if spec.options.residual_in_fp32:
        return torch.float32
    return spec.types.residual or spec.types.input


def check_settings(p: float, eps: float, mode: str, out_dtype: torch.dtype | None) -> None:
    check_number("p", p, 0.0, 1.0, "a probability, from 0 to 1")
    check_eps(eps, allow_zero=True)
    if mode not in ("upscale_in_train", "downscale_in_infer"):
        raise ValueError(f"mode must be 'upscale_in_train' or 'downscale_in_infer'; got {mode!r}")
    if out_dtype not in (None, *FLOAT_TYPES):
        raise TypeError(f"out_dtype must be None or one of {FLOAT_TYPES}; got {out_dtype!r}")


def check_row_scale(row_scale: Tensor | None, input: Tensor) -> None:
    if row_scale is None:
        return
    dtypes = input.dtype, *FLOAT_TYPES, torch.bool
    check_tensor("row_scale", row_scale, getattr(row_scale, "shape", ()), dtypes, input.device, "")
    rows = *input.shape[:-1], 1
    pairs = zip(reversed(row_scale.shape), reversed(rows), strict=False)
    if row_scale.dim() > input.dim() or any(size != 1 and size != most for size, most in pairs):
        raise ValueError(
            f"row_scale has shape {tuple(row_scale.shape)}, which does not broadcast to {rows}: "
            "one value for each of the input's rows"
        )


def check_arguments(inputs: Inputs, options: Options, _: bool) -> tuple[Inputs, Options]:
    check_settings(options.p, options.eps, options.mode, options.out_dtype)
    input, dtype, row_scale = inputs.input, inputs.input.dtype, inputs.row_scale
    if not 0 < (width := input.shape[-1]) <= _MAX_WIDTH:
        raise ValueError(f"input's last dimension must have 1 to 2**30 elements; got {width}")
    check_row_scale(row_scale, input)
    dtypes = dtype, torch.float32
    if options.out_dtype not in (None, *dtypes) and torch.float64 in (dtype, options.out_dtype):
        raise TypeError(
            f"out_dtype cannot be {options.out_dtype} with input of dtype {dtype}: float64 output "
            "needs float64 input, and that gives float64 or float32"
        )
    if row_scale is None:
        return inputs, options
    # It gets the input's first dimensions and then ones, so that a division finds a row's scale.
    row_scale = row_scale.detach() if row_scale.requires_grad else row_scale
    row_scale = row_scale if row_scale.dtype in dtypes else row_scale.to(accumulator(dtype))
    sizes = [1] * (input.dim() - row_scale.dim()) + [*row_scale.shape]
    leading = max((dim + 1 for dim, size in enumerate(sizes) if size != 1), default=0)
    shape = *input.shape[:leading], *sizes[leading:]
    row_scale = row_scale if row_scale.shape == shape else row_scale.expand(shape)
    return inputs._replace(row_scale=row_scale), options._replace(scale_dims=leading)

"""The layer norm's argument checks."""

import torch
from torch import Tensor

from .._checks import FLOAT_TYPES, check_eps, check_input, check_number, check_tensor
from .call import Inputs, Options

_PER_COLUMN = "a value for each element of the input's last dimension"
_MAX_WIDTH = 2**30  # Columns are 32-bit in the kernels.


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


def check_arguments(inputs: Inputs, options: Options) -> None:
    check_settings(options.p, options.eps, options.mode, options.out_dtype)
    input, residual = inputs[:2]
    check_input(input, 1, "(*, width)")
    shape, dtype, device = input.shape, input.dtype, input.device
    dtypes = dtype, torch.float32
    if not 0 < shape[-1] <= _MAX_WIDTH:
        raise ValueError(f"input's last dimension must have 1 to 2**30 elements; got {shape[-1]}")
    if residual is not None:
        allowed = dtypes
        if dtype is torch.float32 and not input.is_meta and torch.is_autocast_enabled(device.type):
            allowed = dtype, torch.get_autocast_dtype(device.type)
        check_tensor("residual", residual, shape, allowed, device, "the input's shape")
    for name, parameter in zip(inputs._fields[2:5], inputs[2:5], strict=True):
        if parameter is not None:
            check_tensor(name, parameter, (shape[-1],), dtypes, device, _PER_COLUMN)
    check_row_scale(inputs.row_scale, input)
    if options.out_dtype not in (None, *dtypes) and torch.float64 in (dtype, options.out_dtype):
        raise TypeError(
            f"out_dtype cannot be {options.out_dtype} with input of dtype {dtype}: float64 output "
            "needs float64 input, and that gives float64 or float32"
        )

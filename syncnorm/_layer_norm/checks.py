"""The layer norm's argument checks."""

import torch

from .._checks import check_eps, check_input, check_number, check_tensor
from .call import Inputs, Options

_PER_COLUMN = "a value for each element of the input's last dimension"
_MAX_WIDTH = 2**30  # Columns are 32-bit in the kernels.


def check_settings(p: float, eps: float, mode: str) -> None:
    check_number("p", p, 0.0, 1.0, "a probability, from 0 to 1")
    check_eps(eps, allow_zero=True)
    if mode not in ("upscale_in_train", "downscale_in_infer"):
        raise ValueError(f"mode must be 'upscale_in_train' or 'downscale_in_infer'; got {mode!r}")


def check_arguments(inputs: Inputs, options: Options) -> None:
    check_settings(options.p, options.eps, options.mode)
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
    for name, parameter in zip(inputs._fields[2:], inputs[2:], strict=True):
        if parameter is not None:
            check_tensor(name, parameter, (shape[-1],), dtypes, device, _PER_COLUMN)

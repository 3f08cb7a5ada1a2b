"""Argument checks that both operations share."""

from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32

from ._torch.tensors import is_dtensor

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which a tensor of this type is computed."""
    return torch.float64 if dtype == torch.float64 else float32


def _check_dense(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_distribution(tensors: NamedTuple) -> None:
    """DTensors and ordinary tensors do not mix."""
    given: dict[str, Any] = {n: t for n, t in tensors._asdict().items() if isinstance(t, Tensor)}
    sharded = [name for name, tensor in given.items() if is_dtensor(tensor)]
    if sharded and len(sharded) < len(given):
        plain = next(name for name in given if name not in sharded)
        raise TypeError(
            f"{sharded[0]} is a DTensor, but {plain} is not. Under FSDP2, a layer's parameters are "
            "whole only inside the forward of the module that fully_shard was given: call that "
            "module, or its unshard() first"
        )


def check_input(input: Tensor, min_dims: int, form: str) -> None:
    _check_dense("input", input)
    if input.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"input has dtype {input.dtype}; expected float16, bfloat16, float32 or float64"
        )
    if not (input.is_cuda or input.is_cpu or input.is_meta):
        raise ValueError(f"input is on device {input.device}; syncnorm runs on CUDA and CPU")
    if input.dim() < min_dims:
        raise ValueError(
            f"input must have shape {form}, with at least {min_dims} dimension(s); "
            f"got {input.dim()}D input of shape {tuple(input.shape)}"
        )


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    reason: str,
) -> None:
    """Checks a tensor that goes with the input. `reason` says where `shape` comes from."""
    _check_dense(name, tensor)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; expected {tuple(shape)}, {reason}"
        )
    if tensor.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(str(dtype) for dtype in dtypes))
        given = f"with input of dtype {dtypes[0]} " if dtypes[0].is_floating_point else ""
        raise TypeError(f"{name} has dtype {tensor.dtype}; {given}it must be {allowed}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but input is on {device}")


def check_number(name: str, value: float, low: float, high: float, expected: str) -> None:
    """Checks that low <= value <= high, which no NaN is."""
    if not isinstance(value, (float, int, Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be {expected}, not {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be {expected}; got {value}")


LARGEST = 1e308


def check_eps(eps: float, allow_zero: bool) -> None:
    if allow_zero:
        check_number("eps", eps, 0.0, LARGEST, "a finite number that is not negative")
    else:
        check_number("eps", eps, 1e-308, LARGEST, "a finite positive number")

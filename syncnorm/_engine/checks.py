"""The checks of a call's arguments. They all run before any launch or collective."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._settings import LARGEST, check_number
from .._torch.tensors import is_dtensor
from .norm import FLOAT_TYPES, Norm, Spec, contiguous_strides


def check_call(norm: Norm, inputs: Any, options: Any, is_alone: bool) -> tuple[Any, Any]:
    """Returns the inputs and options as the steps take them."""
    _check_input(norm, input := inputs[0])
    for name in norm.shape_reasons:
        if getattr(inputs, name) is not None:
            check_dense(name, getattr(inputs, name))
    inputs, options = norm.check(inputs, options, is_alone)
    types, shape = norm.Inputs(*(getattr(each, "dtype", None) for each in inputs)), (*input.shape,)
    spec = Spec(norm, input.device, types, options, False, False, shape, contiguous_strides(shape))
    for name, form in norm.forms(spec).items():
        if form is not None and name in norm.shape_reasons:
            expected = form.shape, norm.dtypes(name, input, options), input.device
            check_tensor(name, getattr(inputs, name), *expected, norm.shape_reasons[name])
    return inputs, options


def check_dense(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def _check_input(norm: Norm, input: Tensor) -> None:
    check_dense("input", input)
    if input.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"input has dtype {input.dtype}; expected float16, bfloat16, float32 or float64"
        )
    if not (input.is_cuda or input.is_cpu or input.is_meta):
        raise ValueError(f"input is on device {input.device}; syncnorm runs on CUDA and CPU")
    if input.is_cuda and norm.cuda is None:
        raise ValueError(f"input is on device {input.device}, for which {norm.name} has no steps")
    if input.dim() < norm.least_dims:
        raise ValueError(
            f"input must have shape {norm.input_shape}, with at least {norm.least_dims} "
            f"dimension(s); got {input.dim()}D input of shape {tuple(input.shape)}"
        )


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    reason: str,
) -> None:
    """Checks a tensor that goes with the input. `reason` says where `shape` comes from."""
    check_dense(name, tensor)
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


def check_distribution(inputs: Any) -> None:
    """DTensors and ordinary tensors do not mix."""
    given = {name: each for name, each in inputs._asdict().items() if isinstance(each, Tensor)}
    sharded = [name for name, tensor in given.items() if is_dtensor(tensor)]
    if sharded and len(sharded) < len(given):
        plain = next(name for name in given if name not in sharded)
        raise TypeError(
            f"{sharded[0]} is a DTensor, but {plain} is not. Under FSDP2, a layer's parameters are "
            "whole only inside the forward of the module that fully_shard was given: call that "
            "module, or its unshard() first"
        )


def check_eps(eps: float, allow_zero: bool) -> None:
    if allow_zero:
        check_number("eps", eps, 0.0, LARGEST, "a finite number that is not negative")
    else:
        check_number("eps", eps, 1e-308, LARGEST, "a finite positive number")


def as_number(value: Any) -> Any:
    """torch takes a tensor of no dimensions for a number."""
    return value.item() if isinstance(value, Tensor) and not value.dim() else value


def warn_of_formulas(tensor: Tensor) -> None:
    if tensor.is_cuda:
        warnings.warn(
            "syncnorm's kernels cannot take forward-mode AD, torch.func, batched gradients, "
            "DTensors, nested tensors or, in a converted layer norm, a subclass of Tensor. So this "
            "call runs on torch's own ops, which are slower",
            stacklevel=1,
        )

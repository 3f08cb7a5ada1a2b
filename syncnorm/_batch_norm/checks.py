"""Batch norm's argument checks. They all run before any launch or collective."""

from typing import Any

import torch
from torch import Tensor

from .._checks import LARGEST, check_eps, check_input, check_number, check_tensor
from .._torch import tensors
from .activations import ACTIVATIONS
from .call import RUNNING, Inputs, Options

_PER_CHANNEL = "a value for each of the input's channels (dimension 1)"


def as_number(value: Any) -> Any:
    """torch takes a tensor of no dimensions for a number."""
    return value.item() if isinstance(value, Tensor) and not value.dim() else value


def check_settings(eps: float, momentum: float | None, training: bool) -> None:
    check_eps(eps, allow_zero=not training)
    if momentum is not None:
        check_number("momentum", momentum, 0.0, 1.0, "a number from 0 to 1, or None")


def check_activation(activation: str | None, negative_slope: float) -> None:
    if activation not in (None, *ACTIVATIONS):
        known = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation must be None or one of {known}; got {activation!r}")
    check_number("negative_slope", negative_slope, -LARGEST, LARGEST, "a finite number")


def check_mask(mask: Tensor | None, input: Tensor) -> None:
    if mask is not None:
        shape, reason = (input.shape[0], *input.shape[2:]), "the input's without its channels"
        check_tensor("mask", mask, shape, (torch.bool,), input.device, reason)


def is_checked_for_good(input: Tensor, options: Options) -> bool:
    """Whether a like call can skip the checks, as they look at nothing but forms and options."""
    return not options.inplace and input.numel() != input.shape[1]


def check_arguments(inputs: Inputs, options: Options, is_alone: bool) -> None:
    input, weight, bias, residual = inputs[:4]
    check_input(input, 2, "(N, C, *)")
    check_settings(options.eps, options.momentum, options.training)
    check_activation(options.activation, options.negative_slope)

    shape, dtype, device = input.shape, input.dtype, input.device
    channels, dtypes = (shape[1],), (dtype, torch.float32)
    if shape[1] == 0:
        raise ValueError(f"input has no channels: its shape is {tuple(shape)}")
    if weight is not None:
        check_tensor("weight", weight, channels, dtypes, device, _PER_CHANNEL)
    if bias is not None:
        check_tensor("bias", bias, channels, dtypes, device, _PER_CHANNEL)
    if residual is not None:
        check_tensor("residual", residual, shape, (dtype,), device, "the input's shape")
    check_mask(inputs.mask, input)
    if options.tracks or not options.training:
        _check_running(inputs, options)
    if options.inplace:
        _check_inplace(input, residual, options)
    if options.training and is_alone and input.numel() == shape[1]:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {shape}"
        )


def _check_running(inputs: Inputs, options: Options) -> None:
    input, mean, var, batches = inputs.input, *inputs.running
    channels, dtypes, device = (input.shape[1],), (input.dtype, torch.float32), input.device
    if mean is not None and var is not None:
        check_tensor("running_mean", mean, channels, dtypes, device, _PER_CHANNEL)
        check_tensor("running_var", var, channels, dtypes, device, _PER_CHANNEL)
        if mean.requires_grad or var.requires_grad:
            raise ValueError("running_mean and running_var must not require a gradient")
        if options.training and options.momentum is None and batches is None:
            raise ValueError("momentum=None is a cumulative average: it needs num_batches_tracked")
    elif mean is not None or var is not None:
        raise ValueError("running_mean and running_var must both be tensors or both be None")
    elif not options.training:
        raise ValueError("running_mean and running_var are needed when training=False")
    if batches is not None and not (isinstance(batches, Tensor) and batches.numel() == 1):
        raise ValueError(f"num_batches_tracked must be a tensor of one element; got {batches!r}")
    for name, tensor in zip(RUNNING, inputs.running, strict=True):
        if options.training and type(tensor) in tensors.PLAIN_TYPES:
            _check_writable(f"{name} cannot be updated", tensor)


def _check_writable(problem: str, tensor: Any) -> None:
    if tensors.is_lazy_zeros(tensor):
        raise ValueError(f"{problem}: it is a tensor of zeros that has no memory")
    if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{problem}: it is expanded, with a stride of 0")


def _check_inplace(input: Tensor, residual: Tensor | None, options: Options) -> None:
    if residual is not None:
        raise ValueError("inplace=True allows no residual: backward could not take it off again")
    if options.activation is not None and not ACTIVATIONS[options.activation].leaks:
        raise ValueError(
            f"inplace=True cannot invert activation={options.activation!r}: use 'leaky_relu', "
            "no activation, or inplace=False"
        )
    if options.activation is not None and options.negative_slope <= 0:
        raise ValueError(
            f"inplace=True cannot invert 'leaky_relu' with negative_slope="
            f"{options.negative_slope}: it must be positive"
        )
    if tensors.is_wrapper(input):
        return  # A tracer's own copy_ reports the cases below, before anything runs.
    problem, base = "inplace=True cannot overwrite input", tensors.viewed(input)
    if torch.is_grad_enabled() and base.requires_grad and base.is_leaf:
        raise ValueError(f"{problem}: it is a leaf that requires a gradient, or a view of one")
    if input.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{problem}: it was made in inference mode")
    _check_writable(problem, input)

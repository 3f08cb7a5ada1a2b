"""A batch-norm call: its records, and the checks that the engine does not make for it."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.checks import check_eps
from .._engine.norm import Spec
from .._settings import LARGEST, check_number
from .._torch import tensors
from .activations import ACTIVATIONS, is_piecewise

MASK_SHAPE = "the input's without its channels"
RUNNING = "running_mean", "running_var", "num_batches_tracked"


class Options(NamedTuple):
    training: bool  # Whether the statistics are the batch's.
    tracks: bool  # Whether a training call moves the running statistics.
    momentum: float | None
    eps: float
    activation: str | None
    negative_slope: float
    inplace: bool  # Backward gets the output where it would get the input.
    skip_nonfinite: bool
    # Only fusion sets these, and never with a mask or in place.
    adds_last: bool = False  # The residual comes after the activation.
    pool: Any = None  # The fields of a `Pool`, which follows a ReLU that has no residual.


class Inputs(NamedTuple):
    input: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    mask: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None

    @property
    def running(self) -> tuple[Any, ...]:
        return self.running_mean, self.running_var, self.num_batches_tracked

    def without_running(self) -> "Inputs":
        return Inputs(self.input, self.weight, self.bias, self.residual, self.mask)


def is_centred(spec: Spec) -> bool:
    """Whether a second round sums the squares around the mean of all ranks. Float64 has no wider
    type in which Σx² − n·mean² would keep its digits."""
    return spec.types.input == torch.float64


def activates_sum(spec: Spec) -> bool:
    """Whether the activation's input includes a residual, and so is not the norm's output. A
    piecewise activation then saves where it was open, and a smooth one the residual."""
    options = spec.options
    return None not in (spec.types.residual, options.activation) and not options.adds_last


def passes_on_g(spec: Spec) -> bool:
    """Whether the residual's gradient is not the output's, but that at the activation's input."""
    return activates_sum(spec) or None not in (spec.types.residual, spec.types.mask)


def saves_bits(spec: Spec) -> bool:
    return spec.for_backward and activates_sum(spec) and is_piecewise(spec.options.activation)


def warn_of_lost_channel(channel: int) -> None:
    warnings.warn(
        f"a SyncBatchNorm with inplace=True has a weight of zero (or one too small beside its "
        f"bias for the input's type) in channel {channel}. The input cannot be rebuilt from the "
        "output there, so that weight's gradient is noisy or 0. Use inplace=False for this layer, "
        "or start its weights away from zero",
        RuntimeWarning,
        stacklevel=1,
    )


def check_settings(eps: float, momentum: float | None, training: bool) -> None:
    check_eps(eps, allow_zero=not training)
    if momentum is not None:
        check_number("momentum", momentum, 0.0, 1.0, "a number from 0 to 1, or None")


def check_activation(activation: str | None, negative_slope: float) -> None:
    if activation not in (None, *ACTIVATIONS):
        known = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation must be None or one of {known}; got {activation!r}")
    check_number("negative_slope", negative_slope, -LARGEST, LARGEST, "a finite number")


def check_arguments(inputs: Inputs, options: Options, is_alone: bool) -> tuple[Inputs, Options]:
    input, batches = inputs.input, inputs.num_batches_tracked
    check_settings(options.eps, options.momentum, options.training)
    check_activation(options.activation, options.negative_slope)
    if input.shape[1] == 0:
        raise ValueError(f"input has no channels: its shape is {tuple(input.shape)}")
    if options.tracks or not options.training:
        _check_running(inputs, options)
    if options.inplace:
        _check_inplace(input, inputs.residual, options)
    if options.training and is_alone and input.numel() == input.shape[1]:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
        )
    if options.tracks and batches is not None and batches.dim():
        inputs = inputs._replace(num_batches_tracked=batches.view(()))
    return inputs, options


def _check_running(inputs: Inputs, options: Options) -> None:
    mean, var, batches = inputs.running
    if mean is not None and var is not None:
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
    for name, tensor in zip(RUNNING, (mean, var, batches), strict=True):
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

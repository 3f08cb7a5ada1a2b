"""The records of a layer-norm call, and the steps that a backend makes of them."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

SEEDS = 2**62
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

    @property
    def drops(self) -> bool:
        return drops_and_scale(self)[0]

    @property
    def scale(self) -> float:
        return drops_and_scale(self)[1]

    @property
    def drop_threshold(self) -> int:
        """An element is dropped if its 16 random bits are below this."""
        return round(self.p * 65536)


def drops_and_scale(options: Options) -> tuple[bool, float]:
    """Whether anything is dropped, and the scale of the elements that are kept. Dynamo in torch
    2.8 can trace this, but not the properties."""
    drops = options.training and options.p > LEAST_P
    if options.mode == "upscale_in_train":
        return drops, 1 / (1 - options.p) if drops and options.p < 1 else 1.0
    return drops, 1.0 if options.training else 1.0 - options.p


class Inputs(NamedTuple):
    input: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    input_bias: Tensor | None = None
    row_scale: Tensor | None = None


class Types(NamedTuple):
    """Of the `Inputs`, or of their gradients. None stands for one that is absent or not needed."""

    input: Any
    residual: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None
    input_bias: torch.dtype | None
    row_scale: torch.dtype | None

    @property
    def parameters(self) -> tuple[torch.dtype | None, ...]:
        return self.weight, self.bias, self.input_bias

    @classmethod
    def of(cls, tensors: Any) -> "Types":
        return cls._make(None if tensor is None else tensor.dtype for tensor in tensors)


def shape_of(row_scale: Tensor | None) -> tuple[int, ...]:
    return () if row_scale is None else tuple(row_scale.shape)


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides))


class Spec(NamedTuple):
    """All that a plan depends on. Every tensor is contiguous."""

    shape: tuple[int, ...]
    device: torch.device
    types: Types
    options: Options
    for_backward: bool
    scale_shape: tuple[int, ...]  # The input's first dimensions, and then ones.

    @classmethod
    def of(cls, inputs: Inputs, options: Options, for_backward: bool) -> "Spec":
        x, scale_shape = inputs.input, shape_of(inputs.row_scale)
        return cls(tuple(x.shape), x.device, Types.of(inputs), options, for_backward, scale_shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape)

    @property
    def out_dtype(self) -> torch.dtype:
        return self.options.out_dtype or self.types.input

    @property
    def scales_input(self) -> bool:
        return self.options.drops or self.options.scale != 1 or self.types.row_scale is not None

    @property
    def z_dtype(self) -> torch.dtype:
        return (
            torch.float32
            if self.options.residual_in_fp32
            else self.types.residual or self.types.input
        )

    @property
    def makes_z(self) -> bool:
        """If not, z is the input itself, or backward will not run."""
        types, options = self.types, self.options
        is_added_to = types.residual is not None or types.input_bias is not None
        differs = is_added_to or self.scales_input or self.z_dtype != types.input
        return bool(options.prenorm or (self.for_backward and differs))

    @property
    def makes_stats(self) -> bool:
        return bool(self.for_backward or self.options.return_stats)


class Results(NamedTuple):
    output: Tensor
    z: Tensor | None
    mask: Tensor | None  # Of the elements that were kept.
    stats: Tensor | None  # [mean, rstd][row]


class Saved(NamedTuple):
    """What backward needs and autograd keeps. Hooks may move or change these."""

    z: Tensor
    weight: Tensor | None
    stats: Tensor
    row_scale: Tensor | None

    @classmethod
    def of(cls, inputs: Inputs, results: Any) -> "Saved":
        z = inputs.input if results.z is None else results.z
        return cls(z, inputs.weight, results.stats, inputs.row_scale)


class Incoming(NamedTuple):
    grad_output: Tensor
    grad_z: Tensor | None


class Steps(Protocol):
    """The work of one spec. Every tensor has passed the gate."""

    def draw_seed(self) -> Tensor:
        """An int64 below `SEEDS`, from torch's generator for the input's device.

        As a tensor, it follows manual_seed, graph replays and checkpointing.
        """

    def forward(self, inputs: Inputs, seed: Tensor | None, /) -> Results: ...

    def backward(
        self, incoming: Incoming, saved: Saved, seed: Tensor | None, needs: Types, /
    ) -> list[Tensor | None]:
        """Returns the gradients of the inputs but `row_scale`, in the types that `needs` gives."""

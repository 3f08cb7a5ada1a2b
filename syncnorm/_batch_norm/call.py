"""The records of a batch-norm call, and the local steps that a backend makes of them."""

import warnings
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .activations import is_piecewise
from .layout import dense_strides, is_laid_out, memory_format


class Options(NamedTuple):
    training: bool  # Whether the statistics are the batch's.
    tracks: bool  # Whether a training call moves the running statistics.
    momentum: float | None
    eps: float
    activation: str | None
    negative_slope: float
    inplace: bool  # Backward gets the output where it would get the input.
    skip_nonfinite: bool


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
    def own(self) -> Tensor | None:
        """A tensor that tells this layer from others."""
        return self.weight if self.running_mean is None else self.running_mean

    @property
    def running(self) -> tuple[Any, ...]:
        return self.running_mean, self.running_var, self.num_batches_tracked

    def without_running(self) -> "Inputs":
        return Inputs(self.input, self.weight, self.bias, self.residual, self.mask)


class Add(NamedTuple):
    """How the user's code adds a norm's output and a residual."""

    is_residual_first: bool
    is_in_place: bool

    def is_fusable(self, input: Tensor, residual: Tensor) -> bool:
        """Whether the sum has the output's type and strides. Dynamo only predicts those."""
        if residual.dtype is not input.dtype:
            return False
        if not self.is_residual_first or (input.is_contiguous() and residual.is_contiguous()):
            return True
        like = memory_format(input)
        return residual.is_contiguous(memory_format=like) or is_laid_out(residual, like)

    def run(self, output: Tensor, residual: Any) -> Tensor:
        first, second = (residual, output) if self.is_residual_first else (output, residual)
        return first.clone().add_(second) if self.is_in_place else first + second


RUNNING = "running_mean", "running_var", "num_batches_tracked"


class Types(NamedTuple):
    """Of the `Inputs`. None stands for one that is absent."""

    input: torch.dtype
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None
    residual: torch.dtype | None = None
    mask: torch.dtype | None = None
    running_mean: torch.dtype | None = None
    running_var: torch.dtype | None = None
    num_batches_tracked: torch.dtype | None = None


class Spec(NamedTuple):
    """All that a plan depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Dense, and shared by every tensor of that shape.
    device: torch.device
    types: Types
    options: Options
    for_backward: bool
    in_op: bool  # A custom op overwrites no input, and leaves no byte of a result undefined.

    @classmethod
    def of(cls, inputs: Inputs, options: Options, for_backward: bool, in_op: bool) -> "Spec":
        x = inputs.input
        types = Types._make(None if tensor is None else tensor.dtype for tensor in inputs)
        strides = dense_strides(x, options.inplace and not in_op)
        return cls(tuple(x.shape), strides, x.device, types, options, for_backward, in_op)

    @property
    def overwrites(self) -> bool:
        return self.options.inplace and not self.in_op

    @property
    def is_centred(self) -> bool:
        """Whether a second round sums the squares around the mean of all ranks. Float64 has no
        wider type in which Σx² − n·mean² would keep its digits."""
        return self.types.input == torch.float64

    @property
    def activates_sum(self) -> bool:
        """Whether the activation's input includes a residual, and so is not the norm's output."""
        return self.types.residual is not None and self.options.activation is not None

    @property
    def gives_g(self) -> bool:
        """Whether there is a residual whose gradient is not the output's."""
        return self.activates_sum or None not in (self.types.residual, self.types.mask)

    @property
    def saves_bits(self) -> bool:
        return self.for_backward and self.activates_sum and is_piecewise(self.options.activation)

    @property
    def saves_residual(self) -> bool:
        return self.activates_sum and not is_piecewise(self.options.activation)


class Saved(NamedTuple):
    """What backward needs and autograd keeps. Hooks may move or change these."""

    input: Tensor | None  # Unless in place,
    output: Tensor | None  # and then this.
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None  # For a smooth activation of a sum.
    open_bits: Tensor | None  # For a piecewise one: where it was open.
    mask: Tensor | None

    @property
    def values(self) -> Tensor:
        """The one of the input and the output that was saved."""
        return self.output if self.input is None else self.input  # type: ignore[return-value]


class Needs(NamedTuple):
    input: bool
    weight: bool
    bias: bool
    residual: bool


class LocalGradients(NamedTuple):
    """What the first step of backward gives, with g the gradient at the activation's input."""

    sums: Tensor  # 2C+1 float64: this rank's sums of g and g · normalised, and its mark.
    weight: Tensor | None
    bias: Tensor | None
    g: Tensor | None  # If the spec `gives_g`.


class Steps(Protocol):
    """The work between the collectives, for one spec. Every tensor has passed the gate.

    `statistics` are what forward normalised with, in float64: the 2C+1 totals, or in eval a copy
    of the running mean and variance. On a GPU, the first step of a direction opens the
    watchdog's ticket, and the second closes it. `_distributed/mismatch.py` explains the marks.
    """

    def local_stats(self, inputs: Inputs, rough: Tensor | None, identity: int, /) -> Tensor:
        """Counts the batch, and returns 2C+1 float64: the sums of x and x², and the count with
        the mark. Given the totals of that as `rough`, it counts no batch, and squares x less their
        mean."""

    def affine(
        self, inputs: Inputs, sums: Tensor | None, identity: int, /
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Compares the marks, and if they agree updates the running statistics. Returns the output,
        and for backward the statistics and the open bits. Without `sums` it normalises with the
        running statistics."""

    def backward_stats(
        self,
        grad_output: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        identity: int,
        /,
    ) -> LocalGradients: ...

    def backward_data(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Tensor,
        sums: Tensor | None,
        identity: int,
        /,
    ) -> Tensor:
        """Returns the input gradient. `gradient` is g where the first step gave it, and else the
        output's. `sums` are the totals of that step's, in training, whose marks it compares."""

    def finish(self, sums: Any, identity: int, /) -> None:
        """Compares the marks and closes the ticket, where no input gradient is needed."""


def warn_of_lost_channel(channel: int) -> None:
    warnings.warn(
        f"a SyncBatchNorm with inplace=True has a weight of zero (or one too small beside its "
        f"bias for the input's type) in channel {channel}. The input cannot be rebuilt from the "
        "output there, so that weight's gradient is noisy or 0. Use inplace=False for this layer, "
        "or start its weights away from zero",
        RuntimeWarning,
        stacklevel=1,
    )

"""The local steps of batch norm: what a backend must do between the collectives."""

import warnings
from typing import NamedTuple, Protocol

from torch import Tensor

ACTIVATIONS = (None, "relu", "leaky_relu", "silu")
PIECEWISE = ("relu", "leaky_relu")


class Options(NamedTuple):
    training: bool
    momentum: float | None
    eps: float
    activation: str | None
    negative_slope: float
    inplace: bool  # Backward gets the output where it would get the input.
    skip_nonfinite: bool
    for_backward: bool


def has_mask(residual: Tensor | None, activation: str | None, for_backward: bool) -> bool:
    """Whether `affine` returns a mask."""
    return residual is not None and activation in PIECEWISE and for_backward


class Steps(Protocol):
    """Arguments are trusted: they are checked, dense, and all in the input's layout.

    A `sums` buffer is float64 [first sums, second sums, element count], of size 2C+1.
    """

    def local_stats(self, input: Tensor, num_batches_tracked: Tensor | None, /) -> Tensor:
        """Counts the batch, and returns the sums of x and x²."""

    def affine(
        self,
        input: Tensor,
        sums: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: tuple[Tensor | None, Tensor | None, Tensor | None],
        options: Options,
        overwrite: bool,
        clear_mask: bool = False,
        /,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the output and two things for backward, and updates the running statistics.

        The two are the statistics (`sums`, or in eval a copy of the running mean and variance)
        and, with a residual and a piecewise activation, the mask of where it was open. A mask
        can have spare bytes, which only `clear_mask` gives a value.
        """

    def backward_stats(
        self,
        grad_output: Tensor,
        saved: Tensor,
        stats: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        gate: Tensor | None,
        options: Options,
        needs_weight: bool,
        needs_bias: bool,
        /,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Returns the sums of g and g · normalised, and the weight, bias and residual gradients.

        g is the gradient at the activation's input. `gate` is given when there is both a residual
        and an activation: the mask, or else the residual. Only then is g returned.
        """

    def backward_data(
        self,
        grad_output: Tensor,
        saved: Tensor,
        stats: Tensor,
        sums: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: Options,
        gated: bool,
        /,
    ) -> Tensor:
        """Returns the input gradient. If `gated`, grad_output is already g."""


def warn_of_lost_channel(channel: int) -> None:
    warnings.warn(
        f"a SyncBatchNorm with inplace=True has a weight of zero (or one too small beside its "
        f"bias for the input's type) in channel {channel}. The input cannot be rebuilt from the "
        "output there, so that weight's gradient is noisy or 0. Use inplace=False for this layer, "
        "or start its weights away from zero",
        RuntimeWarning,
        stacklevel=1,
    )

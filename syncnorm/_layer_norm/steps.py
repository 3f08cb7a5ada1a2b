"""The steps of the fused layer norm: what a backend must do."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# Of the input, residual, weight, bias and input-bias gradients; None for one that is not needed.
GradientTypes = tuple[torch.dtype | None, ...]

SEEDS = 2**62


class Options(NamedTuple):
    """Decided once and shared by forward and backward."""

    drops: bool  # Only then is there a seed.
    p: float
    scale: float  # Of the elements that are kept.
    eps: float
    rms: bool
    z_dtype: torch.dtype
    wants_z: bool
    wants_mask: bool
    wants_stats: bool


def drop_threshold(p: float) -> int:
    """An element is dropped if its 16 random bits are below this."""
    return round(p * 65536)


def contiguous(*tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if tensor is None else tensor.contiguous() for tensor in tensors)


class Steps(Protocol):
    """Arguments are trusted: they are checked and contiguous."""

    def draw_seed(self, input: Tensor, /) -> Tensor:
        """An int64 below `SEEDS`, from torch's generator for the input's device.

        As a tensor, it follows manual_seed, graph replays and checkpointing.
        """

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        input_bias: Tensor | None,
        seed: Tensor | None,
        options: Options,
        /,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Returns the output and, if wanted, z, the keep mask, and [mean, rstd][row]."""

    def backward(
        self,
        grad_output: Tensor,
        grad_z: Tensor | None,
        z: Tensor,
        weight: Tensor | None,
        stats: Tensor,
        seed: Tensor | None,
        options: Options,
        types: GradientTypes,
        /,
    ) -> list[Tensor | None]:
        """Returns the five gradients, in the order of `types`."""

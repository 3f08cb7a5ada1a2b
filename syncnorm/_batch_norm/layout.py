"""Memory layouts. Any dense tensor is an array [outer][channels][inner] in memory."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from .._engine.gate import is_ready
from .._engine.norm import Form, contiguous_strides


def split(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int, int]:
    """(outer, channels, inner) of a dense tensor. Channels-last is inner = 1."""
    channels, total = shape[1], prod(shape)
    inner = strides[1] if channels > 1 and total else 1
    return total // (channels * inner), channels, inner


def is_laid_out(tensor: Tensor, like: torch.memory_format) -> bool:
    """Whether its dimensions are in that order, with or without gaps."""
    order = [*range(tensor.dim() - 1, -1, -1)]
    if like != torch.contiguous_format:
        order = [1, *order[:-2], 0]
    steps = [tensor.stride(dim) for dim in order if tensor.shape[dim] != 1]
    return all(0 < a <= b for a, b in pairwise(steps))


def memory_format(tensor: Tensor) -> torch.memory_format:
    """That of the output, as with torch's layers: channels-last if the input is, gaps aside."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if last is None or tensor.is_contiguous() or not is_laid_out(tensor, last):
        return torch.contiguous_format
    return last


def _is_standard(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last) or tensor.is_contiguous()


def dense_strides(tensor: Tensor, overwrites: bool = False) -> tuple[int, ...]:
    """Of the output. One that overwrites the input keeps any order of dimensions."""
    if type(tensor) is Tensor and _is_standard(tensor):
        return tensor.stride()
    outline = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    kept = torch.preserve_format if overwrites or _is_standard(outline) else memory_format(outline)
    return torch.empty_like(outline, memory_format=kept).stride()


def is_transposed_sequence(input: Any) -> bool:
    """It is common, and the gate's copy of it would take the checks at each call."""
    if type(input) is not Tensor or input.layout is not torch.strided or input.is_nested:
        return False
    if input.dim() != 3 or input.is_contiguous():
        return False
    shape = (*input.mT.shape,)
    return is_ready(input.mT, Form(shape, contiguous_strides(shape), input.dtype), input.device)


def mask_form(shape: Sequence[int], strides: Sequence[int]) -> Form:
    """Of the mask [outer][inner] that goes with a dense tensor."""
    _, channels, inner = split(shape, strides)
    steps = (step if step < inner else step // channels for step in (strides[0], *strides[2:]))
    return Form((shape[0], *shape[2:]), tuple(steps), torch.bool)


def open_bits_bytes(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> int:
    """The room that says where the activation was open, for a dense tensor.

    On the CPU it is a bit per element. On a GPU it is a byte per 16-byte vector, and spare ones.
    """
    total = prod(shape)
    if device.type != "cuda":
        return (total + 7) // 8
    return (total * dtype.itemsize + 15) // 16 + spare_bytes(*split(shape, strides), dtype)


def spare_bytes(outer: int, channels: int, inner: int, dtype: torch.dtype) -> int:
    """One for each plane or row, where a vector can straddle two of them."""
    if inner != 1:
        return outer * channels
    return outer if channels * dtype.itemsize % 16 else 0

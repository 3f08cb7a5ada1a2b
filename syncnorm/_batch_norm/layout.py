"""Memory layouts. Any dense tensor is an array [outer][channels][inner] in memory."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor


def split(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int, int]:
    """(outer, channels, inner) of a dense tensor. Channels-last is inner = 1."""
    channels, total = shape[1], prod(shape)
    inner = strides[1] if channels > 1 and total else 1
    return total // (channels * inner), channels, inner


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a tensor without gaps or overlaps, in this one's order of dimensions."""
    if type(tensor) is Tensor and (
        tensor.is_contiguous(memory_format=torch.channels_last) or tensor.is_contiguous()
    ):
        return tensor.stride()
    outline = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(outline).stride()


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

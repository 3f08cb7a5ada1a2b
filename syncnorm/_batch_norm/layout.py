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


def _is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or if it has gaps or overlaps a copy with the same order of dimensions."""
    if (
        tensor.is_contiguous(memory_format=torch.channels_last)
        or tensor.is_contiguous()
        or _is_dense(tensor)
    ):
        return tensor
    return tensor.clone()


def match(tensor: Tensor, model: Tensor) -> Tensor:
    """The tensor, or a copy of it, laid out like the dense `model`."""
    strides, wanted = tensor.stride(), model.stride()
    if strides == wanted or all(
        size == 1 or a == b for size, a, b in zip(model.shape, strides, wanted, strict=True)
    ):
        return tensor
    return torch.empty_like(model).copy_(tensor)


def mask_bytes(tensor: Tensor) -> int:
    """The size of the activation mask for a dense tensor.

    On the CPU it has a bit per element. On a GPU it has a byte per 16-byte vector, and a spare
    one per plane, since a vector can straddle two planes.
    """
    total = tensor.numel()
    if not tensor.is_cuda:
        return (total + 7) // 8
    outer, channels, inner = split(tensor.shape, tensor.stride())
    return (total * tensor.element_size() + 15) // 16 + (0 if inner == 1 else outer * channels)

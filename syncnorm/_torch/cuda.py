"""Quicker forms of two CUDA calls, each a few µs ahead of its public form.

Trying them out starts CUDA, so each is chosen when it is first read from this module.
"""

import ctypes
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .private import Function, private

# On the current device. It takes plain tuples only, not a torch.Size.
empty: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]
current_stream: Callable[[int], int]


def library() -> ctypes.CDLL:
    """torch's own library for CUDA, which it has loaded."""
    path = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda.so")
    return ctypes.CDLL(path, mode=os.RTLD_NOLOAD)


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _allocates(function: Function) -> bool:
    made = function((0, 2), (1, 3), torch.int16)
    return (made.shape, made.stride(), made.dtype, made.is_cuda) == (
        (0, 2), (1, 3), torch.int16, True
    )  # fmt: skip


def _stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def _finds_stream(function: Function) -> bool:
    device = torch.cuda.current_device()
    return function(device) == _stream(device)


_CHOICES: dict[str, tuple[str, Function, Callable[[Function], bool]]] = {
    "empty": ("_C._dynamo.guards._empty_strided_cuda", _empty, _allocates),
    "current_stream": ("_C._cuda_getCurrentRawStream", _stream, _finds_stream),
}


def __getattr__(name: str) -> Function:
    if name not in _CHOICES:
        raise AttributeError(name)
    return globals().setdefault(name, private(*_CHOICES[name]))

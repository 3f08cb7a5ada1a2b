"""The CUDA driver itself, for the calls that CuPy does not have."""

import ctypes
import functools
from typing import Any


@functools.cache
def function(name: str) -> Any:
    return getattr(ctypes.CDLL("libcuda.so.1"), name)


def call(name: str, *arguments: Any) -> None:
    if status := function(name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")

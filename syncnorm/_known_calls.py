"""Remembers calls that have passed their checks, so that one just like them can skip these.

Eager training is bound by the host, where reading each tensor's attributes from Python is a
tenth of a layer's time.
"""

from collections.abc import Callable, Hashable
from itertools import compress
from typing import Any, Generic, TypeVar

from ._torch_private import current_device, tensor_guard

_MOST_CALLS = 2048  # About 2 kB each, against checking again.

Prepared = TypeVar("Prepared")


class KnownCalls(Generic[Prepared]):
    """Calls are alike if their settings are equal, and their tensors agree in all but values.

    `tensors` starts with the input, a plain tensor. The others may be anything.
    """

    def __init__(self) -> None:
        self._calls: dict[Hashable, tuple[Callable[..., bool], list[bool], Prepared]] = {}

    def find(self, tensors: tuple[Any, ...], settings: Hashable) -> Prepared | None:
        try:
            guard, present, prepared = self._calls[_key(tensors, settings)]
        except (KeyError, TypeError, RuntimeError):  # Bad arguments may have no hash or shape.
            return None
        return prepared if guard(*compress(tensors, present)) else None

    def add(self, tensors: tuple[Any, ...], settings: Hashable, prepared: Prepared) -> None:
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        present = [tensor is not None for tensor in tensors]
        guard = tensor_guard(*compress(tensors, present))
        self._calls[_key(tensors, settings)] = guard, present, prepared


def _key(tensors: tuple[Any, ...], settings: Hashable) -> Hashable:
    input = tensors[0]
    device = current_device() if input.is_cuda else None
    return settings, input.shape, input.dtype, device, *map(type, tensors)

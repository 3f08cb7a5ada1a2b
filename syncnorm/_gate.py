"""The one gate before the raw pointers.

A kernel trusts an address and a layout. So every tensor passes here on its way to one: inputs,
parameters, buffers, incoming gradients, and saved tensors when they come back, since a hook may
have changed their strides and `.data` their type. The gate lets through plain, backed tensors of
the planned form, mends what a copy or a wait can mend, and refuses the rest.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._torch import tensors as kinds
from ._torch.private import tensor_guard

_MOST_GUARDS = 8  # One for each mix of frozen tensors, autocast and inference mode.


class Form(NamedTuple):
    """A dense tensor, as a plan expects it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def vector(length: int, dtype: torch.dtype | None) -> Form | None:
    return None if dtype is None else Form((length,), (1,), dtype)


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """The stride of a dimension of size 1 is never used."""
    actual = tensor.stride()
    return actual == strides or all(
        size == 1 or a == b for size, a, b in zip(tensor.shape, actual, strides, strict=True)
    )


def strided(tensor: Tensor) -> Tensor:
    """A gradient may be sparse. A batched one must not be asked to become dense."""
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def is_beyond_kernels(tensors: Sequence[Tensor | None], is_eager: bool) -> bool:
    """Whether a backward pass has a tensor that only torch's own ops can read, however it is
    copied. Unless the plan `is_eager`, its custom ops leave a wrapper to unwrap itself."""

    def is_opaque(tensor: Tensor) -> bool:
        if kinds.is_wrapper(tensor):
            return is_eager and not kinds.is_pending(tensor)
        return tensor.layout is torch.strided and not kinds.has_storage(tensor)

    return kinds.has_tangent(tensors) or any(t is not None and is_opaque(t) for t in tensors)


def _check_backed(name: str, tensor: Tensor) -> None:
    if not tensor.numel() or kinds.is_lazy_zeros(tensor) or not kinds.has_storage(tensor):
        return
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if tensor.untyped_storage().nbytes() < needed or not (tensor.is_meta or tensor.data_ptr()):
        raise ValueError(
            f"{name} has no memory behind it: its storage has been freed or shrunk, as FSDP and "
            "offloading do between uses"
        )


class Gate:
    """For the tensors of one direction of one plan. One whose form is None must be absent."""

    def __init__(
        self, device: torch.device, names: Sequence[str], forms: Sequence[Form | None]
    ) -> None:
        self._device, self._names, self._forms = device, names, forms
        self._exists = [form is not None for form in forms]
        self._guards: list[Callable[..., bool]] = []

    def knows(self, tensors: Sequence[Any]) -> bool:
        """The quick test: whether the tensors are just like some that have passed unchanged, and
        have memory. An empty tensor has none, and always takes the long way."""
        present = [*compress(tensors, self._exists)]
        for guard in self._guards:
            if guard(*present):
                return all(map(kinds.storage_address, present))
        return False

    def learns(self, tensors: Sequence[Any]) -> bool:
        """The test for a new size: whether the tensors are plain, and exactly in form. If so, the
        gate knows their like from now on."""
        present = [*compress(tensors, self._exists)]
        if is_ready := all(map(self._is_ready, present, filter(None, self._forms))):
            self._remember(present)
        return is_ready

    def admit(self, tensors: Sequence[Any]) -> list[Any]:
        """The tensors, with a copy in the place of each that a kernel could not read as it is."""
        admitted: list[Any] = [
            None if form is None else self._mend(name, tensor, form)
            for name, form, tensor in zip(self._names, self._forms, tensors, strict=True)
        ]
        pairs = [*compress(zip(admitted, tensors, strict=True), self._exists)]
        if all(new is old and type(new) in kinds.PLAIN_TYPES for new, old in pairs):
            self._remember([new for new, _ in pairs])
        return admitted

    def _remember(self, present: list[Tensor]) -> None:
        self._guards = [tensor_guard(*present), *self._guards[: _MOST_GUARDS - 1]]

    def _is_ready(self, tensor: Tensor, form: Form) -> bool:
        if type(tensor) not in kinds.PLAIN_TYPES:
            return False
        try:
            if (tensor.shape, tensor.stride(), tensor.dtype) != form or not tensor.data_ptr():
                return False
            needed = (tensor.storage_offset() + tensor.numel()) * tensor.element_size()
            is_backed = tensor.untyped_storage().nbytes() >= needed
        except RuntimeError:  # It has no strides or no storage.
            return False
        return is_backed and tensor.device == self._device and not tensor.is_neg()

    def _mend(self, name: str, tensor: Tensor, form: Form) -> Tensor:
        if self._is_ready(tensor, form):
            return tensor
        if kinds.overriding([tensor]):  # Its class could change what any call below does.
            tensor = Tensor.as_subclass(tensor, Tensor)
        tensor = strided(tensor)
        _check_backed(name, tensor)
        if not kinds.has_storage(tensor) or kinds.is_lazy_zeros(tensor) or tensor.is_neg():
            tensor = tensor.clone()  # It also waits for a pending collective.
        if not kinds.has_storage(tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__} with no memory of its own")
        if tensor.shape != form.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {form.shape}")
        is_in_place = tensor.dtype == form.dtype and tensor.device == self._device
        if is_in_place and has_strides(tensor, form.strides):
            return tensor
        copy = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=self._device)
        return copy.copy_(tensor)

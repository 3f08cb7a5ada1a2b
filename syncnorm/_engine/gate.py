"""The one gate before the raw pointers.

A kernel trusts an address and a layout. So every tensor passes here on its way to one: inputs,
parameters, buffers, incoming gradients, and saved tensors when they come back, since a hook may
have changed their strides and `.data` their type. The gate lets through plain, backed tensors of
the planned form, mends what a copy or a wait can mend, and refuses the rest.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress, repeat
from operator import is_not, mul
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._torch import tensors as kinds
from .._torch.autograd import graph_task, in_custom_forward
from .._torch.tensors import dual_level, storage_address
from .._torch.tracing import count_dispatch_modes, is_unwatched
from .norm import Form

_MOST_GUARDS = 8  # One for each mix of frozen tensors, autocast and inference mode.


def fingerprint(tensors: Sequence[Any]) -> tuple[Hashable, ...] | None:
    """What is quick to read of a call, with the input's shape first. It only offers plans, whose
    gates then decide. The place in autograd's work, which they do not see, is exact."""
    if type(input := tensors[0]) is not Tensor:
        return None
    place = is_grad_enabled() or (in_custom_forward(),), graph_task() == -1
    return input.shape, input.get_device(), input.dtype, place, *map(type, tensors)


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """The stride of a dimension of size 1 is never used."""
    actual = tensor.stride()
    return actual == strides or all(
        size == 1 or a == b for size, a, b in zip(tensor.shape, actual, strides, strict=True)
    )


def gap_in(tensor: Any, form: Form, dim: int) -> int:
    """If it has the form but for being a slice: how much wider the whole is in this dimension."""
    is_alike = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_alike or tensor.shape != form.shape or form.shape[dim] == 1 or not tensor.numel():
        return 0
    for size, step, dense in zip(form.shape, tensor.stride(), form.strides, strict=True):
        if size > 1 and (gap := (step - dense) * form.shape[dim] // dense) > 0:
            return gap if has_strides(tensor, form.with_gap(dim, gap).strides) else 0
    return 0


def _is_backed(tensor: Tensor) -> bool:
    last = sum(map(mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return tensor.untyped_storage().nbytes() >= needed and (tensor.is_meta or tensor.data_ptr() > 0)


def is_ready(tensor: Any, form: Form, device: torch.device) -> bool:
    """The check of a tensor: whether a kernel can read it as it is. `Program::accepts` asks the
    same in C++."""
    try:
        return (
            type(tensor) in kinds.PLAIN_TYPES
            and (tensor.shape, tensor.dtype, tensor.device) == (form.shape, form.dtype, device)
            and has_strides(tensor, form.strides)
            and not tensor.is_neg()
            and (not tensor.numel() or _is_backed(tensor))
        )
    except RuntimeError:  # It has no strides or no storage.
        return False


def strided(tensor: Tensor) -> Tensor:
    """A gradient may be sparse. A batched one must not be asked to become dense."""
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def is_beyond_kernels(tensors: Sequence[Tensor | None], in_op: bool) -> bool:
    """Whether a backward pass has a tensor that only torch's own ops can read, however it is
    copied. Custom ops leave a wrapper to unwrap itself."""

    def is_opaque(tensor: Tensor) -> bool:
        if kinds.is_wrapper(tensor):
            return not (in_op or kinds.is_pending(tensor))
        return tensor.layout is torch.strided and not kinds.has_storage(tensor)

    return kinds.has_tangent(tensors) or any(t is not None and is_opaque(t) for t in tensors)


class Gate:
    """For the arguments of one program. One whose form is None must be absent. `suits` is a
    further test, which may look at which of them require a gradient."""

    def __init__(
        self,
        device: torch.device,
        names: Sequence[str],
        forms: Sequence[Form | None],
        is_backward: bool,
        suits: Callable[[Sequence[Any]], bool] = bool,
    ) -> None:
        self._device, self._names, self._forms, self._suits = device, names, forms, suits
        self._is_backward = is_backward
        self._exists = [form is not None for form in forms]
        self._guards: list[list[Callable[..., bool]]] = [[], []]  # By grad mode, which none sees.

    def passes(self, tensors: Sequence[Any]) -> bool:
        """Whether all are ready, and no tracer or mode watches. A guard of torch's remembers the
        answer for tensors just like these."""
        is_plain = dual_level() == -1 and not count_dispatch_modes()
        if not is_plain or [*map(is_not, tensors, repeat(None))] != self._exists:
            return False
        present, guards = [*compress(tensors, self._exists)], self._guards[is_grad_enabled()]
        for guard in guards:
            if guard(*present) and all(map(storage_address, present)):
                return True
        forms = filter(None, self._forms)
        if not (is_unwatched() and all(map(is_ready, present, forms, repeat(self._device)))):
            return False
        if is_suited := self._suits(tensors):
            guards[:] = kinds.guard_for(*present), *guards[: _MOST_GUARDS - 1]
        return is_suited

    def admit(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """The tensors, with a copy in the place of each that a kernel could not read as it is."""
        return tuple(
            None if form is None else self._mend(name, tensor, form)
            for name, form, tensor in zip(self._names, self._forms, tensors, strict=True)
        )

    def _mend(self, name: str, tensor: Tensor, form: Form) -> Tensor:
        if is_ready(tensor, form, self._device):
            return tensor
        if self._is_backward:
            name = f"the {name[5:]}'s gradient" if name.startswith("grad_") else f"the saved {name}"
        if kinds.overriding([tensor]):  # Its class could change what any call below does.
            tensor = Tensor.as_subclass(tensor, Tensor)
        tensor = strided(tensor)
        has_memory = kinds.has_storage(tensor) and not kinds.is_lazy_zeros(tensor)
        if has_memory and tensor.numel() and not _is_backed(tensor):
            raise ValueError(
                f"{name} has no memory behind it: its storage has been freed or shrunk, as FSDP "
                "and offloading do between uses"
            )
        if not has_memory or tensor.is_neg():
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

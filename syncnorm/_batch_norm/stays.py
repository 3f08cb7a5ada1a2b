"""Stays inside `syncnorm.local`. A checkpoint's second pass must synchronise as its first did."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch.distributed as dist
from torch import nn

from .._torch import autograd
from .._torch.modules import own_attribute
from .call import Inputs

ATTRIBUTE = "_stay"


class _Flag:
    """What a layer holds during a stay. A copy of the layer is never left inside it: a shallow
    one shares the flag, and any other gets an empty set, which every loader can build."""

    def __init__(self) -> None:
        self.is_open = True

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()


def is_local(layer: nn.Module) -> bool:
    flag = own_attribute(layer, ATTRIBUTE)
    return flag is not None and getattr(flag, "is_open", False)


def without_flag(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != ATTRIBUTE}


class _Stay:
    """It is known by the numbers of the autograd nodes made meanwhile."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.layers, self.thread = WeakSet(layers), threading.get_ident()
        self.start = autograd.next_node_number()
        self.end: int | None = None
        self._outermost: WeakValueDictionary[int, autograd.BackwardPass] = WeakValueDictionary()

    def holds(self, node: int) -> bool:
        return self.start <= node and (self.end is None or node < self.end)

    def is_about(self, inputs: Inputs) -> bool:
        name = "weight" if inputs.running_mean is None else "running_mean"
        return any(getattr(layer, name) is getattr(inputs, name) for layer in self.layers)

    def knows_node_numbers(self) -> bool:
        """Not in a backward inside another, on a thread that has numbered those nodes itself."""
        thread = threading.get_ident()
        if thread == self.thread:
            return True
        outermost = self._outermost.get(thread)
        if outermost is None:
            outermost = self._outermost[thread] = autograd.BackwardPass()
        return outermost.is_innermost()


# These belong to the process, as a compiled graph knows no layer, and a layer may have no tensor.
_stays: deque[_Stay] = deque(maxlen=64)


@contextmanager
def stay_local(layers: Iterable[nn.Module]) -> Iterator[None]:
    entering = [layer for layer in layers if not is_local(layer)]
    stay, flag = _Stay(entering), _Flag()
    if not autograd.in_backward():  # A checkpointed function that enters does so in both passes.
        _stays.append(stay)
    for layer in entering:
        vars(layer)[ATTRIBUTE] = flag
    try:
        yield
    finally:
        stay.end, flag.is_open = autograd.next_node_number(), False
        for layer in entering:
            vars(layer).pop(ATTRIBUTE, None)


def check_like_first_pass(inputs: Inputs, is_synchronised: bool) -> None:
    """The node that asks for the second pass was made during the first."""
    node = autograd.running_node_number() if _stays else None
    if node is None:
        return
    stays = [stay for stay in tuple(_stays) if stay.knows_node_numbers()]
    stays = [s for s in stays if (s.holds(node) or s.end is None) and s.is_about(inputs)]
    was_local = any(stay.holds(node) for stay in stays)
    is_in_job = dist.is_available() and dist.is_initialized()
    if is_synchronised if was_local else bool(stays) and is_in_job:
        raise RuntimeError(
            "activation checkpointing is repeating a SyncBatchNorm's forward pass, but only one "
            "of the two passes is inside syncnorm.local, so the gradients would be wrong. Run "
            "forward and backward in the same `with syncnorm.local(model):` block"
        )

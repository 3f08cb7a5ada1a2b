"""What a checkpoint's second pass must know of its first: whether that was local, which masks it
had, and whether it counted the batch.

Activation checkpointing repeats a forward pass inside backward, and says nothing of which. But
autograd numbers its nodes in the order in which each thread makes them, and the node that asks for
the second pass was made during the first. So a record holds the numbers of its time.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._distributed.binding import Uncopied
from .._torch import autograd, tensors
from .call import Inputs, Options

LOCAL = "_of_local_block"  # The attribute of a layer inside `syncnorm.local`.
MOST_RECORDS = 64


@dataclass(eq=False)
class FirstPass:
    """A stretch of one thread's forward work. It made the nodes from `start` up to `end`."""

    local: Iterable[nn.Module] = ()  # The layers that were inside `syncnorm.local`.
    masks: Callable[[], Any] | None = None  # A weak reference to its block of `syncnorm.masked`.
    has_counted: bool = True  # Whether it moved the running statistics.
    thread: int = field(default_factory=threading.get_ident)
    start: float = field(default_factory=autograd.next_node_number)
    end: float = math.inf

    def is_repeated(self) -> bool:
        """Whether the node whose backward this thread is running is one of its own."""
        node = autograd.running_node_number()
        return node is not None and self.start <= node < self.end

    @contextmanager
    def recorded_in(self, records: deque["FirstPass"]) -> Iterator[None]:
        # A checkpointed function that enters does so in both passes.
        if not autograd.in_backward():
            records.append(self)
        try:
            yield
        finally:
            self.end = autograd.next_node_number()


# The latest blocks of each kind. They belong to the process, as a compiled graph knows no layer,
# and a layer may have no tensor.
local_passes: deque[FirstPass] = deque(maxlen=MOST_RECORDS)
masked_passes: deque[FirstPass] = deque(maxlen=MOST_RECORDS)
_outermost: WeakValueDictionary[int, autograd.BackwardPass] = WeakValueDictionary()  # By thread.


def is_local(layer: nn.Module) -> bool:
    return getattr(getattr(layer, LOCAL, None), "is_open", False)


@contextmanager
def stay_local(layers: Iterable[nn.Module]) -> Iterator[None]:
    """A shallow copy of a layer shares its flag, and so leaves the block with it."""
    entering, flag = [layer for layer in layers if not is_local(layer)], Uncopied(is_open=True)
    for layer in entering:
        vars(layer)[LOCAL] = flag
    try:
        with FirstPass(local=WeakSet(entering)).recorded_in(local_passes):
            yield
    finally:
        vars(flag)["is_open"] = False
        for layer in entering:
            vars(layer).pop(LOCAL, None)


def counted_once(inputs: Inputs, options: Options, is_synchronised: bool) -> Inputs:
    """The inputs of a call, in training without the running statistics unless it must move them.

    The first pass counts the batch, unless it runs with `track_running_stats` off, as under
    fairscale's wrapper. Then the second does.
    """
    if not options.training:
        return inputs
    counts, mean = options.tracks, inputs.running_mean
    if autograd.in_backward():
        _check_locality(inputs, is_synchronised)
        if counts and not autograd.in_checkpoint():
            repeated = [each for each in tuple(_calls_of(mean)) if each.is_repeated()]
            counts = bool(repeated) and not min(repeated, key=lambda each: each.end).has_counted
        else:
            counts = False
    if autograd.in_custom_forward():  # A reentrant checkpoint's node was made just before.
        calls = _calls_of(mean)
        call = FirstPass(has_counted=options.tracks, start=0, end=autograd.next_node_number())
        if calls and (calls[-1].thread, calls[-1].has_counted) == (call.thread, options.tracks):
            calls.pop()
        calls.append(call)
    return inputs if counts else inputs.without_running()


def _calls_of(mean: Any) -> deque[FirstPass]:
    """A layer's calls inside an `autograd.Function`. They are kept with the running mean's storage:
    a compiled graph knows a layer only by its tensors, and a storage's attributes reach no copy."""
    if not (
        isinstance(mean, Tensor) and mean.layout is torch.strided and tensors.has_storage(mean)
    ):
        return deque()
    by_offset = vars(mean.untyped_storage()).setdefault(__name__, {})
    offset = mean.storage_offset()
    return by_offset.get(offset) or by_offset.setdefault(offset, deque(maxlen=MOST_RECORDS))


def _check_locality(inputs: Inputs, is_synchronised: bool) -> None:
    if not local_passes or autograd.running_node_number() is None:
        return
    name = "weight" if inputs.running_mean is None else "running_mean"
    # In a backward inside another, a thread other than the record's has numbered the nodes itself.
    thread = threading.get_ident()
    outermost = _outermost.get(thread) or _outermost.setdefault(thread, autograd.BackwardPass())
    records = [
        each
        for each in tuple(local_passes)
        if each.thread == thread or outermost.is_innermost()
        if each.is_repeated() or each.end == math.inf
        if any(getattr(layer, name) is getattr(inputs, name) for layer in each.local)
    ]
    is_in_job = dist.is_available() and dist.is_initialized()
    if is_synchronised if any(each.is_repeated() for each in records) else records and is_in_job:
        raise RuntimeError(
            "activation checkpointing is repeating a SyncBatchNorm's forward pass, but only one "
            "of the two passes is inside syncnorm.local, so the gradients would be wrong. Run "
            "forward and backward in the same `with syncnorm.local(model):` block"
        )

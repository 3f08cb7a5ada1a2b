"""The masks of `syncnorm.masked`. They belong to a thread, and a checkpoint's second pass gets
those of its first."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._exchange.names import called
from .._torch import autograd, tensors

ATTRIBUTE = "_masks"
_Masks = tuple[tuple[Tensor, int], ...]  # Equal ones have the same number.


class _Holder:
    """What a layer keeps from its first `masked` on. A copy or a file gets an empty set."""

    def __init__(self) -> None:
        self.thread, self.name = threading.local(), ""

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()


class _Block:
    """One `with`. It is also known by the numbers of the autograd nodes made meanwhile."""

    def __init__(self, layers: Mapping[str, nn.Module], masks: _Masks) -> None:
        self.holders = [_holder_of(layer, name) for name, layer in layers.items()]
        self.masks, self._versions = masks, [tensors.version(mask) for mask, _ in masks]
        self.thread, self.start = threading.get_ident(), autograd.next_node_number()
        self.end: int | None = None

    def holds(self, node: int) -> bool:
        return self.start <= node and (self.end is None or node < self.end)

    def check_unchanged(self) -> None:
        if [tensors.version(mask) for mask, _ in self.masks] != self._versions:
            raise RuntimeError(
                "a mask of syncnorm.masked has been changed in place between the two passes of a "
                "checkpoint: give each batch a mask of its own"
            )


def _holder_of(layer: nn.Module, name: str) -> _Holder:
    with _lock:
        if not isinstance(vars(layer).get(ATTRIBUTE), _Holder):
            vars(layer)[ATTRIBUTE] = _Holder()
    vars(layer)[ATTRIBUTE].name = name
    return vars(layer)[ATTRIBUTE]


class _Thread(threading.local):
    blocks: Sequence[_Block] = ()
    task = -1  # The backward pass in which they were set, if any.


_lock, _thread = threading.Lock(), _Thread()
recent: deque[_Block] = deque(maxlen=64)  # For the checkpoints of other libraries.


def _switch(blocks: Sequence[_Block], task: int) -> None:
    for block, masks in [(b, None) for b in _thread.blocks] + [(b, b.masks) for b in blocks]:
        for holder in block.holders:
            holder.thread.masks = masks
    _thread.blocks, _thread.task = blocks, task


@contextmanager
def _only(blocks: Sequence[_Block]) -> Iterator[None]:
    before = _thread.blocks, _thread.task
    _switch(blocks, autograd.graph_task())
    try:
        yield
    finally:
        _switch(*before)


@contextmanager
def with_masks(layers: Mapping[str, nn.Module], masks: _Masks) -> Iterator[None]:
    _watch_checkpoints()
    outer, block = _blocks_in_force(), _Block(layers, masks)
    if not autograd.in_backward():
        recent.append(block)
    try:
        with _only([*outer, block]):
            yield
    finally:
        block.end = autograd.next_node_number()


@functools.cache
def _watch_checkpoints() -> None:
    autograd.wrap_second_passes(_with_present_masks)


def _with_present_masks(function: Callable[..., Any]) -> Callable[..., Any]:
    blocks = _blocks_in_force()

    def second_pass(*args: Any, **kwargs: Any) -> Any:
        for block in blocks:
            block.check_unchanged()
        with _only(blocks):
            return function(*args, **kwargs)

    return second_pass


def is_other_second_pass() -> bool:
    """Whether a checkpoint other than torch's may be repeating a pass that had masks."""
    return bool(recent) and autograd.graph_task() not in (-1, _thread.task)


def _blocks_in_force() -> Sequence[_Block]:
    """The node that asks for such a second pass was made during the first."""
    if not is_other_second_pass():
        return _thread.blocks
    node, known = autograd.running_node_number() or 0, tuple(recent)
    blocks = [block for block in known if block.holds(node)]
    is_too_old = len(known) == recent.maxlen and node < known[0].start
    is_too_old &= known[0].thread == known[-1].thread
    if is_too_old or len({block.thread for block in blocks}) > 1:
        raise _unknown_masks("with several threads or so many batches in flight")
    for block in blocks:
        block.check_unchanged()
    return blocks


def _unknown_masks(case: str) -> RuntimeError:
    return RuntimeError(
        f"syncnorm.masked cannot give the second pass of this checkpoint its masks {case}: use "
        "torch.utils.checkpoint, or enter syncnorm.masked inside the checkpointed function"
    )


def check_graphs_masks() -> None:
    """For a compiled graph, which has read the masks that are in force on this thread."""
    is_repeated = is_other_second_pass() and autograd.in_custom_forward()
    if is_repeated and [*_blocks_in_force()] != [*_thread.blocks]:
        raise _unknown_masks("under torch.compile")


def first_passes_masks() -> Any:
    """A context for what `is_other_second_pass`."""
    blocks = _blocks_in_force()
    if blocks and autograd.in_custom_forward():
        raise _unknown_masks("inside another")
    return _only(blocks)


def mask_for(holder: Any, input: Any) -> Tensor | None:
    if not is_dynamo_compiling() and is_other_second_pass():
        with first_passes_masks():
            return mask_for(holder, input)
    masks = getattr(holder.thread, "masks", None) if isinstance(holder, _Holder) else None
    if masks is None or not isinstance(input, Tensor) or input.dim() < 2:
        return None
    samples, positions = input.shape[0], tuple(input.shape[2:])
    shapes = (samples, *positions), (samples, 1, *positions)
    fitting = [(mask, number) for mask, number in masks if tuple(mask.shape) in shapes]
    if not fitting or any(number != fitting[0][1] for _, number in fitting):
        problem = "several different masks fit" if fitting else "no mask fits"
        given = ", ".join([str(tuple(mask.shape)) for mask, _ in masks])
        raise ValueError(
            f"{problem} the input of {called(holder.name)}: that has the shape "
            f"{tuple(input.shape)}, and so needs a mask of {shapes[0]} or {shapes[1]}. The masks "
            f"of syncnorm.masked have {given}"
        )
    mask = fitting[0][0]
    return (mask if mask.dim() < input.dim() else mask.squeeze(1)).to(input.device, torch.bool)

"""The masks of `syncnorm.masked`. They belong to a thread, and a checkpoint's second pass gets
those of its first."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._distributed.binding import Uncopied, called
from .._torch import autograd, tensors
from .._torch.modules import own_attribute
from .first_pass import MOST_RECORDS, FirstPass, masked_passes

ATTRIBUTE = "_of_masked_block"
_Masks = tuple[tuple[Tensor, int], ...]  # Equal ones have the same number.
# The ids of the blocks. While there is one, torch's checkpoints pass on the masks.
_living: set[int] = set()


def _forget(block: int, undo_wrapping: Callable[[], None]) -> None:
    """Any thread may free a block, even gloo's, and so may a collection inside the lock."""
    with _lock:
        _living.discard(block)
        if not _living:
            undo_wrapping()


class _Block:
    """One `with`. It lives until that ends, and while a checkpoint may repeat a pass of it."""

    def __init__(self, layers: Mapping[str, nn.Module], masks: _Masks) -> None:
        self.holders = [_holder_of(layer, name) for name, layer in layers.items()]
        self.masks, self._versions = masks, [tensors.version(mask) for mask, _ in masks]
        self.record = FirstPass(masks=weakref.ref(self))
        # The calls of layers that other libraries' checkpoints have yet to repeat. Meanwhile, the
        # record keeps this block alive. torch's own checkpoints do that themselves.
        self.awaited, self.is_torchs = 0, False
        with _lock:
            _living.add(id(self))
            undo = autograd.wrap_second_passes(_SecondPass)
        weakref.finalize(self, _forget, id(self), undo).atexit = False

    def await_calls(self, count: int) -> None:
        self.awaited += count
        is_held = self.awaited > 0 and not self.is_torchs
        self.record.masks = (lambda: self) if is_held else weakref.ref(self)

    def check_unchanged(self) -> None:
        if [tensors.version(mask) for mask, _ in self.masks] != self._versions:
            raise RuntimeError(
                "a mask of syncnorm.masked has been changed in place between the two passes of a "
                "checkpoint: give each batch a mask of its own"
            )


def _holder_of(layer: nn.Module, name: str) -> Any:
    """What a layer keeps from its first `masked` on."""
    with _lock:
        if not isinstance(vars(layer).get(ATTRIBUTE), Uncopied):
            vars(layer)[ATTRIBUTE] = Uncopied(thread=threading.local())
    vars(layer)[ATTRIBUTE].name = name
    return vars(layer)[ATTRIBUTE]


class _Thread(threading.local):
    blocks: Sequence[_Block] = ()
    task = -1  # The backward pass in which they were set, if any.


_lock, _thread = threading.RLock(), _Thread()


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
    outer, block = _blocks_in_force(), _Block(layers, masks)
    with block.record.recorded_in(masked_passes), _only([*outer, block]):
        yield


class _SecondPass:
    """The function of one of torch's checkpoints, with the blocks of its first pass."""

    def __init__(
        self, function: Callable[..., Any], blocks: Sequence[_Block] | None = None
    ) -> None:
        self._function, self._blocks = function, _blocks_in_force() if blocks is None else blocks
        for block in self._blocks:
            block.is_torchs = True
            block.await_calls(0)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for block in self._blocks:
            block.check_unchanged()
        with _only(self._blocks):
            return self._function(*args, **kwargs)


def note_call() -> None:
    """Any `autograd.Function` may be another library's checkpoint. From its second pass on, its
    node holds the block."""
    for block in _thread.blocks:
        if autograd.in_backward():
            block.await_calls(-autograd.keep_with_running_node(block))
        else:
            block.await_calls(autograd.in_custom_forward())


def is_other_second_pass() -> bool:
    """Whether a checkpoint other than torch's may be repeating a pass that had masks."""
    is_new_task = bool(masked_passes) and autograd.graph_task() not in (-1, _thread.task)
    return is_new_task and not autograd.in_torchs_second_pass()


def _blocks_in_force() -> Sequence[_Block]:
    if not is_other_second_pass():
        return _thread.blocks
    records = [each for each in tuple(masked_passes) if each.is_repeated()]
    oldest, node = masked_passes[0], autograd.running_node_number() or 0
    is_too_old = len(masked_passes) == MOST_RECORDS and node < oldest.start
    is_too_old &= oldest.thread == masked_passes[-1].thread
    if is_too_old or len({each.thread for each in records}) > 1:
        raise _unknown_masks("with several threads or so many batches in flight")
    blocks = [block for each in records if each.masks and (block := each.masks())]
    if len(blocks) < len(records):  # No layer has been seen in the first pass.
        raise _unknown_masks("under torch.compile")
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


def mask_of(layer: nn.Module, input: Any) -> Tensor | None:
    holder = own_attribute(layer, ATTRIBUTE)
    return None if holder is None else mask_for(holder, input)


def mask_for(holder: Any, input: Any) -> Tensor | None:
    if not is_dynamo_compiling():
        if is_other_second_pass():
            with first_passes_masks():
                return mask_for(holder, input)
        note_call()
    masks = getattr(holder.thread, "masks", None) if isinstance(holder, Uncopied) else None  # type: ignore[attr-defined]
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

"""Forward passes that activation checkpointing runs again, inside a backward pass.

A batch must count once in the running statistics. The first pass counts it, unless it runs with
`track_running_stats` off, as under fairscale's wrapper. Then the second pass does.
"""

import threading
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import autograd, tensors
from .call import Inputs, Options
from .stays import check_like_first_pass

_MOST_RUNS = 64


class _Run(NamedTuple):
    """A layer's successive calls inside the forward of an `autograd.Function`, all alike."""

    thread: int
    has_counted: bool
    end: int  # Each of those functions has a lower number than this.


def counted_once(inputs: Inputs, options: Options, is_synchronised: bool) -> Inputs:
    """The inputs of a training call, without the running statistics unless it must move them."""
    counts = options.tracks
    if autograd.in_backward():
        check_like_first_pass(inputs, is_synchronised)
        counts = counts and _was_left_to_second_pass(inputs.running_mean)
    if autograd.in_custom_forward():
        _note_first_pass(inputs.running_mean, options.tracks)
    return inputs if counts else inputs.without_running()


def _runs_of(mean: Any) -> deque[_Run]:
    """They are kept with the running mean's storage: a compiled graph knows a layer only by its
    tensors, and a storage's attributes reach no copy and no file."""
    is_plain = isinstance(mean, Tensor) and mean.layout is torch.strided
    if not (is_plain and tensors.has_storage(mean)):
        return deque()
    by_offset = vars(mean.untyped_storage()).setdefault("_syncnorm_runs", {})
    offset = mean.storage_offset()
    return by_offset.get(offset) or by_offset.setdefault(offset, deque(maxlen=_MOST_RUNS))


def _note_first_pass(mean: Any, has_counted: bool) -> None:
    runs = _runs_of(mean)
    run = _Run(threading.get_ident(), has_counted, autograd.next_node_number())
    if runs and runs[-1][:2] == run[:2]:
        runs.pop()
    runs.append(run)


def _was_left_to_second_pass(mean: Any) -> bool:
    """A reentrant checkpoint is a node that was made just before its first pass."""
    runs = tuple(_runs_of(mean))
    if all(run.has_counted for run in runs) or autograd.in_checkpoint():
        return False
    node = autograd.running_node_number()
    later = [run for run in runs if node is not None and run.end > node]
    return bool(later) and not min(later, key=lambda run: run.end).has_counted

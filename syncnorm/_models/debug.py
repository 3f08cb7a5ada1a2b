"""Switches debug mode on for a model, and gives its layers their names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._distributed import debug as meetings
from .._distributed.binding import layers_of
from .._torch.ddp import join_settings


@contextmanager
def debug(model: nn.Module, timeout: float = meetings.DEFAULT_TIMEOUT) -> Iterator[None]:
    """Inside, ranks that are out of step raise `RankMismatchError` where they would hang.

    Every rank must enter it. `timeout` is how many seconds a rank waits for the others.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    watcher = meetings.Watcher(timeout)
    named = model.module if isinstance(model, DistributedDataParallel) else model
    layers = layers_of(named)
    watcher.names.update({layer: name for name, layer in layers.items() if name})

    # DDP's own broadcast comes first in a forward pass, and on gloo would hang unexplained.
    @torch.compiler.disable
    def before_broadcast(ddp: Any, _: Any) -> None:
        if ddp.will_sync_module_buffers() and not join_settings(ddp)[0]:
            place = f"DDP's buffer broadcast, ahead of layer {next(iter(layers))!r}, forward"
            watcher.meet(ddp.process_group, place)

    with ExitStack() as undo:
        if named is not model and layers:
            undo.enter_context(model.register_forward_pre_hook(before_broadcast))
        undo.callback(setattr, meetings, "watcher", meetings.watcher)
        meetings.watcher = watcher
        yield

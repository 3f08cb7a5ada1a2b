"""Adds up a layer's 2C+1 buffer over its group."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from .._torch.distributed import nccl_backend, traceable_all_reduce
from . import debug
from .groups import Group

_backends: "WeakKeyDictionary[Group, Any]" = WeakKeyDictionary()


class Exchange(NamedTuple):
    group: Group
    layer: str | None  # Its name, in debug mode.

    def meet(self, sums: Tensor, direction: str) -> None:
        if debug.watcher is not None:
            debug.watcher(self.group, self.layer, direction, sums.numel() // 2)

    def all_reduce(self, sums: Tensor, direction: str) -> Tensor:
        """Returns the total. It may be `sums` itself, overwritten."""
        self.meet(sums, direction)
        if self.group not in _backends:
            _backends[self.group] = nccl_backend(self.group)
        if sums.is_cuda and (backend := _backends[self.group]) is not None:
            options = dist.AllreduceOptions()
            options.asyncOp = False  # On the current stream, with no events.
            if (work := backend.allreduce([sums], options)) is not None:
                work.wait()
        else:
            dist.all_reduce(sums, group=self.group)
        return sums


class TracedExchange(Exchange):
    """The same by ops that a tracer can see."""

    def all_reduce(self, sums: Tensor, direction: str) -> Tensor:
        if type(sums) is Tensor:
            self.meet(sums, direction)
        return traceable_all_reduce(sums, self.group)

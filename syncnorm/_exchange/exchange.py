"""Adds up a layer's 2C+1 buffer over a group: what all exchanges share, and torch's own."""

import weakref

import torch.distributed as dist
from torch import Tensor

from .._backend import cuda_backend
from .._torch import cuda
from . import debug
from .groups import Group
from .names import DIRECTIONS
from .watchdog import Watch

CLOSED, FORWARD, BACKWARD, DOUBLE_BACKWARD = range(len(DIRECTIONS))


class UnavailableError(Exception):
    """Why an exchange cannot be used."""


class Exchange:
    """For one group on one device, through the process group.

    `layer` is always the address of one of the layer's tensors, by which `names` can find it.
    """

    name = "torch"
    obstacle = ""  # What kept the exchange that was asked for from being used.

    def __init__(self, group: Group, device: int, watch: Watch | None = None) -> None:
        self._group, self.device, self.watch = weakref.ref(group), device, watch

    @property
    def group(self) -> Group:
        if (group := self._group()) is None:
            raise RuntimeError("the process group of this layer's forward pass has been destroyed")
        return group

    def all_reduce(self, sums: Tensor, direction: int, layer: int) -> Tensor:
        """Returns the total. It may be `sums` itself, overwritten."""
        dist.all_reduce(sums, group=self.group)
        return sums

    def slot(self) -> int:
        """Where the kernels around the exchange write their ticket for the watchdog, or 0."""
        if self.watch is None:
            return 0
        stream = cuda.current_stream(self.device)
        return self.watch.slots.get(stream) or self.watch.new_slot(stream)

    def open(self) -> tuple[int, int, int]:
        """For the C++ interpreter, before each direction: the slot, and if it may call
        `ncclAllReduce` itself, the address of that and the communicator. A status other than
        success then goes to `finish`."""
        return self.slot(), 0, 0

    def write_ticket(self, direction: int, layer: int = 0, channels: int = 0) -> None:
        """By a kernel of its own, where no step stands beside the exchange."""
        if slot := self.slot():
            cuda_backend("exchange.tickets").write(self.device, slot, layer, direction, channels)

    def abandon(self) -> None:
        """After an error: no kernel may be left to close the ticket, and that is no stall."""
        if self.watch is not None:
            self.watch.slots.pop(cuda.current_stream(self.device), None)

    def all_reduce_alone(self, sums: Tensor, direction: int, layer: int) -> Tensor:
        """`all_reduce` where no step stands on either side."""
        self.write_ticket(direction, layer, sums.numel() // 2)
        try:
            return self.all_reduce(sums, direction, layer)
        finally:
            self.write_ticket(CLOSED)


class CheckedExchange(Exchange):
    """In debug mode: the ranks compare where they are, and then use the group's exchange."""

    def __init__(self, inner: Exchange, layer_name: str | None) -> None:
        super().__init__(inner.group, inner.device, inner.watch)
        self._inner, self._layer_name = inner, layer_name

    def all_reduce(self, sums: Tensor, direction: int, layer: int) -> Tensor:
        if debug.watcher is not None:
            debug.watcher(self.group, self._layer_name, DIRECTIONS[direction], sums.numel() // 2)
        return self._inner.all_reduce(sums, direction, layer)

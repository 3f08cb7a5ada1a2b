"""Adds up a layer's 2C+1 buffer over a group: what all exchanges share, and torch's own."""

import weakref

import torch.distributed as dist
from torch import Tensor
from torch.cuda import is_current_stream_capturing

from .._backend import cuda_backend
from .._torch import cuda
from . import attendance, mismatch, names, stalls, timeouts
from .groups import Group
from .watchdog import Watch

CLOSED, FORWARD, BACKWARD, DOUBLE_BACKWARD, BROADCAST = range(len(names.DIRECTIONS))


class Exchange:
    """For one group on one device, through the process group. `names` explains `identity`."""

    name = "torch"
    obstacle = ""  # What kept the exchange that was asked for from being used.

    def __init__(self, group: Group, device: int, watch: Watch | None = None) -> None:
        self._group, self.device, self.watch = weakref.ref(group), device, watch

    @property
    def group(self) -> Group:
        if (group := self._group()) is None:
            raise RuntimeError("the process group of this layer's forward pass has been destroyed")
        return group

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        """Returns the total. It may be `sums` itself, overwritten."""
        timeouts.pass_on(self.group)
        with stalls.explained(lambda: names.describe(identity, direction, sums.numel() // 2)):
            dist.all_reduce(sums, group=self.group)
        return sums

    def slot(self) -> int:
        """Before each direction on a GPU: where its kernels write the watchdog's ticket, or 0."""
        if mismatch.word.value:
            mismatch.poll()
        if (watch := self.watch) is None:
            return 0
        stream = cuda.current_stream(self.device)
        return (not stream and watch.slots.get(0)) or _slot_in(watch, stream)

    def open(self) -> tuple[int, int, int]:
        """For the C++ interpreter, before each direction: the slot, and if it may call
        `ncclAllReduce` itself, the address of that and the communicator. A status other than
        success then goes to `finish`."""
        return self.slot(), 0, 0

    def write_ticket(self, direction: int, identity: int = 0, channels: int = 0) -> None:
        """By a kernel of its own, where no step stands beside the exchange."""
        if self.watch is not None:
            slot = _slot_in(self.watch, cuda.current_stream(self.device))
            cuda_backend("exchange.tickets").write(self.device, slot, identity, direction, channels)

    def abandon(self) -> None:
        """After an error: no kernel may be left to close the ticket, and that is no stall."""
        if self.watch is not None:
            self.watch.slots.pop(cuda.current_stream(self.device), None)

    def all_reduce_alone(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        """`all_reduce` where no step stands on either side."""
        self.write_ticket(direction, identity, sums.numel() // 2)
        try:
            return self.all_reduce(sums, direction, identity)
        finally:
            self.write_ticket(CLOSED)


def _slot_in(watch: Watch, stream: int) -> int:
    if stream and is_current_stream_capturing():
        attendance.note_capture(stream)
    return watch.slots.get(stream) or watch.new_slot(stream)

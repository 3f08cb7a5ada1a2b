"""Adds up a layer's 2C+1 buffer over a group: what all exchanges share, and torch's own."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.cuda import is_current_stream_capturing

from .._cuda import graphs, tickets
from .._torch import cuda, distributed
from . import binding, errors, mismatch
from .groups import CPU, Group

_SLOT_BYTES = 16
CLOSED, FORWARD, BACKWARD, DOUBLE_BACKWARD, BROADCAST = range(len(binding.DIRECTIONS))


class Exchange:
    """For one group on one device, through the process group. `binding` explains `identity`."""

    name = "torch"
    obstacle = ""  # What kept the exchange that was asked for from being used.
    # The addresses of the watchdog's tickets, by stream, or None where the host itself waits.
    slots: dict[int, int] | None = None
    # Once C++ may call `ncclAllReduce` itself: its address, a function for the communicator,
    # `slots`, and the address of `mismatch.word`. A status other than success goes to `finish`.
    direct: tuple[int, Any, Any, int] | None = None

    def __init__(self, job: Any, group: Group, device: int) -> None:
        self.job, self._group, self.device = job, weakref.ref(group), device
        self.bits = mismatch.group_bits(group.size())  # Its part of each identity.

    @property
    def group(self) -> Group:
        if (group := self._group()) is None:
            raise RuntimeError("the process group of this layer's forward pass has been destroyed")
        return group

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        """Returns the total. It may be `sums` itself, overwritten."""
        distributed.follow_timeout(self.group, self.job.group)
        with errors.explained(identity, direction, sums.numel() // 2):
            dist.all_reduce(sums, group=self.group)
        return sums

    def slot(self) -> int:
        """Before each direction on a GPU: where its kernels write the watchdog's ticket, or 0."""
        if mismatch.word.value:
            mismatch.poll()
        if (slots := self.slots) is None:
            return 0
        stream = cuda.current_stream(self.device)
        return (not stream and slots.get(0)) or self._slot_in(slots, stream)

    def _slot_in(self, slots: dict[int, int], stream: int) -> int:
        if stream and is_current_stream_capturing():
            graphs.lend(self.job.world.captures, stream)
        return slots.get(stream) or slots.setdefault(stream, graphs.pinned_zeros(_SLOT_BYTES))

    @contextlib.contextmanager
    def ticket(self, identity: int, direction: int, channels: int) -> Iterator[None]:
        """Opened and closed by kernels of its own, where no step stands beside a collective."""
        if self.slots is None:
            yield
            return
        slot = self._slot_in(self.slots, cuda.current_stream(self.device))
        tickets.write(self.device, slot, identity, direction, channels)
        try:
            yield
        finally:
            tickets.write(self.device, slot, 0, CLOSED, 0)

    def abandon(self) -> None:
        """After an error: no kernel may be left to close the ticket, and that is no stall."""
        if self.slots is not None:
            self.slots.pop(cuda.current_stream(self.device), None)

    def all_reduce_alone(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        """`all_reduce` where no step stands on either side."""
        with self.ticket(identity, direction, sums.numel() // 2):
            return self.all_reduce(sums, direction, identity)

    def look(self, is_open: bool) -> tuple[str, str]:
        """For the watchdog: why the exchange has failed, if it has, and who it is waiting for."""
        return "", ""

    def without_input_gradient(self, identity: int) -> tuple["Exchange", int]:
        """For a call that has a backward, which all-reduces only if another rank needs it. The
        host cannot read that inside a capture, so there this rank asks for it."""
        if self.device != CPU and is_current_stream_capturing():
            return self, identity | mismatch.NEEDS
        return self._sending_to_host, identity

    @functools.cached_property
    def _sending_to_host(self) -> "Exchange":
        return Detour(self, after=mismatch.send_to_host)


class Detour(Exchange):
    """Another exchange, called from Python and with tickets of its own. `after` gets forward's
    totals and identity, and `before` each later direction, ahead of its all-reduce."""

    def __init__(self, inner: Exchange, before: Any = None, after: Any = None) -> None:
        super().__init__(inner.job, inner.group, inner.device)
        self._inner, self._before, self._after = inner, before, after

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        if type(sums) is not Tensor:  # It wraps other tensors, and so must see the op.
            return distributed.traceable_all_reduce(sums, self.group.group_name)
        self.slot()
        if self._before and direction != FORWARD:
            self._before(direction)
        sums = self._inner.all_reduce_alone(sums, direction, identity)
        if self._after and direction == FORWARD:
            self._after(sums, identity)
        return sums

"""One layer's part in adding up a 2C+1 buffer over its group."""

import torch.distributed as dist
from torch import Tensor

from .._backend import cuda_backend
from .._torch import cuda
from .._torch.distributed import traceable_all_reduce
from . import debug
from .groups import Group
from .link import link_of
from .names import DIRECTIONS

CLOSED, FORWARD, BACKWARD, DOUBLE_BACKWARD = range(len(DIRECTIONS))

# Where the kernels around an exchange tell the watchdog of it, and the layer's address.
Ticket = tuple[int, int]
NO_TICKET = 0, 0


class Exchange:
    __slots__ = ("device", "group", "layer", "link", "name")

    def __init__(self, group: Group, name: str | None, input: Tensor, own: Tensor | None) -> None:
        """`name` is the layer's, in debug mode. `own` is a tensor by which `names` can find it."""
        self.group, self.name, self.device = group, name, input.get_device()
        self.link = link_of(group, self.device) if self.device >= 0 else None
        self.layer = 0 if own is None else own.data_ptr()

    def ticket(self) -> Ticket:
        if self.link is None or (watch := self.link.watch) is None:
            return NO_TICKET
        stream = cuda.current_stream(self.device)
        return watch.slots.get(stream) or watch.new_slot(stream), self.layer

    def write(self, ticket: Ticket, direction: int, channels: int = 0) -> None:
        """By a kernel of its own, where no step stands beside the exchange."""
        if ticket[0]:
            cuda_backend("exchange.tickets").write(self.device, *ticket, direction, channels)

    def abandon(self) -> None:
        """After an error: no kernel may be left to close the ticket, and that is no stall."""
        if self.link is not None and self.link.watch is not None:
            self.link.watch.slots.pop(cuda.current_stream(self.device), None)

    def all_reduce(self, sums: Tensor, direction: int) -> Tensor:
        """Returns the total. It may be `sums` itself, overwritten."""
        if debug.watcher is not None:
            debug.watcher(self.group, self.name, DIRECTIONS[direction], sums.numel() // 2)
        if self.link is None:
            dist.all_reduce(sums, group=self.group)
        else:
            self.link.all_reduce(self.group, sums, direction, self.layer)
        return sums

    def all_reduce_alone(self, sums: Tensor, direction: int) -> Tensor:
        """The same where no step stands on either side."""
        ticket = self.ticket()
        self.write(ticket, direction, sums.numel() // 2)
        try:
            return self.all_reduce(sums, direction)
        finally:
            self.write(ticket, CLOSED)


class TracedExchange(Exchange):
    """The same by ops that a tracer can see. torch runs them, and its watchdog sees them."""

    def __init__(self, group: Group, name: str | None) -> None:
        self.group, self.name, self.link = group, name, None

    def all_reduce(self, sums: Tensor, direction: int) -> Tensor:
        if type(sums) is not Tensor:
            return traceable_all_reduce(sums, self.group)
        # A dispatch mode on one rank must not take that rank to another exchange.
        return Exchange(self.group, self.name, sums, None).all_reduce_alone(sums, direction)

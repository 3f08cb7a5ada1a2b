"""Finds the exchange of a call, eagerly and from a compiled graph."""

import itertools
import weakref

import torch.distributed as dist
from torch import Tensor

from .._torch import distributed
from .._torch.ddp import running_ddp
from . import binding, ddp, debug, groups
from .exchange import FORWARD, Detour, Exchange
from .groups import DEFAULT, Asked
from .job import job_of, jobs

_jobs = jobs.data  # type: ignore[attr-defined]
_serials = itertools.count()


def known_exchange(asked: Asked, device: int) -> Exchange | None:
    """None if `begin` has something to do first."""
    is_default = asked is DEFAULT
    group = dist.group.WORLD if is_default else asked
    job = None if group is None else _jobs.get(weakref.ref(group))
    if job is None or debug.watcher is not None or ((roll := job.world.roll) and roll.is_due()):
        return None
    return job.exchanges.get((is_default, device))


def exchange_of(asked: Asked, device: int, name: str | None = None) -> Exchange:
    """If it has yet to be set up, that takes all of its ranks. `name` is the layer's."""
    return job_of(groups.parent(asked)).exchange(isinstance(asked, str), device, name)


def begin(asked: Asked, device: int, name: str | None, channels: int) -> Exchange:
    """Once for each forward, after its checks: the roll call, and debug mode's meeting."""
    if exchange := known_exchange(asked, device):
        return exchange
    job = job_of(group := groups.parent(asked))
    if (running := running_ddp()) is not None:
        ddp.review(running)
    if (roll := job.world.roll) is not None and roll.is_due():
        roll.call()
    if debug.watcher is None:
        return exchange_of(asked, device, name)
    # Where all of its ranks take part, they meet in the user's group, as DDP's own do.
    if (roll and roll.absent) or len(job.ranks(isinstance(asked, str), name)) < group.size():
        group = exchange_of(asked, device, name).group
    place = weakref.ref(group)

    def meet(direction: int) -> None:
        if debug.watcher is not None and (group := place()) is not None:
            way = binding.DIRECTIONS[direction]
            debug.watcher.meet(group, f"{binding.called(name)}, {way}, {channels} channels")

    meet(FORWARD)
    return Detour(exchange_of(asked, device, name), before=meet)


class TracedExchange(Exchange):
    """By ops that a tracer can see. torch runs them, and its own watchdog sees them.

    A graph names an alias, which `aim` points at the real group each time that the graph runs. So
    tracing needs no other rank, and a graph stays right when ranks leave a join. A backward that
    may need no collective has an alias to itself, which can point at no rank at all.
    """

    def __init__(self, asked: Asked, device: int, may_skip: bool) -> None:
        self._group = weakref.ref(groups.parent(asked))
        self.alias = f"syncnorm@{device}@{groups.name_of(asked)}"
        self.backward_alias = f"{next(_serials)}@{self.alias}" if may_skip else self.alias

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        alias = self.alias if direction == FORWARD else self.backward_alias
        distributed.reserve_name(alias, self.group)
        return distributed.traceable_all_reduce(sums, alias)


def aim(alias: str, exchange: Exchange | None) -> None:
    if exchange is not None:
        exchange.slot()  # It looks for a mismatch, and notes a capture.
        distributed.follow_timeout(exchange.group, exchange.job.group)
    distributed.point_name(alias, exchange and exchange.group)

"""Which exchange a layer uses. It is chosen once, at a group's first use on a device."""

import warnings
import weakref
from typing import Any

from torch import Tensor

from .. import _settings
from .._torch import distributed
from .._torch.tensors import is_traced
from . import attendance, debug, groups, members, names, peer, timeouts
from .ballot import UnavailableError
from .ddp import watch_ddp
from .exchange import FORWARD, Exchange
from .groups import CPU, Asked, Group
from .names import DIRECTIONS
from .nccl import NcclExchange
from .watchdog import Watch, watch_for

EXCHANGES = "nccl", "torch", "peer"


def wanted() -> str:
    return _settings.choice("SYNCNORM_EXCHANGE", EXCHANGES)


wanted()  # A misspelt name is an error at once, also on a machine without a GPU.


def set_up(group: Group, device: int, name: str) -> Exchange:
    """The exchange of that name, or the nearest that can be used. Every rank must call this."""
    if distributed.store_of(group) is None:  # Its library handles faults in a way of its own.
        return _through_torch(group, device, name, "the group has no store")
    if device == CPU or not distributed.is_nccl(group):  # The host waits, and raises its timeouts.
        return _through_torch(group, device, name, "the group's backend is not NCCL")
    obstacles = []
    try:
        if name == "peer":
            return peer.PeerExchange(group, device, Watch(group))
        peer.decline(group, name)
    except UnavailableError as obstacle:
        obstacles.append(str(obstacle))
    exchange: Exchange | None = None
    try:
        exchange = None if name == "torch" else NcclExchange(group, device, Watch(group))
    except UnavailableError as obstacle:
        obstacles.append(str(obstacle))
    exchange = exchange or Exchange(group, device, watch_for(group, device))
    exchange.obstacle = "; ".join(obstacles)
    return exchange


def _through_torch(group: Group, device: int, name: str, obstacle: str) -> Exchange:
    exchange = Exchange(group, device)
    exchange.obstacle = "" if name == "torch" else obstacle
    return exchange


# By `_key`. An entry lasts as long as the group that carries its sums.
_chosen: dict[tuple[Any, ...], Exchange] = {}


def _key(asked: Asked, device: int) -> tuple[Any, ...]:
    is_default = asked is groups.DEFAULT
    return weakref.ref(groups.parent(asked) if is_default else asked), is_default, device


def _remember(key: tuple[Any, ...], exchange: Exchange) -> Exchange:
    _chosen[key] = exchange
    weakref.finalize(exchange.group, _chosen.pop, key, None).atexit = False
    return exchange


def known_exchange(asked: Asked, device: int, name: str | None) -> Exchange | None:
    """None if it has yet to be set up. `name` is the layer's."""
    roll = attendance.roll
    if debug.watcher is not None or (roll is not None and roll.is_due()):
        return _DeferredExchange(asked, device, name)
    return (_chosen if roll is None else roll.exchanges).get(_key(asked, device))


def exchange_of(asked: Asked, device: int, name: str | None = None) -> Exchange:
    return known_exchange(asked, device, name) or _find(asked, device, name)


def _find(asked: Asked, device: int, name: str | None) -> Exchange:
    roll, key = attendance.roll, _key(asked, device)
    if known := (_chosen if roll is None else roll.exchanges).get(key):
        return known
    watch_ddp()
    group = members.group_for(asked, device, attendance.absent(), name)
    exchange = _chosen.get(_key(group, device)) or _first_use(group, device)
    return _remember(key, exchange) if roll is None else roll.exchanges.setdefault(key, exchange)


def _first_use(group: Group, device: int) -> Exchange:
    exchange = _remember(_key(group, device), set_up(group, device, wanted()))
    if wanted() == "peer" != exchange.name and device != CPU:
        warnings.warn(
            f"SYNCNORM_EXCHANGE=peer cannot be used, so all ranks use the {exchange.name!r} "
            f"exchange: {exchange.obstacle}",
            stacklevel=1,
        )
    return exchange


def _call_roll_if_due() -> None:
    if attendance.roll is not None and attendance.roll.is_due():
        attendance.roll.call()


class _LateExchange(Exchange):
    """Finds the real exchange only at each all-reduce, and keeps no group alive."""

    def __init__(self, asked: Asked, device: int, name: str | None) -> None:
        super().__init__(groups.parent(asked), device)
        self._is_default, self._layer_name = isinstance(asked, str), name

    @property
    def asked(self) -> Asked:
        group = self.group  # It raises if that has been destroyed.
        return groups.DEFAULT if self._is_default else group


class _DeferredExchange(_LateExchange):
    """Before each all-reduce, the ranks answer a roll call, or in debug mode compare places."""

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        asked, name = self.asked, self._layer_name
        if direction == FORWARD:
            _call_roll_if_due()
        if debug.watcher is not None:
            # Where all of its ranks take part, they meet in the user's group, as DDP's own do.
            group = self.group
            is_part = self._is_default and len(members.default(name).ranks) < group.size()
            if is_part or attendance.absent():
                group = _find(asked, self.device, name).group
            debug.watcher(group, name, DIRECTIONS[direction], sums.numel() // 2)
        return _find(asked, self.device, name).all_reduce_alone(sums, direction, identity)


class TracedExchange(_LateExchange):
    """By ops that a tracer can see. torch runs them, and its own watchdog sees them.

    A graph names an alias, which `aim_alias` points at the real group each time that the graph
    runs. So tracing needs no other rank, and a graph stays right when ranks leave a join.
    """

    def __init__(self, asked: Asked, device: int, name: str | None) -> None:
        super().__init__(asked, device, name)
        self.alias = groups.alias(asked, device)

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        if is_traced(sums):
            distributed.reserve_name(self.alias, self.group)
            return distributed.traceable_all_reduce(sums, self.alias)
        name, device = self._layer_name, self.device
        if type(sums) is Tensor:  # A mode on one rank must not take that rank to another exchange.
            identity = names.identify(name, None)
            return exchange_of(self.asked, device, name).all_reduce_alone(sums, direction, identity)
        if direction == FORWARD:
            _call_roll_if_due()
        group = _find(self.asked, device, name).group
        return distributed.traceable_all_reduce(sums, group.group_name)


def aim_alias(alias: str, device: int, name: str | None) -> None:
    """Before each forward all-reduce of a graph. Backward's go to the same group."""
    _call_roll_if_due()
    exchange = _find(groups.named(alias), device, name)
    exchange.slot()  # It looks for a mismatch, and notes a capture.
    timeouts.pass_on(exchange.group)
    distributed.point_name(alias, exchange.group)

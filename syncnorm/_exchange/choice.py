"""Which exchange a group uses. It is chosen once, at the group's first use on a device."""

import warnings
import weakref
from typing import Any

from torch import Tensor

from .. import _settings
from .._torch.distributed import is_nccl, traceable_all_reduce
from . import debug, peer
from .exchange import CheckedExchange, Exchange, UnavailableError
from .groups import Group
from .nccl import NcclExchange, is_set
from .watchdog import Watch

EXCHANGES = "nccl", "torch", "peer"
CPU = -1


def wanted() -> str:
    return _settings.choice("SYNCNORM_EXCHANGE", EXCHANGES)


wanted()  # A misspelt name is an error at once, also on a machine without a GPU.


def set_up(group: Group, device: int, name: str) -> Exchange:
    """The exchange of that name, or the nearest that can be used. Every rank must call this."""
    if device == CPU or not is_nccl(group):  # The host waits, and raises its own timeouts.
        exchange = Exchange(group, device)
        exchange.obstacle = "" if name == "torch" else "the group's backend is not NCCL"
        return exchange
    watch, obstacles = Watch(group), []
    if name == "peer":
        try:
            return peer.PeerExchange(group, device, watch)
        except UnavailableError as obstacle:
            obstacles.append(str(obstacle))
    else:
        peer.decline(group, name)
    exchange = Exchange(group, device, None if is_set("TORCH_NCCL_BLOCKING_WAIT") else watch)
    try:
        exchange = exchange if name == "torch" else NcclExchange(group, device, watch)
    except UnavailableError as obstacle:
        obstacles.append(str(obstacle))
    exchange.obstacle = "; ".join(obstacles)
    return exchange


_chosen: dict[tuple[Any, int], Exchange] = {}


def known_exchange(group: Group, device: int, layer_name: str | None) -> Exchange | None:
    """None if it has yet to be set up."""
    exchange = _chosen.get((weakref.ref(group), device))
    if exchange is None or debug.watcher is None:
        return exchange
    return CheckedExchange(exchange, layer_name)


def exchange_of(group: Group, device: int, layer_name: str | None = None) -> Exchange:
    if known := known_exchange(group, device, layer_name):
        return known
    key = weakref.ref(group), device
    exchange = _chosen[key] = set_up(group, device, wanted())
    weakref.finalize(group, _chosen.pop, key, None).atexit = False
    if wanted() == "peer" != exchange.name and device != CPU:
        warnings.warn(
            f"SYNCNORM_EXCHANGE=peer cannot be used, so all ranks use the {exchange.name!r} "
            f"exchange: {exchange.obstacle}",
            stacklevel=1,
        )
    return known_exchange(group, device, layer_name) or exchange


class TracedExchange(Exchange):
    """By ops that a tracer can see. torch runs them, and its own watchdog sees them."""

    def __init__(self, group: Group, layer_name: str | None) -> None:
        super().__init__(group, CPU)
        self._layer_name = layer_name

    def all_reduce(self, sums: Tensor, direction: int, layer: int) -> Tensor:
        if type(sums) is not Tensor:
            return traceable_all_reduce(sums, self.group)
        # A dispatch mode on one rank must not take that rank to another exchange.
        exchange = exchange_of(self.group, sums.get_device(), self._layer_name)
        return exchange.all_reduce_alone(sums, direction, layer)

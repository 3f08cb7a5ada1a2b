"""How a group's GPUs add up a buffer. It is chosen once, at the group's first use."""

import os
import warnings
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from .._torch.distributed import is_nccl
from . import nccl, peer
from .groups import Group
from .nccl import UnavailableError
from .watchdog import Watch

EXCHANGES = "nccl", "torch", "peer"


def wanted() -> str:
    exchange = os.environ.get("SYNCNORM_EXCHANGE") or "nccl"
    if exchange not in EXCHANGES:
        raise ValueError(f"SYNCNORM_EXCHANGE must be one of {EXCHANGES}; got {exchange!r}")
    return exchange


wanted()  # A misspelt name is an error at once, also on a machine without a GPU.


class Link:
    """`exchange` is the one in use, and `obstacle` what kept the wanted one from being used."""

    def __init__(self, group: Group, device: int, exchange: str) -> None:
        self.exchange, self.obstacle = exchange, ""
        self._direct: nccl.Direct | None = None
        self._peer: peer.Peer | None = None
        # Other backends, and a blocking wait, make the host wait and raise their own timeouts.
        has_nccl = is_nccl(group)
        is_watched = has_nccl and not nccl.is_set("TORCH_NCCL_BLOCKING_WAIT")
        self.watch = Watch(group) if is_watched else None
        if exchange == "peer":
            try:
                self._set_up_peer(group, device, has_nccl)
            except UnavailableError as obstacle:
                self.exchange, self.obstacle = "nccl", str(obstacle)
        elif has_nccl:
            peer.decline(group, exchange)
        try:
            self._direct = None if exchange == "torch" else nccl.Direct(group)
        except UnavailableError as obstacle:
            if self._peer is None:
                self.exchange, self.obstacle = "torch", self.obstacle or str(obstacle)

    def _set_up_peer(self, group: Group, device: int, has_nccl: bool) -> None:
        if not has_nccl:
            raise UnavailableError("the group's backend is not NCCL")
        self._peer = peer.Peer(group, device)
        self.watch = self.watch or Watch(group)
        self.watch.probe = self._peer.probe

    def all_reduce(self, group: Group, sums: Tensor, direction: int, layer: int) -> None:
        if self._peer is not None:
            if self._direct is not None:
                self._direct.communicator()  # It raises if the group is aborted or destroyed.
            self._peer.all_reduce(sums, direction, layer)
        elif self._direct is None or not self._direct.all_reduce(sums):
            dist.all_reduce(sums, group=group)


_links: "WeakKeyDictionary[Group, Link]" = WeakKeyDictionary()


def link_of(group: Group, device: int) -> Link:
    try:
        return _links[group]
    except KeyError:
        exchange = wanted()
    link = _links[group] = Link(group, device, exchange)
    if exchange == "peer" != link.exchange:
        warnings.warn(
            f"SYNCNORM_EXCHANGE=peer cannot be used, so all ranks use the {link.exchange!r} "
            f"exchange: {link.obstacle}",
            stacklevel=1,
        )
    return link

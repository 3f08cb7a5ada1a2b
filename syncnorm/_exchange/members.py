"""Who takes part in a layer's exchange: by `SYNCNORM_GROUP`, and by who still has data."""

import os
import socket
import weakref
from collections.abc import Set
from typing import NamedTuple

from .. import _settings
from . import groups, names, siblings
from .ballot import Ballot, UnavailableError
from .groups import Asked, Group

_VARIABLE = "SYNCNORM_GROUP"
_DIFFERS = f"{_VARIABLE} asks for smaller groups"


def _setting() -> str:
    return _settings.choice(_VARIABLE, ("own", "shared", "node"), or_number=True)


_setting()  # A misspelt value is an error at once.


class Default(NamedTuple):
    """For the layers that were given no group."""

    ranks: tuple[int, ...]
    obstacle: str = ""  # Why they share the default group itself, if they do.


_defaults: "weakref.WeakKeyDictionary[Group, Default]" = weakref.WeakKeyDictionary()


def default(name: str | None = None) -> Default:
    """The variable is read once for each default group. `name` is that of the layer that asks."""
    world = groups.parent(groups.DEFAULT)
    if world not in _defaults:
        setting = _setting()
        ranks = _ranks(world, setting, name)
        obstacle = f"{_VARIABLE} is 'shared'" if setting == "shared" else ""
        if obstacle or len(ranks) < world.size():
            siblings.decline(world, obstacle or _DIFFERS)
        _defaults[world] = Default(ranks, obstacle)
    return _defaults[world]


def _ranks(world: Group, setting: str, name: str | None) -> tuple[int, ...]:
    rank, size = world.rank(), world.size()
    if setting == "node":
        return _of_this_node(world, name)
    count = int(setting) if setting.isdecimal() else size
    if size % count:
        raise ValueError(f"{_VARIABLE} is {count}, which does not divide the world size of {size}")
    return tuple(range(rank - rank % count, rank - rank % count + count))


def _of_this_node(world: Group, name: str | None) -> tuple[int, ...]:
    """As torchrun has laid them out. Under another launcher, by their host names."""
    if "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ:
        first = world.rank() - int(os.environ["LOCAL_RANK"])
        ranks = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
        if first >= 0 and world.rank() in ranks and ranks.stop <= world.size():
            return tuple(ranks)
    ballot = Ballot(world, "hosts", place=f"{names.called(name)}, where the nodes are found,")
    hosts = ballot.gather("name", socket.gethostname())
    return tuple(rank for rank, host in enumerate(hosts) if host == hosts[world.rank()])


def ranks_of(asked: Asked, name: str | None = None) -> tuple[int, ...]:
    return default(name).ranks if isinstance(asked, str) else tuple(groups.ranks(asked))


def group_for(asked: Asked, device: int, absent: Set[int], name: str | None) -> Group:
    """The group that carries the sums. If it has yet to be made, all its members must call this."""
    parent, is_default = groups.parent(asked), isinstance(asked, str)
    if not (is_default or absent):
        return parent
    wanted = ranks_of(asked, name)
    present = [rank for rank in wanted if rank not in absent]
    is_whole = len(present) == parent.size()
    if is_whole and (not is_default or default().obstacle):
        return parent
    try:
        return siblings.get(parent, present, device, len(present) < len(wanted), name)
    except UnavailableError as obstacle:
        if _DIFFERS in str(obstacle):
            raise ValueError(f"{_VARIABLE} must be the same on all ranks, but {obstacle}") from None
        if not is_whole:
            problem = f"{names.called(name)} needs a group of ranks {present}, but {obstacle}"
            raise RuntimeError(problem) from None
        _defaults[parent] = Default(wanted, str(obstacle))
        return parent

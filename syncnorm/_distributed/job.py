"""The state of one of the user's process groups, which ends when that group is destroyed."""

import contextlib
import functools
import os
import socket
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _settings
from .._torch import distributed
from . import communicators, groups
from .ballot import Ballot
from .binding import called
from .errors import UnavailableError
from .exchange import Exchange
from .groups import CPU, Group
from .nccl import NcclExchange
from .peer import PeerExchange
from .watchdog import Watchdog

EXCHANGES = "nccl", "torch", "peer"
# Of the groups for the ranks that remain in a join, so many are kept for later epochs. A
# communicator takes GPU memory.
MOST_KEPT = 8
_SMALLER = "syncnorm/smaller groups"  # The key of a rank that wants those.
_wanted_exchange = functools.partial(_settings.one_of, "SYNCNORM_EXCHANGE", EXCHANGES)
_wanted_group = functools.partial(
    _settings.one_of, "SYNCNORM_GROUP", ("own", "shared", "node"), True
)
_wanted_exchange(), _wanted_group()  # A misspelt value is an error at once.


class Job:
    """It holds no group alive. The default group's job is the `world`, which also has what
    concerns all of a rank's groups: the join and the captures. `undo` runs at its end."""

    def __init__(self, group: Group) -> None:
        self._group, self.undo, self.has_ended = weakref.ref(group), contextlib.ExitStack(), False
        default = dist.group.WORLD
        self.world: Job = self if default is None or default is group else job_of(default)
        # By whether the layer was given no group, and by device, until a rank leaves a join.
        self.exchanges: dict[tuple[bool, int], Exchange] = {}
        self._by_members: dict[tuple[Sequence[int], bool, int], Exchange] = {}
        self._kept, self._passing = list[Exchange](), list[Exchange]()  # Of joins.
        self._default_ranks: Sequence[int] = ()
        self.obstacle = ""  # Why layers without a group share the default one, if they do.
        self.roll: Any = None  # Inside a join: who still has data.
        self.meetings = 0  # That debug mode has held.
        self.captures: dict[int, Any] = {}  # The leases of the CUDA graphs that hold an exchange.
        self._keys: dict[str, Any] = {}  # Each with its store.
        distributed.when_destroyed(group, self._end)

    def _end(self) -> None:
        self.undo.close()
        for exchange in self._kept + self._passing:
            communicators.end(exchange)
        with contextlib.suppress(RuntimeError):  # The rank that hosts the store may have exited.
            for key, store in self._keys.items():
                store.delete_key(key)
        self.exchanges, self._by_members, self._keys, self._kept, self._passing = {}, {}, {}, [], []
        self.has_ended = True

    @property
    def group(self) -> Group:
        if self.has_ended or (group := self._group()) is None:
            raise RuntimeError("this layer's process group has been aborted or destroyed")
        return group

    def set_key(self, key: str, value: str) -> None:
        """In the group's store, until the job ends."""
        self._keys.setdefault(key, distributed.store_of(self.group)).set(key, value)

    def ballot(self, topic: str, place: str, *among: Any) -> Ballot:
        return Ballot(self.group, topic, self.timeout(), place, *among)

    def timeout(self) -> float:
        """In seconds: as long as torch would now wait on the user's group."""
        watchdog = vars(self.world).get("watchdog")
        return distributed.timeout_of(self.group) + (watchdog.extension() if watchdog else 0)

    def ranks(self, is_default: bool, name: str | None = None) -> Sequence[int]:
        """Those that a layer is synchronised with, if all have data. `name` is the layer's."""
        if not is_default:
            return tuple(groups.ranks(self.group))
        if not self._default_ranks:  # The variable is read once.
            self._default_ranks = self._pick_ranks(_wanted_group(), name)
            self.obstacle = "SYNCNORM_GROUP is 'shared'" * (_wanted_group() == "shared")
            if len(self._default_ranks) < self.group.size() and distributed.store_of(self.group):
                self.set_key(_SMALLER, "")
        return self._default_ranks

    def _pick_ranks(self, setting: str, name: str | None) -> Sequence[int]:
        """A node is as torchrun has laid it out, and under another launcher a host name."""
        rank, size = self.group.rank(), self.group.size()
        if setting != "node":
            count = int(setting) if setting.isdecimal() else size
            if size % count:
                problem = f"which does not divide the world size of {size}"
                raise ValueError(f"SYNCNORM_GROUP is {count}, {problem}")
            return range(rank - rank % count, rank - rank % count + count)
        if "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ:
            first = rank - int(os.environ["LOCAL_RANK"])
            ranks = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
            if first >= 0 and rank in ranks and ranks.stop <= size:
                return ranks
        ballot = self.ballot("hosts", f"{called(name)}, where the nodes are found,")
        hosts = ballot.gather("name", socket.gethostname())
        return tuple(each for each, host in hosts.items() if host == hosts[rank])

    def exchange(self, is_default: bool, device: int, name: str | None) -> Exchange:
        """If it has yet to be set up, all its ranks must call this. `name` is the layer's."""
        group, absent = self.group, getattr(self.world.roll, "absent", ())
        if (is_default, device) not in self.exchanges:
            wanted = self.ranks(is_default, name) if is_default or absent else ()
            present = tuple(rank for rank in wanted if rank not in absent)
            is_short = len(present) < len(wanted)
            key = present if is_default or is_short else (), is_short, device
            if key not in self._by_members:
                self._by_members[key] = self._first_use(group, *key, name)
            self.exchanges[is_default, device] = self._by_members[key]
        return self.exchanges[is_default, device]

    def _first_use(
        self, group: Group, ranks: Sequence[int], is_short: bool, device: int, name: str | None
    ) -> Exchange:
        """Among `ranks` on a group of our own, or without any on the user's."""
        is_kept = True
        if ranks:
            try:
                group, is_kept = self._own_group(ranks, device, name)
            except UnavailableError as obstacle:
                if len(ranks) < group.size():
                    problem = f"{called(name)} needs a group of ranks {[*ranks]}, but {obstacle}"
                    raise RuntimeError(problem) from None
                self.obstacle = str(obstacle)
                return self.exchange(False, device, name)
        for listener in on_first_use:
            listener(self)
        exchange = self.set_up(group, device, _wanted_exchange(), name)
        if _wanted_exchange() == "peer" != exchange.name and device != CPU:
            deed = f"all ranks use the {exchange.name!r} exchange: {exchange.obstacle}"
            warnings.warn(f"SYNCNORM_EXCHANGE=peer cannot be used, so {deed}", stacklevel=1)
        if is_short:
            (self._kept if is_kept else self._passing).append(exchange)
        return exchange

    def _own_group(self, ranks: Sequence[int], device: int, name: str | None) -> tuple[Group, bool]:
        """Also whether a join is to keep it. Its members decide that while all are there."""
        parent, is_whole = self.group, len(ranks) == self.group.size()
        if communicators.backend_for(parent, device) is None:
            raise UnavailableError("the group is not one of torch's own, on gloo or NCCL")

        def check_others() -> None:
            if is_whole and distributed.store_of(parent).check([_SMALLER]):
                raise ValueError("SYNCNORM_GROUP must be the same on all ranks, but it is not")

        def prepare() -> bool:
            if is_whole and self.obstacle:
                raise UnavailableError(self.obstacle)
            if device != CPU and torch.cuda.is_current_stream_capturing():
                raise UnavailableError("the first synchronised call is inside a graph's capture")
            if device != CPU and self._passing:
                torch.cuda.synchronize(device)
            return len(self._kept) < MOST_KEPT

        place = f"{called(name)}, where their group is made,"
        ballot = self.ballot("group", place, ranks, check_others)
        is_kept = all(ballot.agree("ready", prepare))
        self.end_passing_groups()
        if not is_whole:
            distributed.leave_our_groups_uncounted(self.world.undo)
        return communicators.make(parent, ballot, device), is_kept

    def end_passing_groups(self, is_over: bool = False) -> None:
        """Those of a join that are not kept, once a member has left or the join `is_over`."""
        for exchange in [*self._passing]:
            if is_over or self.world.roll.absent & {*groups.ranks(exchange.group)}:
                self._passing.remove(exchange)
                self._by_members = {k: v for k, v in self._by_members.items() if v is not exchange}
                communicators.end(exchange)

    def set_up(self, group: Group, device: int, wanted: str, name: str | None = None) -> Exchange:
        """The exchange that is `wanted`, or the nearest that can be used. All ranks must call."""
        exchange, obstacles = Exchange(self, group, device), []
        if distributed.store_of(group) is None:  # Its library handles faults in a way of its own.
            obstacles.append("the group has no store")
        elif device == CPU or not distributed.is_nccl(group):
            obstacles.append("the group's backend is not NCCL")
        else:
            ballot = self.ballot("exchange", called(name), groups.ranks(group))
            wishes = ballot.gather("wish", wanted)
            kinds: Any = [(PeerExchange, ballot, wishes), (NcclExchange,)]
            for kind, *more in kinds[("peer", "nccl", "torch").index(wanted) :]:
                try:
                    exchange = kind(self, group, device, *more)
                    break
                except UnavailableError as obstacle:
                    obstacles.append(str(obstacle))
        exchange.obstacle = "" if exchange.name == wanted else "; ".join(obstacles)
        return exchange if device == CPU else self.watchdog.watch(exchange)

    @functools.cached_property
    def watchdog(self) -> Watchdog:
        return Watchdog(self)


on_first_use: list[Any] = []  # Each is given the job, when that sets up an exchange.
jobs: "weakref.WeakKeyDictionary[Group, Job]" = weakref.WeakKeyDictionary()


def job_of(group: Group) -> Job:
    return jobs.get(group) or jobs.setdefault(group, Job(group))

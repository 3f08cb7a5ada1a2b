"""Debug mode: before each collective the ranks compare where they are, outside NCCL.

Each rank has two keys in the group's store until the job ends. It uses them in turn, as no rank can
be two meetings ahead of another.
"""

import json
import warnings
import weakref
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from .. import _settings
from .._checks import LARGEST, check_number
from .._torch.distributed import store_of
from . import binding, groups
from .ballot import wait_until
from .errors import CAUSES, RankMismatchError
from .exchange import FORWARD, Detour, Exchange
from .groups import Group
from .job import job_of

DEFAULT_TIMEOUT = 30.0
RUNS_EAGERLY = "syncnorm's debug mode runs eagerly"


class _Entry(NamedTuple):
    meeting: int
    place: str
    gave_up: bool = False


class _Round:
    def __init__(self, group: Group, place: str) -> None:
        self.group, self.place = group, place
        self.store, self.job = store_of(group), job_of(group)
        self.number = self.job.meetings

    def _key(self, member: int, number: int) -> str:
        return f"syncnorm/{member}/{number % 2}"

    def _post(self, gave_up: bool = False) -> None:
        entry = json.dumps(_Entry(self.number, self.place, gave_up))
        self.job.set_key(self._key(self.group.rank(), self.number), entry)

    def _read(self, number: int) -> list[_Entry | None]:
        """Each member's entry for a meeting, if it has made one."""
        keys = [self._key(member, number) for member in range(self.group.size())]
        if self.store.check(keys):
            values = self.store.multi_get(keys)
        else:
            values = [self.store.get(key) if self.store.check([key]) else b"" for key in keys]
        entries = [_Entry(*json.loads(value)) if value else None for value in values]
        return [entry if entry and entry.meeting == number else None for entry in entries]

    def _are_others_here(self) -> bool:
        self.entries = self._read(self.number)
        others = [entry for member, entry in enumerate(self.entries) if member != self.group.rank()]
        return all(entry and not entry.gave_up for entry in others)

    def hold(self, timeout: float) -> None:
        self._post()
        if not wait_until(self._are_others_here, timeout):
            # Withdraw, or a late rank would enter the collective alone; and look once more, for
            # one that saw this rank just before.
            entries = self.entries
            self._post(gave_up=True)
            if not self._are_others_here():
                raise self._error(f"not every rank arrived within {timeout:g} s", entries)
            self._post()
        self.job.meetings, entries = self.number + 1, self.entries
        if any(entry and entry.place != self.place for entry in entries):
            raise self._error("the ranks are at different collectives", entries)

    def _error(self, problem: str, entries: list[_Entry | None]) -> RankMismatchError:
        ranks = groups.ranks(self.group)
        by_state = defaultdict(list)
        for rank, entry, last in zip(ranks, entries, self._read(self.number - 1), strict=True):
            if entry:
                state = f"{'gave up waiting ' if entry.gave_up else ''}at {entry.place}"
            else:
                state = "did not arrive" + (f"; last seen at {last.place}" if last else "")
            by_state[state].append(str(rank))
        lines = [
            f"  rank{'s' * (len(who) > 1)} {', '.join(who)}: {state}"
            for state, who in by_state.items()
        ]
        header = f"syncnorm, on rank {ranks[self.group.rank()]}: {problem}."
        return RankMismatchError("\n".join([header, *lines, CAUSES]))


class Watcher:
    def __init__(self, timeout: float) -> None:
        check_number("timeout", timeout, 1e-9, LARGEST, "a positive number of seconds")
        self.timeout = timeout
        self.names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def name_of(self, layer: nn.Module) -> str | None:
        """Here a layer outside any converted or wrapped model has a name too."""
        if name := self.names.get(layer) or binding.name_of(layer):
            return name
        if layer not in self.names:
            found = binding.search_heap().items()
            unnamed = {each: path for each, path in found if not binding.name_of(each)}
            self.names.update({layer: ""} | unnamed | dict(self.names))
        return self.names[layer] or None

    def meet_at(self, group: Group, name: str | None, direction: int, channels: int) -> None:
        way = binding.DIRECTIONS[direction]
        self.meet(group, f"{binding.called(name)}, {way}, {channels} channels")

    def meet(self, group: Group, place: str) -> None:
        if store_of(group) is None:
            warnings.warn("debug mode cannot check a group that has no store", stacklevel=1)
            return
        try:
            _Round(group, place).hold(self.timeout)
        except groups.STORE_ERRORS as error:
            raise RankMismatchError(
                f"syncnorm: at {place}, the rendezvous store stopped answering: the rank that "
                f"hosts it has probably exited.\n{CAUSES}"
            ) from error


class Meeting(Detour):
    """For a call whose forward has had its meeting, in `place`. Backward's are held there too."""

    def __init__(self, inner: Exchange, place: Group, name: str | None) -> None:
        super().__init__(inner)
        self._place, self._name = weakref.ref(place), name

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        if direction != FORWARD and watcher is not None and (place := self._place()) is not None:
            watcher.meet_at(place, self._name, direction, sums.numel() // 2)
        return super().all_reduce(sums, direction, identity)


watcher: Watcher | None = None  # While debug mode is on.
if _settings.is_on("SYNCNORM_DEBUG"):
    watcher = Watcher(_settings.seconds("SYNCNORM_DEBUG_TIMEOUT", DEFAULT_TIMEOUT))


def name_of(layer: nn.Module) -> str | None:
    return binding.name_of(layer) if watcher is None else watcher.name_of(layer)

"""Debug mode: before each collective the ranks compare where they are, outside NCCL.

Each rank has two keys in the group's store, which it uses in turn: no rank can be two meetings
ahead of another, so the store never grows.
"""

import json
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .. import _settings
from .._checks import LARGEST, check_number
from .._torch.distributed import store_of
from . import groups, names
from .groups import Group
from .stalls import CAUSES, RankMismatchError

DEFAULT_TIMEOUT = 30.0
_LONGEST_PAUSE = 0.05  # Seconds between looks: load on the store against delay.


class _Entry(NamedTuple):
    meeting: int
    place: str
    gave_up: bool = False


_meetings_held: "WeakKeyDictionary[Group, int]" = WeakKeyDictionary()


class _Meeting:
    def __init__(self, group: Group, place: str) -> None:
        self.group, self.place = group, place
        self.store = store_of(group)
        self.number = _meetings_held.get(group, 0)

    def _key(self, member: int, number: int) -> str:
        return f"syncnorm/{member}/{number % 2}"

    def _post(self, gave_up: bool = False) -> None:
        entry = json.dumps(_Entry(self.number, self.place, gave_up))
        self.store.set(self._key(self.group.rank(), self.number), entry)

    def _read(self, number: int) -> list[_Entry | None]:
        """Each member's entry for a meeting, if it has made one."""
        keys = [self._key(member, number) for member in range(self.group.size())]
        if self.store.check(keys):
            values = self.store.multi_get(keys)
        else:
            values = [self.store.get(key) if self.store.check([key]) else b"" for key in keys]
        entries = [_Entry(*json.loads(value)) if value else None for value in values]
        return [entry if entry and entry.meeting == number else None for entry in entries]

    def _are_others_here(self, entries: list[_Entry | None]) -> bool:
        others = [entry for member, entry in enumerate(entries) if member != self.group.rank()]
        return all(entry and not entry.gave_up for entry in others)

    def hold(self, timeout: float) -> None:
        self._post()
        deadline, pause = time.monotonic() + timeout, 1e-4
        while not self._are_others_here(entries := self._read(self.number)):
            if time.monotonic() > deadline:
                # Withdraw, or a late rank would enter the collective alone; and look once more,
                # for one that saw this rank just before.
                self._post(gave_up=True)
                if not self._are_others_here(self._read(self.number)):
                    raise self._error(f"not every rank arrived within {timeout:g} s", entries)
                self._post()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        _meetings_held[self.group] = self.number + 1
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

    def __call__(self, group: Group, name: str | None, direction: str, channels: int) -> None:
        self.meet(group, f"{names.called(name)}, {direction}, {channels} channels")

    def meet(self, group: Group, place: str) -> None:
        if store_of(group) is None:
            warnings.warn("debug mode cannot check a group that has no store", stacklevel=1)
            return
        try:
            _Meeting(group, place).hold(self.timeout)
        except groups.STORE_ERRORS as error:
            raise RankMismatchError(
                f"syncnorm: at {place}, the rendezvous store stopped answering: the rank that "
                f"hosts it has probably exited.\n{CAUSES}"
            ) from error


# While debug mode is on, this is called before each collective.
watcher: Callable[[Group, str | None, str, int], None] | None = None
if _settings.is_on("SYNCNORM_DEBUG"):
    watcher = Watcher(_settings.seconds("SYNCNORM_DEBUG_TIMEOUT", DEFAULT_TIMEOUT))

"""Rounds of messages among ranks, through a group's store. None of them is a collective.

A store can outlive a group and even its processes, as when torchrun restarts them. So a ballot's
keys have a random name, and the last rank to read a round deletes them.
"""

import contextlib
import json
import os
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

from .._torch.distributed import store_of
from . import groups
from .errors import CAUSES, RankMismatchError, UnavailableError
from .groups import Group

_LONGEST_PAUSE = 0.05  # Seconds between looks: load on the store against delay.


def wait_until(is_done: Callable[[], Any], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 1e-4
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
    return True


def outcome(attempt: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": attempt()}
    except Exception as error:
        return {"objection": str(error) or type(error).__name__}


def objection_in(outcomes: dict[int, Any]) -> str:
    found = (
        f"on rank {rank}, {o['objection']}" for rank, o in outcomes.items() if "objection" in o
    )
    return next(found, "")


class Ballot:
    """Among those global `ranks` of the group, or all. Each must make one for the same `topic`.

    `place` is for the message if one does not, and `while_waiting` may raise a better one.
    """

    def __init__(
        self,
        group: Group,
        topic: str,
        timeout: float,
        place: str,
        ranks: Sequence[int] = (),
        while_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        self.store, self.timeout, self._place = store_of(group), timeout, place
        self.ranks, self.me = [*(ranks or groups.ranks(group))], groups.ranks(group)[group.rank()]
        self.name, self._while_waiting = f"syncnorm-{os.urandom(8).hex()}", while_waiting
        door = f"syncnorm/{topic}/{zlib.crc32(repr(self.ranks).encode())}"
        try:
            self._lead(door) if self.me == self.ranks[0] else self._follow(door)
        except groups.STORE_ERRORS:
            self._give_up("begin")
        self.gather("begin", True)

    def _follow(self, door: str) -> None:
        """A reply to this rank's random name cannot be from an earlier job."""
        self.store.set(f"{door}/{self.me}", self.name)
        if not wait_until(lambda: self._has(self.name), self.timeout):
            self._raise_for([self.ranks[0]])
        self.name = self.store.get(self.name).decode()
        self.store.set(f"{self.name}/{self.me}", "")

    def _lead(self, door: str) -> None:
        """The first rank gives its name to each caller, until all have answered under it."""
        store, missing, keys = self.store, self.ranks[1:], set()

        def serve() -> bool:
            missing[:] = [rank for rank in missing if not store.check([f"{self.name}/{rank}"])]
            for rank in missing:
                if self._has(key := f"{door}/{rank}"):
                    store.set(caller := store.get(key).decode(), self.name)
                    keys.update([key, caller, f"{self.name}/{rank}"])
            return not missing

        if not wait_until(serve, self.timeout):
            self._raise_for(missing)
        for key in keys:
            store.delete_key(key)

    def _has(self, key: str) -> bool:
        self._while_waiting()
        return self.store.check([key])

    def _keys(self, step: object) -> list[str]:
        return [f"{self.name}/{step}/{key}" for key in ("said", "posted", "all", "read")]

    def post(self, step: object, message: Any) -> None:
        """None says nothing. If most ranks do, a rank's work does not grow with the group."""
        said, posted, everything, _ = self._keys(step)
        if message is not None:
            self.store.append(said, f"{json.dumps([self.me, message])}\n")
        if self.store.add(posted, 1) == len(self.ranks):
            self.store.set(everything, "")

    def said(self, step: object) -> dict[int, Any]:
        """So far, by rank."""
        key = self._keys(step)[0]
        text = self.store.get(key).decode() if self.store.check([key]) else ""
        return dict(sorted(json.loads(line) for line in text.splitlines()))

    def has_everyone(self, step: object, seconds: float) -> bool:
        with contextlib.suppress(RuntimeError):
            if not seconds:
                return bool(self.store.check([self._keys(step)[2]]))
            self.store.wait([self._keys(step)[2]], timedelta(seconds=seconds))
            return True
        return False

    def leave(self, step: object) -> None:
        """Each rank does, after it has posted, and whether or not it has read."""
        if self.store.add(self._keys(step)[3], 1) == len(self.ranks):
            for key in self._keys(step):
                self.store.delete_key(key)

    def gather(self, step: object, message: Any) -> dict[int, Any]:
        self.post(step, message)
        if not self.has_everyone(step, self.timeout):
            self._give_up(step, knows_who=message is not None)
        messages = self.said(step)
        self.leave(step)
        return messages

    def agree(self, step: str, attempt: Callable[[], Any]) -> list[Any]:
        """Each rank's result of `attempt`. If any rank's fails, all raise the same error."""
        outcomes = self.gather(step, outcome(attempt))
        if objection := objection_in(outcomes):
            raise UnavailableError(objection)
        return [outcomes[rank]["result"] for rank in self.ranks]

    def _give_up(self, step: object, knows_who: bool = True) -> NoReturn:
        try:
            missing = sorted({*self.ranks} - {*self.said(step)})
        except groups.STORE_ERRORS:
            self._raise(f"at {self._place}, the rank that hosts the store has exited")
        if step == "begin":  # The first rank posts last.
            missing = [rank for rank in missing if rank != self.ranks[0]] or missing
        self._raise_for(missing if knows_who else [])

    def _raise_for(self, missing: list[int]) -> NoReturn:
        who = f"rank(s) {missing}" if missing else "a rank"
        self._raise(f"{who} did not reach {self._place} within {self.timeout:g} s")

    def _raise(self, problem: str) -> NoReturn:
        raise RankMismatchError(f"syncnorm, on rank {self.me}: {problem}.\n{CAUSES}")

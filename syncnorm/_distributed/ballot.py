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
from typing import Any

from .._torch.distributed import store_of
from . import groups
from .errors import UnavailableError, out_of_step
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
        self.name, store = f"syncnorm-{os.urandom(8).hex()}", self.store
        door, keys = f"syncnorm/{topic}/{zlib.crc32(repr(self.ranks).encode())}", set[str]()

        def late() -> list[int]:
            return sorted({*self.ranks[1:]} - {*self.said("begin")})

        def wait(is_done: Callable[[], bool], missing: Callable[[], list[int]]) -> None:
            def look() -> bool:
                while_waiting()
                return is_done()

            if not wait_until(look, timeout):
                raise self._error(missing())

        # Each rank calls the first by its own random name, and gets that one's as the reply, which
        # so cannot be from an earlier job.
        def have_all_answered() -> bool:
            doors = [f"{door}/{rank}" for rank in late()]
            for key in [key for key in doors if store.check([key])]:
                store.set(caller := store.get(key).decode(), self.name)
                keys.update([key, caller])
            return not doors

        if self.me == self.ranks[0]:
            wait(have_all_answered, late)
            for key in keys:
                store.delete_key(key)
        else:
            store.set(f"{door}/{self.me}", self.name)
            wait(lambda: store.check([self.name]), lambda: self.ranks[:1])
            self.name = store.get(self.name).decode()
        self.post("begin", True)
        wait(lambda: store.check([self._keys("begin")[2]]), late)
        self.leave("begin")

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
            late = sorted({*self.ranks} - {*self.said(step)})
            raise self._error([] if message is None else late)
        messages = self.said(step)
        self.leave(step)
        return messages

    def agree(self, step: str, attempt: Callable[[], Any]) -> list[Any]:
        """Each rank's result of `attempt`. If any rank's fails, all raise the same error."""
        outcomes = self.gather(step, outcome(attempt))
        if objection := objection_in(outcomes):
            raise UnavailableError(objection)
        return [outcomes[rank]["result"] for rank in self.ranks]

    def _error(self, late: list[int]) -> Exception:
        who = f"rank(s) {late}" if late else "a rank"
        return out_of_step(self.me, f"{who} did not reach {self._place} within {self.timeout:g} s.")

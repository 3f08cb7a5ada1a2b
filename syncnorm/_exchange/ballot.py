"""Rounds of messages among ranks, through a group's store. None of them is a collective."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from .._torch.distributed import store_of
from . import groups
from .groups import Group
from .stalls import CAUSES, RankMismatchError
from .timeouts import timeout_of


class UnavailableError(Exception):
    """Why an exchange or a group cannot be had."""


class Ballot:
    """Among those `ranks` of the group, or all. Each must make one for the same `topic`."""

    def __init__(
        self,
        group: Group,
        topic: str = "exchange",
        ranks: Sequence[int] = (),
        place: str = "the group's first layer",
    ) -> None:
        self._store, self._timeout, self._place = store_of(group), timeout_of(group), place
        everyone = groups.ranks(group)
        self.ranks = list(ranks or everyone)
        self.rank = self.ranks.index(everyone[group.rank()])
        digest = hashlib.sha256(repr(self.ranks).encode()).hexdigest()[:12]
        # A store can outlive a group, and serve a later one of the same name.
        serial = self._store.add(f"syncnorm/{topic}/{digest}/{self.rank}", 1)
        self.name = f"syncnorm-{topic}-{digest}-{serial}"

    def _keys(self, step: str) -> list[str]:
        return [f"{self.name}/{step}/{member}" for member in range(len(self.ranks))]

    def post(self, step: str, message: Any) -> None:
        self._store.set(self._keys(step)[self.rank], json.dumps(message))

    def has_everyone(self, step: str, seconds: float) -> bool:
        with contextlib.suppress(RuntimeError):
            if seconds:
                self._store.wait(self._keys(step), timedelta(seconds=seconds))
            return bool(self._store.check(self._keys(step)))
        return False

    def gather(self, step: str, message: Any) -> list[Any]:
        self.post(step, message)
        keys = self._keys(step)
        if not self.has_everyone(step, self._timeout):
            try:
                absent = [
                    r for r, k in zip(self.ranks, keys, strict=True) if not self._store.check([k])
                ]
                problem = f"rank(s) {absent} did not reach {self._place} within {self._timeout:g} s"
            except groups.STORE_ERRORS:
                problem = f"at {self._place}, the rank that hosts the store has exited"
            raise RankMismatchError(
                f"syncnorm, on rank {self.ranks[self.rank]}: {problem}.\n{CAUSES}"
            )
        return [json.loads(value) for value in self._store.multi_get(keys)]

    def agree(self, step: str, attempt: Callable[[], Any]) -> list[Any]:
        """Each rank's result of `attempt`. If any rank's fails, all raise the same error."""
        try:
            message = {"result": attempt()}
        except Exception as error:
            message = {"objection": str(error) or type(error).__name__}
        messages = self.gather(step, message)
        for rank, each in zip(self.ranks, messages, strict=True):
            if "objection" in each:
                raise UnavailableError(f"on rank {rank}, {each['objection']}")
        return [each["result"] for each in messages]

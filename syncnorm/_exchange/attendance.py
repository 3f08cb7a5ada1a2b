"""Inside a join: which ranks still have data.

The ranks answer a roll call before each step, and a rank that runs out answers once more, that it
leaves. The calls go through the store, so they have no place among DDP's collectives.
"""

import json
from datetime import timedelta
from typing import Any

from .._backend import cuda_backend
from .._torch.autograd import in_backward
from .._torch.ddp import running_ddp
from .._torch.distributed import store_of
from . import groups, siblings
from .ballot import Ballot
from .groups import Group
from .stalls import CAUSES, RankMismatchError
from .timeouts import timeout_of

_CAPTURED = (
    "a CUDA graph has captured a synchronised layer, and its replays would wait for ranks that "
    "have run out of data. Delete the graph before the join, and capture none inside it"
)


class Roll:
    def __init__(self, group: Group) -> None:
        self._group, self._store, self._name = group, store_of(group), Ballot(group, "join").name
        self._rank = groups.ranks(group)[group.rank()]
        self.calls = 0
        self.absent: frozenset[int] = frozenset()
        self.exchanges: dict[Any, Any] = {}  # Those of the ranks that are present.

    def is_due(self) -> bool:
        """A layer outside DDP's forward, such as a teacher's, may be the first of a new step."""
        return running_ddp() is None and not in_backward()

    def call(self, is_leaving: bool = False, objection: str = "") -> None:
        """An objection is raised on all that answer: at the first call, or once any has left."""
        self.calls += 1
        objection = objection or (_CAPTURED if _has_captures() else "")
        answer = [self._rank, is_leaving, objection] if is_leaving or objection else []
        try:
            answers = self._exchange(answer)
        except RuntimeError as error:
            raise RankMismatchError(
                f"syncnorm, on rank {self._rank}: inside the join, a rank has neither started its "
                f"next step nor left within {timeout_of(self._group):g} s ({error}).\n{CAUSES}"
            ) from error
        if leaving := {rank for rank, leaves, _ in answers if leaves}:
            is_over = not self.absent and len(leaving) == self._group.size()
            self.absent, self.exchanges = self.absent | leaving, {}
            siblings.release(in_step=True)
            if is_over:
                return
        for rank, _, reason in answers:
            if reason and (self.absent or self.calls == 1):
                raise RuntimeError(f"syncnorm cannot run this join: on rank {rank}, {reason}")

    def _exchange(self, answer: list[Any]) -> list[Any]:
        """Gives the answers that are not empty. The work of a rank does not grow with the group."""
        store, present = self._store, self._group.size() - len(self.absent)
        keys = count, answers, all_in = [f"{self._name}/{self.calls}/{key}" for key in "abc"]
        if answer:
            store.append(answers, f"{json.dumps(answer)}\n")
        if store.add(count, 1) == present:
            store.set(all_in, store.get(answers) if store.check([answers]) else b"\n")
        store.wait([all_in], timedelta(seconds=timeout_of(self._group)))
        lines = store.get(all_in).decode().splitlines()
        if store.add(count, 1) == 2 * present:
            for key in keys:
                store.delete_key(key)
        return sorted(json.loads(line) for line in lines if line)


def note_capture(stream: int) -> None:
    graphs = cuda_backend("runtime.graphs")
    number, graph = graphs.capture_of(stream)
    if number not in _captures:
        _has_captures()
        _captures[number] = lease = graphs.Lease()
        lease.take()
        lease.give_to(graph)


def _has_captures() -> bool:
    for number in [number for number, lease in _captures.items() if lease.take()]:
        del _captures[number]
    return bool(_captures)


_captures: dict[int, Any] = {}  # The CUDA graphs that hold an exchange, and may still exist.
# A rank without data runs no model at all, so this belongs to the process.
roll: Roll | None = None


def absent() -> frozenset[int]:
    return frozenset() if roll is None else roll.absent

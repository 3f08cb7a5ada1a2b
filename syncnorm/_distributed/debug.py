"""Debug mode: before each collective the ranks compare where they are, outside NCCL.

Each rank has two keys in the group's store until the job ends. It uses them in turn, as no rank can
be two meetings ahead of another.
"""

import contextlib
import json
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import _settings
from .._settings import LARGEST, check_number
from .._torch.distributed import store_of
from . import binding, groups
from .ballot import wait_until
from .errors import out_of_step
from .groups import Group
from .job import Job, job_of

DEFAULT_TIMEOUT = 30.0
RUNS_EAGERLY = "syncnorm's debug mode runs eagerly"


def _read(job: Job, number: int) -> list[str | None]:
    """What each member has said at that meeting, if it has been there."""
    store = store_of(job.group)
    keys = [f"syncnorm/{member}/{number % 2}" for member in range(job.group.size())]
    is_whole = store.check(keys)
    values = (
        store.multi_get(keys) if is_whole else [store.check([k]) and store.get(k) for k in keys]
    )
    entries = [json.loads(value or "[null, null]") for value in values]
    return [state if meeting == number else None for meeting, state in entries]


def _hold(job: Job, place: str, timeout: float) -> None:
    number, me, states = job.meetings, job.group.rank(), list[Any]()

    def say(state: str) -> None:
        job.set_key(f"syncnorm/{me}/{number % 2}", json.dumps([number, state]))

    def are_all_here() -> bool:
        states[:] = _read(job, number)
        states[me] = f"at {place}"
        return all(state and state.startswith("at") for state in states)

    say(f"at {place}")
    if not wait_until(are_all_here, timeout):
        # Withdraw, or a late rank would enter the collective alone; and look once more, for one
        # that saw this rank just before.
        seen = [*states]
        say(f"gave up waiting at {place}")
        if not are_all_here():
            raise _error(job, f"not every rank arrived within {timeout:g} s.", seen, number)
        say(f"at {place}")
    job.meetings += 1
    if len({*states}) > 1:
        raise _error(job, "the ranks are at different collectives.", states, number)


def _error(job: Job, problem: str, states: list[Any], number: int) -> Exception:
    ranks, by_state = groups.ranks(job.group), defaultdict(list)
    for rank, state, last in zip(ranks, states, _read(job, number - 1), strict=True):
        absence = f"did not arrive; last seen {last}" if last else "did not arrive"
        by_state[state or absence].append(str(rank))
    for state, who in by_state.items():
        problem += f"\n  rank{'s' * (len(who) > 1)} {', '.join(who)}: {state}"
    return out_of_step(ranks[job.group.rank()], problem)


class Watcher:
    def __init__(self, timeout: float, layers: dict[str, nn.Module]) -> None:
        check_number("timeout", timeout, 1e-9, LARGEST, "a positive number of seconds")
        self.timeout = timeout
        self._names = weakref.WeakKeyDictionary({each: name for name, each in layers.items()})

    def name_of(self, layer: nn.Module) -> str | None:
        """Here a layer outside any converted or wrapped model has a name too."""
        if not binding.name_of(layer) and layer not in self._names:
            self._names.update({layer: ""} | binding.search_heap() | dict(self._names))
        return binding.name_of(layer) or self._names[layer] or None

    def meet(self, group: Group, place: str) -> None:
        if store_of(group) is None:
            warnings.warn("debug mode cannot check a group that has no store", stacklevel=1)
            return
        try:
            _hold(job_of(group), place, self.timeout)
        except groups.STORE_ERRORS as error:
            problem = f"at {place}, the rank that hosts the store has probably exited."
            raise out_of_step(groups.ranks(group)[group.rank()], problem) from error


watcher: Watcher | None = None  # While debug mode is on.
if _settings.is_on("SYNCNORM_DEBUG"):
    watcher = Watcher(_settings.seconds("SYNCNORM_DEBUG_TIMEOUT", DEFAULT_TIMEOUT), {})


def name_of(layer: nn.Module) -> str | None:
    return binding.name_of(layer) if watcher is None else watcher.name_of(layer)


@contextlib.contextmanager
def debug(model: nn.Module, timeout: float = DEFAULT_TIMEOUT) -> Iterator[None]:
    """Inside, ranks that are out of step raise `RankMismatchError` where they would hang.

    Every rank must enter it. `timeout` is how many seconds a rank waits for the others.
    """
    global watcher
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    before, watcher = watcher, Watcher(timeout, binding.layers_of(model))
    try:
        yield
    finally:
        watcher = before

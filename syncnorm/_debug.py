"""Debug mode: before each collective the ranks compare where they are, outside NCCL.

Each rank has two keys in the group's store, which it uses in turn: no rank can be two meetings
ahead of another, so the store never grows.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from . import _distributed
from ._batch_norm.module import SyncBatchNorm
from ._checks import LARGEST, check_number
from ._distributed import Group

_DEFAULT_TIMEOUT = 30.0
_LONGEST_PAUSE = 0.05  # Seconds between looks: load on the store against delay.

_CAUSES = """\
The usual causes:
- Only some ranks run this pass, as when rank 0 validates in training mode. Call model.eval(), \
or run the pass inside `with syncnorm.local(model):`, on the model without its DDP wrapper.
- The ranks take different branches. Run each layer on every rank, on an empty batch if need be.
- One rank has run out of data. Use DDP.join(throw_on_early_termination=True), or give all ranks \
the same number of batches.
- One rank is in eval mode while the others train.
- One rank skips backward, as after a loss that is not finite. Skip it on all ranks or on none.
- A rank is slower than the timeout allows, or has died."""


class RankMismatchError(RuntimeError):
    """The ranks are not at the same collective. The message says which rank is where."""

    __module__ = "syncnorm"


class _Entry(NamedTuple):
    meeting: int
    place: str
    gave_up: bool = False


_meetings_held: "WeakKeyDictionary[Group, int]" = WeakKeyDictionary()


class _Meeting:
    def __init__(self, group: Group, place: str) -> None:
        self.group, self.place = group, place
        self.store = group.get_group_store()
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
        ranks = _distributed.ranks(self.group)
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
        return RankMismatchError("\n".join([header, *lines, _CAUSES]))


class _Watcher:
    def __init__(self, timeout: float) -> None:
        check_number("timeout", timeout, 1e-9, LARGEST, "a positive number of seconds")
        self.timeout = timeout

    def __call__(self, group: Group, layer: str | None, direction: str, channels: int) -> None:
        name = "an unnamed layer" if layer is None else f"layer {layer!r}"
        self.meet(group, f"{name}, {direction}, {channels} channels")

    def meet(self, group: Group, place: str) -> None:
        try:
            _Meeting(group, place).hold(self.timeout)
        except _distributed.STORE_ERRORS as error:
            raise RankMismatchError(
                f"syncnorm: at {place}, the rendezvous store stopped answering: the rank that "
                f"hosts it has probably exited.\n{_CAUSES}"
            ) from error


@contextmanager
def debug(model: nn.Module, timeout: float = _DEFAULT_TIMEOUT) -> Iterator[None]:
    """Inside, ranks that are out of step raise `RankMismatchError` where they would hang.

    Every rank must enter it. `timeout` is how many seconds a rank waits for the others.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    watcher = _Watcher(timeout)
    named = model.module if isinstance(model, DistributedDataParallel) else model
    layers = {name: m for name, m in named.named_modules() if isinstance(m, SyncBatchNorm)}

    # DDP's own broadcast comes first in a forward pass, and on gloo would hang unexplained.
    @torch.compiler.disable
    def before_broadcast(ddp: Any, _: Any) -> None:
        if ddp.will_sync_module_buffers() and not ddp._join_config.enable:
            place = f"DDP's buffer broadcast, ahead of layer {next(iter(layers))!r}, forward"
            watcher.meet(ddp.process_group, place)

    with ExitStack() as undo:
        for name, layer in layers.items():
            undo.callback(setattr, layer, "_name", layer._name)
            layer._name = name or layer._name
        if named is not model and layers:
            undo.enter_context(model.register_forward_pre_hook(before_broadcast))
        undo.callback(setattr, _distributed, "watcher", _distributed.watcher)
        _distributed.watcher = watcher
        yield


if os.environ.get("SYNCNORM_DEBUG", "").lower() not in ("", "0", "false"):
    _distributed.watcher = _Watcher(
        float(os.environ.get("SYNCNORM_DEBUG_TIMEOUT", _DEFAULT_TIMEOUT))
    )

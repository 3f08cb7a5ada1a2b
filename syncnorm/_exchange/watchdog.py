"""Ends a job whose exchange has stalled, and says at which layer.

torch's watchdog sees neither direct calls nor the replays of a graph. Ours reads tickets that the
kernels on both sides of an exchange write to host memory, and never waits for the GPU.
"""

import contextlib
import ctypes
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from .._backend import cuda_backend
from .._torch.distributed import is_nccl, is_set, nccl_variable, on_extension, store_of
from . import groups, mismatch, names, timeouts
from .groups import Group
from .stalls import CAUSES

_PERIOD = 0.25  # Seconds between looks.
_LEAD = 0.5  # So far ahead of the timeout, so that torch's watchdog cannot end the job first.
_GRACE = 2.0  # For the other ranks to speak, before the launcher stops them.
_KEEPS_THE_PROCESS = {
    "0": "Waiting on, as TORCH_NCCL_ASYNC_ERROR_HANDLING is 0",
    "2": "Aborting the communicator, as TORCH_NCCL_ASYNC_ERROR_HANDLING is 2",
}


class Slot(ctypes.Structure):
    """See kernels/exchange/ticket.cuh."""

    _fields_ = (
        ("identity", ctypes.c_uint64),
        ("channels", ctypes.c_uint32),
        ("direction", ctypes.c_uint16),  # 0 once the exchange is over.
        ("is_seen", ctypes.c_uint16),  # Set by the watchdog, and wiped by each write of a kernel.
    )


class Watch:
    """The tickets of one group: one for each stream, as its exchanges follow one another."""

    def __init__(self, group: Group) -> None:
        self._group = weakref.ref(group)
        self.slots: dict[int, int] = {}
        self._ages: dict[int, float] = {}
        # A weak reference to the exchange's own look. That gets the timeout, and returns a detail.
        self.probe: Callable[[], Callable[[float], str] | None] = lambda: None
        # The same to what says why an exchange that is outstanding has failed, if it has.
        self.find_failure: Callable[[], Callable[[], str] | None] = lambda: None
        with _lock:
            if not any(thread.name == __name__ for thread in threading.enumerate()):
                on_extension(timeouts.extend)
                threading.Thread(target=_watch, name=__name__, daemon=True).start()
            _watches[:] = [*(each for each in _watches if each() is not None), weakref.ref(self)]

    def new_slot(self, stream: int) -> int:
        address = cuda_backend("exchange.tickets").pinned_zeros(ctypes.sizeof(Slot))
        return self.slots.setdefault(stream, address)

    def look(self, elapsed: float) -> None:
        group = self._group()
        if group is None:
            return
        timeout = timeouts.timeout_of(group)
        detail = probe(timeout) if (probe := self.probe()) else ""
        for address in tuple(self.slots.values()):
            slot = Slot.from_address(address)
            ticket = Slot.from_buffer_copy(slot)
            slot.is_seen = 1
            if not (ticket.direction and ticket.is_seen):
                self._ages[address] = 0
                if not (ticket.direction or ticket.is_seen):
                    timeouts.note_progress()
                continue
            self._ages[address] = age = self._ages.get(address, 0) + elapsed
            if failure := (find := self.find_failure()) and find():
                problem = f"has failed, as NCCL reports: {failure}."
            elif age >= timeout - _LEAD:
                problem = f"has timed out after {timeout:g} s.{detail}"
            else:
                continue
            self._ages[address] = -math.inf  # If the process is kept, once is enough.
            if age > 0:
                _give_up(group, ticket, problem)


def watch_for(group: Group, device: int) -> Watch | None:
    """For calls through torch. None where the host waits for each, and raises its own timeout."""
    is_silent = device != groups.CPU and is_nccl(group) and not is_set("TORCH_NCCL_BLOCKING_WAIT")
    return Watch(group) if is_silent and store_of(group) is not None else None


def _give_up(group: Group, ticket: Slot, problem: str) -> None:
    """As torch's watchdog would. By default that is a signal: aborting the communicator lets the
    stream go on, and hands user code a result that is garbage."""
    handling = nccl_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING").strip()
    deed = _KEEPS_THE_PROCESS.get(handling, "Ending the process")
    try:
        try:
            place = names.describe(ticket.identity, ticket.direction, ticket.channels)
            rank = groups.ranks(group)[group.rank()]
        except Exception:
            place, rank = "a layer", group.rank()
        sys.stderr.write(
            f"syncnorm, on rank {rank}: the exchange at {place} {problem} {deed}.\n{CAUSES}\n"
            "SYNCNORM_DEBUG=1 shows where each rank is.\n"
        )
        sys.stderr.flush()
    finally:
        if handling not in _KEEPS_THE_PROCESS:
            time.sleep(_GRACE)
            os.abort()
    if handling == "2":
        group.abort()


_watches: "list[weakref.ref[Watch]]" = []
_lock = threading.Lock()


def _look(reference: "weakref.ref[Watch]", elapsed: float) -> None:
    if (watch := reference()) is not None:
        try:
            watch.look(elapsed)
        except Exception:  # The other groups must still be watched.
            traceback.print_exc()


def _report_mismatch() -> None:
    """The next call of a layer would, but none has come, as when a graph is replayed."""
    identity = mismatch.word.value
    try:
        mismatch.poll()
    except Warning:  # Warnings are errors, and this thread cannot end the step.
        traceback.print_exc()
        mismatch.word.value = identity
        raise


def _watch() -> None:
    unread = 0  # The looks for which word of a mismatch has lain there.
    while True:
        unread = unread + 1 if mismatch.word.value else 0
        if unread == 4:
            with contextlib.suppress(Warning):
                _report_mismatch()
                unread = 0
        start = time.monotonic()
        time.sleep(_PERIOD)
        elapsed = min(time.monotonic() - start, 4 * _PERIOD)  # Not the time spent suspended.
        for reference in tuple(_watches):
            _look(reference, elapsed)

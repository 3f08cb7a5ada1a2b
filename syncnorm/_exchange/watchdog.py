"""Ends a job whose exchange has stalled, and says at which layer.

torch's watchdog sees neither direct calls nor the replays of a graph. Ours reads tickets that the
kernels on both sides of an exchange write to host memory, and makes no CUDA call.
"""

import ctypes
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import NoReturn

from .._backend import cuda_backend
from .._torch.distributed import timeout_of
from . import groups, names
from .debug import CAUSES
from .groups import Group

_PERIOD = 0.25  # Seconds between looks.
_LEAD = 0.5  # So far ahead of the timeout, so that torch's watchdog cannot end the job first.
_GRACE = 2.0  # For the other ranks to speak, before the launcher stops them.


class Slot(ctypes.Structure):
    """See kernels/exchange/ticket.cuh."""

    _fields_ = (
        ("layer", ctypes.c_uint64),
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
        with _lock:
            if not any(thread.name == __name__ for thread in threading.enumerate()):
                threading.Thread(target=_watch, name=__name__, daemon=True).start()
            _watches[:] = [*(each for each in _watches if each() is not None), weakref.ref(self)]

    def new_slot(self, stream: int) -> int:
        address = cuda_backend("exchange.tickets").pinned_zeros(ctypes.sizeof(Slot))
        return self.slots.setdefault(stream, address)

    def look(self, elapsed: float) -> None:
        group = self._group()
        if group is None:
            return
        timeout = timeout_of(group)
        detail = probe(timeout) if (probe := self.probe()) else ""
        for address in tuple(self.slots.values()):
            slot = Slot.from_address(address)
            is_same = slot.direction and slot.is_seen
            self._ages[address] = age = self._ages.get(address, 0) + elapsed if is_same else 0
            ticket = Slot.from_buffer_copy(slot)
            slot.is_seen = 1
            if ticket.direction and is_same and age >= timeout - _LEAD:
                _end_job(group, ticket, timeout, detail)


def _end_job(group: Group, ticket: Slot, timeout: float, detail: str) -> NoReturn:
    """By a signal, as torch's watchdog does. Aborting the communicator would let the stream go
    on, and hand user code a result that is garbage."""
    try:
        place = names.describe(ticket.layer, ticket.direction, ticket.channels)
        rank = groups.ranks(group)[group.rank()]
    except Exception:
        place, rank = "a layer", group.rank()
    try:
        sys.stderr.write(
            f"syncnorm, on rank {rank}: the exchange at {place} has timed out after {timeout:g} s."
            f"{detail} Ending the process.\n{CAUSES}\nSYNCNORM_DEBUG=1 shows where each rank is.\n"
        )
        sys.stderr.flush()
        time.sleep(_GRACE)
    finally:
        os.abort()


_watches: "list[weakref.ref[Watch]]" = []
_lock = threading.Lock()


def _look(reference: "weakref.ref[Watch]", elapsed: float) -> None:
    if (watch := reference()) is not None:
        try:
            watch.look(elapsed)
        except Exception:  # The other groups must still be watched.
            traceback.print_exc()


def _watch() -> None:
    while True:
        start = time.monotonic()
        time.sleep(_PERIOD)
        elapsed = min(time.monotonic() - start, 4 * _PERIOD)  # Not the time spent suspended.
        for reference in tuple(_watches):
            _look(reference, elapsed)

"""Ends a job whose exchange has stalled or has mixed up layers, and says at which layer.

torch's watchdog sees neither direct calls nor the replays of a graph. Ours reads tickets that the
kernels on both sides of an exchange write to host memory, and never waits for the GPU.
"""

import atexit
import contextlib
import ctypes
import math
import os
import sys
import threading
import time
import traceback
import weakref
from typing import Any

import torch

from .._torch.distributed import is_nccl, is_set, nccl_variable, noting_extensions, store_of
from . import binding, groups, mismatch
from .ballot import wait_until
from .errors import CAUSES
from .exchange import Exchange

_PERIOD = 0.25  # Seconds between looks.
_LEAD = 0.5  # So far ahead of the timeout, so that torch's watchdog cannot end the job first.
_GRACE = 2.0  # For the other ranks to speak, before the launcher stops them.
_UNREAD = 1.0  # So long may word of a mismatch wait for the next call of a layer.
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


class Watchdog(threading.Thread):
    """One job's. An exchange has a ticket for each stream, as its calls there follow each other."""

    def __init__(self, job: Any) -> None:
        super().__init__(name=__name__, daemon=True)
        self._job, self._is_over = job, threading.Event()
        self._exchanges: list[weakref.ref[Exchange]] = []
        self._ages: dict[int, float] = {}
        self._extensions: list[tuple[float, float]] = []  # Each one's earliest end, and seconds.
        self._of_world = self if job.world is job else job.world.watchdog
        if job.world is job:
            note = self._extensions.append
            job.undo.enter_context(noting_extensions(lambda s: note((time.monotonic() + s, s))))
        job.undo.callback(self.stop)
        atexit.unregister(_look_at_exit)
        atexit.register(_look_at_exit)
        self.start()

    def watch(self, exchange: Exchange) -> Exchange:
        """A stall needs a ticket, unless the host waits for each call and raises its timeout."""
        host_waits = exchange.name == "torch" and is_set("TORCH_NCCL_BLOCKING_WAIT")
        if is_nccl(exchange.group) and store_of(exchange.group) and not host_waits:
            exchange.slots = {}
        self._exchanges = [*(each for each in self._exchanges if each()), weakref.ref(exchange)]
        return exchange

    def extension(self) -> float:
        """torch's of the timeout lasts until the next collective has ended, and ours no less."""
        return sum(seconds for _, seconds in self._extensions)

    def stop(self) -> None:
        self._is_over.set()
        if threading.current_thread() is not self:
            self.join()

    def run(self) -> None:
        unread, last = 0.0, time.monotonic()
        while not self._is_over.wait(_PERIOD):
            elapsed = min(time.monotonic() - last, 4 * _PERIOD)  # Not the time spent suspended.
            last = time.monotonic()
            unread = unread + elapsed if mismatch.word.value else 0
            if unread > _UNREAD:
                _end_for_mismatch()
            for reference in self._exchanges:
                try:
                    self._look(reference(), elapsed)
                except Exception:  # The other exchanges must still be watched.
                    traceback.print_exc()

    def _look(self, exchange: Exchange | None, elapsed: float) -> None:
        if exchange is None or exchange.slots is None:
            return
        timeout = self._job.timeout()
        exchange.look(False)
        for address in tuple(exchange.slots.values()):
            slot = Slot.from_address(address)
            ticket = Slot.from_buffer_copy(slot)
            slot.is_seen = 1
            if not (ticket.direction and ticket.is_seen):
                self._ages[address] = 0
                if not (ticket.direction or ticket.is_seen):
                    extensions = self._of_world._extensions
                    extensions[:] = [each for each in extensions if each[0] > time.monotonic()]
                continue
            self._ages[address] = age = self._ages.get(address, 0) + elapsed
            failure, detail = exchange.look(age > 0)
            if failure and age > 0:
                problem = f"has failed, {failure}."
            elif age >= timeout - _LEAD:
                problem = f"has timed out after {timeout:g} s.{detail}"
            else:
                continue
            self._ages[address] = -math.inf  # If the process is kept, once is enough.
            _give_up(exchange.group, ticket, problem)


def _give_up(group: groups.Group, ticket: Slot, problem: str) -> None:
    """As torch's watchdog would. By default that is a signal: aborting the communicator lets the
    stream go on, and hands user code a result that is garbage."""
    handling = nccl_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING").strip()
    handling = "" if is_set("TORCH_NCCL_BLOCKING_WAIT") else handling  # That asks for an end.
    place, rank = "a layer", group.rank()
    with contextlib.suppress(Exception):
        place = binding.describe(ticket.identity, ticket.direction, ticket.channels)
        rank = groups.ranks(group)[group.rank()]
    _say(
        f"syncnorm, on rank {rank}: the exchange at {place} {problem} "
        f"{_KEEPS_THE_PROCESS.get(handling, 'Ending the process')}.\n{CAUSES}\n"
        "SYNCNORM_DEBUG=1 shows where each rank is.",
        ends=handling not in _KEEPS_THE_PROCESS,
    )
    if handling == "2":
        group.abort()


def _say(message: str, ends: bool) -> None:
    with contextlib.suppress(OSError, ValueError):  # The stream may be closed.
        print(message, file=sys.stderr, flush=True)
    if ends:
        time.sleep(_GRACE)
        os.abort()


def _end_for_mismatch() -> None:
    """No call of a layer has come to raise it, as when a graph is replayed."""
    if identity := mismatch.word.value:
        _say(f"syncnorm.RankMismatchError: {mismatch.error(identity)}. Ending the process.", True)


def _look_at_exit() -> None:
    with contextlib.suppress(RuntimeError):
        wait_until(torch.cuda.current_stream().query, _GRACE)
    _end_for_mismatch()

"""The exchange through peer memory: its set-up by vote, its faults and its release."""

import contextlib
import ctypes
import socket
import threading
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._backend import cuda_backend
from .._torch.distributed import communicator_getter
from . import names
from .ballot import Ballot, UnavailableError
from .exchange import Exchange
from .groups import Group
from .stalls import CAUSES, RankMismatchError
from .timeouts import timeout_of
from .watchdog import Watch

_TRIAL_SECONDS = 10  # The ranks have just met, so only a broken link takes this long.
_MARGIN_SECONDS = 10  # The kernel outwaits the watchdog, which ends the job before it gives up.
_CLOSING_SECONDS = 2
_MISMATCH, _TIMEOUT = 1, 2  # As the kernel numbers its faults.


def decline(group: Group, exchange: str) -> None:
    """For a rank that wants another exchange: one that wants this one must not wait for it."""
    ballot = Ballot(group)
    ballot.post("offer", {"objection": f"SYNCNORM_EXCHANGE is {exchange!r}"})
    ballot.post("closed", True)


class PeerExchange(Exchange):
    """Raises `UnavailableError` on all ranks of the group, or on none."""

    name = "peer"

    def __init__(self, group: Group, device: int, watch: Watch) -> None:
        super().__init__(group, device, watch)
        # It raises once the group is aborted or destroyed.
        self._check_group = communicator_getter(group) or int
        _free_what_is_closed(0)
        ballot = Ballot(group)
        self._ranks = ballot.ranks
        self._error: str | None = None
        self._lock = threading.Lock()
        ports: list[Any] = []
        try:
            offers = ballot.agree("offer", lambda: self._offer(ballot, device, ports))
            if len({host for host, _ in offers}) > 1:
                raise UnavailableError("the group's ranks are on more than one machine")
            self._port = port = ports[0]
            ballot.agree("open", lambda: port.open([bytes.fromhex(each) for _, each in offers]))
            ballot.agree("trial", self._try_out)
        except BaseException:
            _release(ports, ballot)
            raise
        self._status = port.status
        self.probe(timeout_of(group))
        watch.probe = weakref.WeakMethod(self.probe)
        weakref.finalize(self, _release, ports, ballot).atexit = False

    def _offer(self, ballot: Ballot, device: int, ports: list[Any]) -> tuple[str, str]:
        backend = cuda_backend("exchange.peer")
        if len(ballot.ranks) > backend.MOST_RANKS:
            raise UnavailableError(f"the group has more than {backend.MOST_RANKS} ranks")
        if torch.cuda.is_current_stream_capturing():
            raise UnavailableError("the group's first use is inside the capture of a CUDA graph")
        ports.append(backend.Port(device, ballot.rank))
        return socket.gethostname(), ports[0].handle().hex()

    def _try_out(self) -> None:
        """A driver can grant access that does not work. Two exchanges use both buffers."""
        port, size = self._port, len(self._ranks)
        port.status.limit, port.status.is_heard = int(_TRIAL_SECONDS * 1e9), 1
        pattern = torch.arange(1025, dtype=torch.float64, device=port.device) + 2**-30
        for turn in (1, 2):
            sums = pattern * turn * (port.rank + 1)
            port.all_reduce(sums, 1, 0)
            if not torch.equal(sums, pattern * turn * (size * (size + 1) // 2)):
                raise UnavailableError("a trial exchange through peer memory failed")
        port.status.is_heard = 0

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        self._check_group()
        if self._status.fault:
            self._raise()
        self._port.all_reduce(sums, direction, identity)
        return sums

    def _raise(self) -> NoReturn:
        with self._lock:
            self._error = self._error or self._describe_fault()
            self._status.is_heard = 1
        raise RankMismatchError(self._error)

    def probe(self, timeout: float) -> str:
        """For the watchdog's thread. A kernel that has found a fault holds its stream until the
        main thread is sure to raise, so that it cannot go on with the result."""
        status = self._status
        status.limit = int((timeout + _MARGIN_SECONDS) * 1e9)
        if status.fault:
            with self._lock:
                if self._error is None:
                    self._error = self._describe_fault()
                    _raise_in_main_thread(self._error)
                status.is_heard = 1
        missing = [str(rank) for i, rank in enumerate(self._ranks) if status.missing >> i & 1]
        return f" Nothing has come from rank {', '.join(missing)}." if missing else ""

    def _describe_fault(self) -> str:
        status, me = self._status, self._ranks[self._port.rank]
        place = names.describe(status.identity, status.mine & 255, status.mine >> 9)
        other = f"rank {self._ranks[status.rank]}"
        if status.fault == _MISMATCH:
            theirs = f"{names.DIRECTIONS[status.theirs & 255]}, {status.theirs >> 9} channels"
            problem = f"{other} is at another collective ({theirs}).\n{CAUSES}"
        elif status.fault == _TIMEOUT:
            problem = f"{other} did not arrive in time.\n{CAUSES}"
        else:
            problem = (
                "two exchanges of one group ran at once, as when a CUDA graph is replayed beside "
                "other work. Order the streams, or give each a group of its own."
            )
        return f"syncnorm, on rank {me}: at {place}, {problem}"


def _raise_in_main_thread(message: str) -> None:
    """Python can only send a class to another thread, so the message goes into one."""

    def __init__(self: RankMismatchError, *_: Any) -> None:
        RankMismatchError.__init__(self, message)

    error = type("RankMismatchError", (RankMismatchError,), {"__init__": __init__})
    error.__module__ = RankMismatchError.__module__
    thread = ctypes.c_ulong(threading.main_thread().ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(error))


_released: list[tuple[list[Any], Ballot]] = []


def _release(ports: list[Any], ballot: Ballot) -> None:
    _released.insert(0, (ports, ballot))
    _free_what_is_closed(_CLOSING_SECONDS if ports else 0)


def _free_what_is_closed(patience: float) -> None:
    """An inbox may be freed only once no other rank maps it. The rest wait for the next try.

    Only the first is waited for: a wait for an older one would keep the other ranks waiting too.
    """
    for index in range(len(_released)):
        ports, ballot = entry = _released.pop(0)
        with contextlib.suppress(RuntimeError):  # The store or the GPU is gone, as the job ends.
            if all(port.close() for port in ports):
                ballot.post("closed", True)
                if not ports or ballot.has_everyone("closed", 0 if index else patience):
                    for port in ports:
                        port.free()
                    continue
            _released.append(entry)

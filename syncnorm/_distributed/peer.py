"""The exchange through peer memory: its set-up by vote, its faults and its release."""

import contextlib
import ctypes
import socket
import threading
import weakref
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from .._backend import cuda_backend
from .._torch.distributed import communicator_getter
from . import binding
from .ballot import Ballot
from .errors import CAUSES, RankMismatchError, UnavailableError
from .exchange import Exchange
from .groups import Group

_TRIAL_SECONDS = 10  # The ranks have just met, so only a broken link takes this long.
_MARGIN_SECONDS = 10  # The kernel outwaits the watchdog, which ends the job before it gives up.
_CLOSING_SECONDS = 2
_MISMATCH, _TIMEOUT = 1, 2  # As the kernel numbers its faults.


class PeerExchange(Exchange):
    """Raises `UnavailableError` on all ranks of the group, or on none."""

    name = "peer"

    def __init__(self, job: Any, group: Group, device: int, ballot: Ballot) -> None:
        super().__init__(job, group, device)
        # It raises once the group is aborted or destroyed.
        self._check_group = communicator_getter(group) or int
        _Release.try_all()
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
            _Release(ports, ballot)
            raise
        self._status = port.status
        self.probe(ballot.timeout)
        weakref.finalize(self, _Release, ports, ballot).atexit = False

    def _offer(self, ballot: Ballot, device: int, ports: list[Any]) -> tuple[str, str]:
        backend = cuda_backend("exchange.peer")
        if len(ballot.ranks) > backend.MOST_RANKS:
            raise UnavailableError(f"the group has more than {backend.MOST_RANKS} ranks")
        if torch.cuda.is_current_stream_capturing():
            raise UnavailableError("the group's first use is inside the capture of a CUDA graph")
        ports.append(backend.Port(device, ballot.ranks.index(ballot.me)))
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
        """A kernel that has found a fault holds its stream until the main thread is sure to raise,
        so that it cannot go on with the result."""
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
        place = binding.describe(status.identity, status.mine & 255, status.mine >> 9)
        other = f"rank {self._ranks[status.rank]}"
        if status.fault == _MISMATCH:
            theirs = f"{binding.DIRECTIONS[status.theirs & 255]}, {status.theirs >> 9} channels"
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


class _Release:
    """An inbox may be freed only once no other rank maps it, which may be after its job's end."""

    waiting: ClassVar[list["_Release"]] = []

    def __init__(self, ports: list[Any], ballot: Ballot) -> None:
        self._ports, self._ballot, self._has_posted = ports, ballot, False
        self.try_all()  # A wait for an older one would keep the other ranks waiting too.
        self._try(_CLOSING_SECONDS)

    @classmethod
    def try_all(cls) -> None:
        for _ in range(len(cls.waiting)):
            cls.waiting.pop(0)._try(0)

    def _try(self, patience: float) -> None:
        with contextlib.suppress(RuntimeError):  # The store or the GPU is gone, as the job ends.
            if not self._has_posted and all(port.close() for port in self._ports):
                self._has_posted = True
                self._ballot.post("closed", None)
            if self._ports and not self._ballot.has_everyone("closed", self._has_posted * patience):
                return self.waiting.append(self)
            self._ballot.leave("closed")
            for port in self._ports:
                port.free()

"""The exchange through peer memory: its set-up by vote, its faults and its release."""

import contextlib
import socket
import weakref
from typing import Any

import torch
from torch import Tensor

from .._cuda.peer import MOST_RANKS, Port
from .._torch.distributed import communicator_getter
from . import binding
from .ballot import Ballot
from .errors import UnavailableError, out_of_step
from .exchange import Exchange
from .groups import Group

_TRIAL_SECONDS = 10  # The ranks have just met, so only a broken link takes this long.
_MARGIN_SECONDS = 10  # The kernel outwaits the watchdog, which ends the job before it gives up.
_CLOSING_SECONDS = 2
_MISMATCH, _TIMEOUT = 1, 2  # As the kernel numbers its faults.


class PeerExchange(Exchange):
    """Raises `UnavailableError` on all ranks of the group, or on none."""

    name = "peer"

    def __init__(self, job: Any, group: Group, device: int, ballot: Ballot, wishes: Any) -> None:
        super().__init__(job, group, device)
        for rank, wish in wishes.items():
            if wish != self.name:
                raise UnavailableError(f"on rank {rank}, SYNCNORM_EXCHANGE is {wish!r}")
        # It raises once the group is aborted or destroyed.
        self._check_group = communicator_getter(group) or int
        self._ranks = ballot.ranks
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
        self.look(False)
        weakref.finalize(self, _release, ports, ballot).atexit = False

    def _offer(self, ballot: Ballot, device: int, ports: list[Any]) -> tuple[str, str]:
        if len(ballot.ranks) > MOST_RANKS:
            raise UnavailableError(f"the group has more than {MOST_RANKS} ranks")
        if torch.cuda.is_current_stream_capturing():
            raise UnavailableError("the group's first use is inside the capture of a CUDA graph")
        ports.append(Port(device, ballot.ranks.index(ballot.me)))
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
            self._status.is_heard, me = 1, self._ranks[self._port.rank]
            call = self._status.identity, self._status.mine & 255, self._status.mine >> 9
            problem = f"the exchange at {binding.describe(*call)} has failed, {self._fault()}."
            raise out_of_step(me, problem)
        self._port.all_reduce(sums, direction, identity)
        return sums

    def look(self, is_open: bool) -> tuple[str, str]:
        """A kernel that has found a fault holds its stream, so that no user code reads the result
        before the next call has raised or the watchdog has ended the job."""
        self._status.limit = int((self.job.timeout() + _MARGIN_SECONDS) * 1e9)
        late = [str(rank) for i, rank in enumerate(self._ranks) if self._status.missing >> i & 1]
        failure = self._fault() if self._status.fault and not self._status.is_heard else ""
        return failure, f" Nothing has come from rank {', '.join(late)}." if late else ""

    def _fault(self) -> str:
        status, other = self._status, self._ranks[self._status.rank]
        if status.fault == _MISMATCH:
            theirs = f"{binding.DIRECTIONS[status.theirs & 255]}, {status.theirs >> 9} channels"
            return f"as rank {other} is at another collective ({theirs})"
        if status.fault == _TIMEOUT:
            return f"as rank {other} did not arrive in time"
        return (
            "as two exchanges of one group ran at once, as when a CUDA graph is replayed beside "
            "other work. Order the streams, or give each a group of its own"
        )


def _release(ports: list[Any], ballot: Ballot) -> None:
    """An inbox may be freed only once no other rank maps it. In doubt it is kept."""
    with contextlib.suppress(RuntimeError):  # The store or the GPU is gone, as the job ends.
        if all(port.close() for port in ports):
            ballot.post("closed", None)
            if not ports or ballot.has_everyone("closed", _CLOSING_SECONDS):
                for port in ports:
                    port.free()
            ballot.leave("closed")

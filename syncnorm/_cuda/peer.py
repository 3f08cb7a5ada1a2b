"""One rank's end of the exchange through peer memory: its inbox, and the kernel's launches."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64

import torch
from torch import Tensor

from . import graphs
from .arguments import layout
from .compiler import Source
from .cupy_parts import runtime
from .driver import driver_of
from .gpu import ceil_div

MOST_RANKS = 8
# Few blocks may wait: on all multiprocessors they would deadlock with the kernels of DDP's NCCL.
_BLOCKS, _BLOCK_VALUES = 8, 544
CAPACITY = _BLOCKS * _BLOCK_VALUES  # 2048 channels fit. A wider buffer takes several launches.
INBOX_BYTES = 128 + 2 * MOST_RANKS * (CAPACITY + 8) * 16
# CUDA shares memory in pages of 2 MiB. A smaller block would give its neighbours away with it.
SHARED_BYTES = ceil_div(INBOX_BYTES, 2 << 20) * (2 << 20)
SOURCE = Source.of(
    "exchange/peer", {"MOST_RANKS": MOST_RANKS, "BLOCKS": _BLOCKS, "BLOCK_VALUES": _BLOCK_VALUES}
)


class Status(ctypes.Structure):
    """See kernels/exchange/peer.cu."""

    _fields_ = [
        *((name, c_uint64) for name in ("limit", "identity", "mine", "theirs")),
        *((name, c_uint32) for name in ("missing", "rank", "fault", "is_heard")),
    ]


class Port:
    def __init__(self, device: int, rank: int) -> None:
        self.device, self.rank = device, rank
        self._driver, self._pack = driver_of(device), layout(SOURCE.name).pack
        self._kernel = self._driver.kernel(SOURCE, "peer", _BLOCK_VALUES + 32)
        self._status_at = graphs.pinned_zeros(ctypes.sizeof(Status))
        self.status = Status.from_address(self._status_at)
        # Not from torch's allocator, whose expandable segments cannot be shared.
        self.inbox = runtime.malloc(SHARED_BYTES)
        self._opened: list[int] = []
        self._leases: dict[int, graphs.Lease] = {}  # By capture.
        self._stream = self._driver.stream()
        runtime.memsetAsync(self.inbox, 0, INBOX_BYTES, self._stream)
        runtime.streamSynchronize(self._stream)

    def handle(self) -> bytes:
        return runtime.ipcGetMemHandle(self.inbox)

    def open(self, handles: Sequence[bytes]) -> None:
        """Maps the inboxes of the ranks in other processes."""
        for rank, handle in enumerate(handles):
            if rank != self.rank:
                self._opened.append(runtime.ipcOpenMemHandle(handle))
        self.connect([*self._opened[: self.rank], self.inbox, *self._opened[self.rank :]])

    def connect(self, inboxes: Sequence[int]) -> None:
        self._inboxes, self._ranks = (*inboxes, *[0] * MOST_RANKS)[:MOST_RANKS], len(inboxes)

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> None:
        stream, start, total = self._driver.stream(), sums.data_ptr(), sums.numel()
        is_capturing = bool(stream) and torch.cuda.is_current_stream_capturing()
        if stream != self._stream:
            self._follow(stream, is_capturing)
        if is_capturing:
            graphs.lend(self._leases, stream)
        for first in range(0, total, CAPACITY):
            length = min(CAPACITY, total - first)
            call = start + 8 * first, total << 8 | direction, identity, length
            fields = self._pack(*self._inboxes, self._status_at, *call, self.rank, self._ranks, 0)
            self._driver.launch(self._kernel, (ceil_div(length, _BLOCK_VALUES), 1), stream, fields)

    def _follow(self, stream: int, is_capturing: bool) -> None:
        """Only one exchange may be in flight. The kernel catches what this cannot order, such as
        the replay of a graph beside other exchanges."""
        before, self._stream = self._stream, stream
        if is_capturing == bool(before and runtime.streamIsCapturing(before)):
            event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            runtime.eventRecord(event, before)
            runtime.streamWaitEvent(stream, event)
            runtime.eventDestroy(event)

    def close(self) -> bool:
        """Unmaps the others' inboxes, unless a graph may still use them. Says whether it has."""
        with torch.cuda.device(self.device):
            if graphs.forget_dead(self._leases) or torch.cuda.is_current_stream_capturing():
                return False
            torch.cuda.synchronize()
            while self._opened:
                runtime.ipcCloseMemHandle(self._opened.pop())
        return True

    def free(self) -> None:
        """For when every rank has closed."""
        runtime.free(self.inbox)

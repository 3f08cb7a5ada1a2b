"""Memory through which the blocks of one launch combine their sums.

Launches on one stream run one after another, so a stream has one lasting piece. A graph can be
replayed on any stream, beside any other work, so each stream of a capture gets counters of its
own for as long as the graph lives, and partial sums from the graph's pool.
"""

import threading
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..._torch import cuda
from . import graphs
from ._cupy import driver
from .compiler import Source, load

_PIECE_BYTES = 1 << 20  # Memory per stream, against allocating partial sums at each call.
_COUNTER_BYTES = 4096  # Blocks share a tile only while the GPU has room for twice the tiles.
TALLY = _COUNTER_BYTES - 8  # The offset of the last counter, which alone has 64 bits.
SOURCE = Source.of("common/workspace", {"BYTES": _PIECE_BYTES})


@dataclass
class _GraphCounters:
    address: int
    lease: graphs.Lease = field(default_factory=graphs.Lease)
    user: tuple[int, int] | None = None  # The capture and the stream.


class Workspace:
    """Of one device."""

    def __init__(self, device: int) -> None:
        self._device, self._lock = device, threading.Lock()
        self._by_stream: dict[int, int] = {}
        self._for_graphs: list[_GraphCounters] = []

    def _new_piece(self) -> int:
        return driver.moduleGetGlobal(load(SOURCE, self._device), "syncnorm_workspace")

    def _graph_counters(self, stream: int) -> int:
        capture, graph = graphs.capture_of(stream)
        with self._lock:
            pool = self._for_graphs
            counters = next((each for each in pool if each.user == (capture, stream)), None)
            while counters is None:
                counters = next((each for each in pool if each.lease.take()), None)
                if counters is None:
                    start = self._new_piece()
                    pool += map(_GraphCounters, range(start, start + _PIECE_BYTES, _COUNTER_BYTES))
                else:
                    counters.lease.give_to(graph)
                    counters.user = capture, stream
            return counters.address

    def scratch(self, stream: int, size: int) -> tuple[int, int | Tensor, int]:
        """See `Driver`."""
        if stream and torch.cuda.is_current_stream_capturing():  # The default one cannot capture.
            start = self._graph_counters(stream)
        else:
            start = self._by_stream.get(stream) or self._by_stream.setdefault(
                stream, self._new_piece()
            )
            if size <= _PIECE_BYTES - _COUNTER_BYTES:
                return start, start + _COUNTER_BYTES, _PIECE_BYTES - _COUNTER_BYTES
        return start, cuda.empty((size,), (1,), torch.uint8), 0

"""Memory through which the blocks of one launch combine their sums.

Launches on one stream run one after another, so a stream has one lasting piece. A graph can be
replayed on any stream, beside any other work, so each stream of a capture gets counters of its
own for as long as the graph lives, and partial sums from the graph's pool.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

from . import graphs
from .compiler import Source, load
from .cupy_parts import driver

_PIECE_BYTES = 1 << 20  # Memory per stream, against allocating partial sums at each call.
COUNTER_BYTES = 4096  # Blocks share a tile only while the GPU has room for twice the tiles.
ROOM = _PIECE_BYTES - COUNTER_BYTES
TALLY = COUNTER_BYTES - 8  # The offset of the last counter, which alone has 64 bits.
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
        self.pieces: dict[int, int] = defaultdict(lambda: self._new_piece())  # By stream.
        self._for_graphs: list[_GraphCounters] = []

    def _new_piece(self) -> int:
        return driver.moduleGetGlobal(load(SOURCE, self._device), "syncnorm_workspace")

    def graph_counters(self, stream: int) -> int:
        capture, graph = graphs.capture_of(stream)
        with self._lock:
            pool = self._for_graphs
            counters = next((each for each in pool if each.user == (capture, stream)), None)
            while counters is None:
                counters = next((each for each in pool if each.lease.take()), None)
                if counters is None:
                    start = self._new_piece()
                    pool += map(_GraphCounters, range(start, start + _PIECE_BYTES, COUNTER_BYTES))
                else:
                    counters.lease.give_to(graph)
                    counters.user = capture, stream
            return counters.address

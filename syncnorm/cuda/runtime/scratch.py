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
from .compiler import Program
from .launch import load

_PIECE_BYTES = 1 << 20  # Memory per stream, against allocating partial sums at each call.
_COUNTER_BYTES = 4096  # Blocks share a tile only while the GPU has room for twice the tiles.
TALLY = _COUNTER_BYTES - 8  # The offset of the last counter, which alone has 64 bits.
WORKSPACE = Program.of("common/workspace", {"BYTES": _PIECE_BYTES})


@dataclass
class _GraphCounters:
    address: int
    lease: graphs.Lease = field(default_factory=graphs.Lease)
    user: tuple[int, int] | None = None  # The capture and the stream.


_by_stream: dict[tuple[int, int], int] = {}
_for_graphs: dict[int, list[_GraphCounters]] = {}
_lock = threading.Lock()


def _new_piece(device: int) -> int:
    return driver.moduleGetGlobal(load(WORKSPACE, device), "syncnorm_workspace")


def _graph_counters(device: int, stream: int) -> int:
    capture, graph = graphs.capture_of(stream)
    with _lock:
        pool = _for_graphs.setdefault(device, [])
        counters = next((each for each in pool if each.user == (capture, stream)), None)
        while counters is None:
            counters = next((each for each in pool if each.lease.take()), None)
            if counters is None:
                start = _new_piece(device)
                pool += map(_GraphCounters, range(start, start + _PIECE_BYTES, _COUNTER_BYTES))
            else:
                counters.lease.give_to(graph)
                counters.user = capture, stream
        return counters.address


def scratch(device: int, stream: int, partial_bytes: int) -> tuple[int, int, Tensor | None]:
    """The addresses of zeroed counters and of room for partial sums, and a tensor to hold on to
    until the launch."""
    if not partial_bytes:
        return 0, 0, None
    if stream and torch.cuda.is_current_stream_capturing():  # The default stream cannot capture.
        start = _graph_counters(device, stream)
    else:
        start = _by_stream.get((device, stream), 0)
        if not start:
            start = _by_stream.setdefault((device, stream), _new_piece(device))
        if partial_bytes <= _PIECE_BYTES - _COUNTER_BYTES:
            return start, start + _COUNTER_BYTES, None
    partials = cuda.empty((partial_bytes,), (1,), torch.uint8)
    return start, partials.data_ptr(), partials

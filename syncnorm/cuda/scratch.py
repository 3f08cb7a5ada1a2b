"""Memory through which the blocks of one launch combine their sums.

Launches on one stream run one after another, so a stream has one lasting piece. A captured launch
can be replayed on any stream, beside any other work, so it gets memory of its own.
"""

import threading

import torch
from torch import Tensor

from .._torch_private import empty_cuda
from ._cupy import driver
from .compiler import Program
from .launch import load

_PIECE_BYTES = 1 << 20  # Memory per stream, against allocating partial sums at each call.
_COUNTER_BYTES = 1 << 14  # Plans share out a tile only while tiles are fewer than 4096.
WORKSPACE = Program.of("workspace", {"BYTES": _PIECE_BYTES})

_by_stream: dict[tuple[int, int], int] = {}
_spare_counters: dict[int, tuple[int, int]] = {}
_lock = threading.Lock()


def _new_piece(device: int) -> int:
    return driver.moduleGetGlobal(load(WORKSPACE, device), "syncnorm_workspace")


def _new_counters(device: int, count: int) -> int:
    """Counters that are never used again: the graph may live as long as the process."""
    with _lock:
        start, end = _spare_counters.get(device, (0, 0))
        if start + 4 * count > end:
            start = _new_piece(device)
            end = start + _PIECE_BYTES
        _spare_counters[device] = start + 4 * count, end
    return start


def scratch(
    device: int, stream: int, counters: int, partial_bytes: int
) -> tuple[int, int, Tensor | None]:
    """The addresses of zeroed counters and of room for partial sums, and a tensor to hold on to
    until the launch."""
    if not partial_bytes:
        return 0, 0, None
    if stream and torch.cuda.is_current_stream_capturing():  # The default stream cannot capture.
        start = _new_counters(device, counters)
    else:
        start = _by_stream.get((device, stream), 0)
        if not start:
            start = _by_stream.setdefault((device, stream), _new_piece(device))
        if partial_bytes <= _PIECE_BYTES - _COUNTER_BYTES:
            return start, start + _COUNTER_BYTES, None
    partials = empty_cuda((partial_bytes,), (1,), torch.uint8)
    return start, partials.data_ptr(), partials

"""Memory of ours beside CUDA graphs, by calls that CuPy does not have."""

import ctypes
import threading
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p

import torch

from .cupy_parts import call_libcuda, runtime
from .gpu import ceil_div

_SEMAPHORE_BYTES, _PINNED_BYTES = 64, 1 << 16
_RELAXED_CAPTURE, _PORTABLE_AND_MAPPED = 2, 3
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1


def capture_of(stream: int) -> tuple[int, c_void_p]:
    """The unique number of the capture that the stream is in, and its graph."""
    status, number, graph = c_int(), c_uint64(), c_void_p()
    results = byref(status), byref(number), byref(graph), None, None
    call_libcuda("cuStreamGetCaptureInfo_v2", c_void_p(stream), *results)
    return number.value, graph


class Lease:
    """Says when a graph and all its instances are gone, and their last replay has ended.

    CUDA tells so from a thread of its own, at any time up to the process's end, where Python
    must not run. So it posts a semaphore, whose memory is never freed.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.malloc.restype = c_void_p
        self._semaphore = c_void_p(self._libc.malloc(_SEMAPHORE_BYTES))
        self._libc.sem_init(self._semaphore, 0, 1)

    def take(self) -> bool:
        """Whether no graph holds the lease. If so, it must now be given to one."""
        return self._libc.sem_trywait(self._semaphore) == 0

    def give_to(self, graph: c_void_p) -> None:
        held, one = c_void_p(), c_uint(1)
        post = ctypes.cast(self._libc.sem_post, c_void_p)
        call_libcuda(
            "cuUserObjectCreate", byref(held), self._semaphore, post, one, _NO_DESTRUCTOR_SYNC
        )
        call_libcuda("cuGraphRetainUserObject", graph, held, one, _MOVE_REFERENCE)


def lend(leases: dict[int, Lease], stream: int) -> None:
    """Gives the graph that the stream is capturing a lease, under that capture's number."""
    number, graph = capture_of(stream)
    if number not in leases:
        forget_dead(leases)
        leases[number] = lease = Lease()
        lease.take()
        lease.give_to(graph)


def forget_dead(leases: dict[int, Lease]) -> bool:
    """Returns whether any of the graphs is left."""
    for number in [number for number, lease in leases.items() if lease.take()]:
        del leases[number]
    return bool(leases)


_pinned = [0, 0]  # The start and end of what is left of the last block.
_pinned_lock = threading.Lock()


def pinned_zeros(size: int) -> int:
    """The address of a little host memory that kernels can use, also if a capture is under way.

    It is never freed, as a graph may write to it at any time.
    """
    size = ceil_div(size, 64) * 64
    with _pinned_lock:
        if _pinned[0] + size > _pinned[1]:
            runtime.setDevice(torch.cuda.current_device())  # The thread may have no context.
            mode, block = c_int(_RELAXED_CAPTURE), c_void_p()
            call_libcuda("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                call_libcuda(
                    "cuMemHostAlloc", byref(block), c_uint64(_PINNED_BYTES), _PORTABLE_AND_MAPPED
                )
            finally:
                call_libcuda("cuThreadExchangeStreamCaptureMode", byref(mode))
            assert block.value is not None
            ctypes.memset(block, 0, _PINNED_BYTES)
            _pinned[:] = block.value, block.value + _PINNED_BYTES
        _pinned[0] += size
        return _pinned[0] - size

"""`ncclAllReduce` on the group's own communicator and the current stream.

Through torch, each call also makes a work object, events and a flight record.
"""

import contextlib
import ctypes
import functools
import os
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import cuda
from .._torch.distributed import communicator_getter, is_set, nccl_backend
from .ballot import UnavailableError
from .exchange import Exchange
from .groups import Group
from .watchdog import Watch

_FLOAT64, _SUM, _IN_PROGRESS = 8, 0, 7
# torch does these around each call, so a job that asks for them must go through torch.
_TORCH_FEATURES = "TORCH_NCCL_BLOCKING_WAIT", "TORCH_NCCL_NAN_CHECK", "TORCH_DIST_NAN_CHECK"


@functools.cache
def _library() -> Any:
    """A lookup in torch's own library finds the very NCCL that it is linked to. Calls release the
    GIL, or one that waits for room in the stream would keep the watchdog out."""
    try:
        library = cuda.library()
        all_reduce = library.ncclAllReduce
    except (OSError, AttributeError) as error:
        raise UnavailableError("this build of torch does not share its NCCL") from error
    preloaded = getattr(ctypes.CDLL(None), "ncclAllReduce", all_reduce)
    if ctypes.cast(preloaded, c_void_p).value != ctypes.cast(all_reduce, c_void_p).value:
        raise UnavailableError("two copies of NCCL are loaded")
    all_reduce.argtypes = c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
    library.ncclGetErrorString.restype = c_char_p
    return library


class NcclExchange(Exchange):
    name = "nccl"
    _is_under_way = False  # Until then each call goes to `all_reduce`, which may need torch.

    def __init__(self, group: Group, device: int, watch: Watch) -> None:
        super().__init__(group, device, watch)
        if nccl_backend(group) is None:
            raise UnavailableError("the group's backend is not a plain ProcessGroupNCCL")
        communicator = communicator_getter(group)
        if communicator is None:
            raise UnavailableError("this torch gives no access to the group's communicator")
        if variable := next(filter(is_set, _TORCH_FEATURES), None):
            raise UnavailableError(f"{variable} is set")
        # It is asked at each call, since it raises once the group is aborted or destroyed.
        self._communicator = communicator
        self._all_reduce = _library().ncclAllReduce
        watch.find_failure = weakref.WeakMethod(self._failure)

    def _failure(self) -> str:
        """For the watchdog's thread. NCCL reports a fault of the network only if it is asked."""
        state = c_int()
        with contextlib.suppress(RuntimeError), torch.cuda.device(self.device):  # Aborted.
            if communicator := self._is_under_way and self._communicator():
                _library().ncclCommGetAsyncError(c_void_p(communicator), byref(state))
        is_well = state.value in (0, _IN_PROGRESS)
        return "" if is_well else _library().ncclGetErrorString(state).decode()

    def open(self) -> tuple[int, int, int]:
        return self.slot(), self._address, self._communicator() if self._is_under_way else 0

    @functools.cached_property
    def _address(self) -> int:
        return ctypes.cast(self._all_reduce, c_void_p).value or 0

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        communicator = self._communicator()
        if not communicator:  # torch's first call on this device makes it.
            return super().all_reduce(sums, direction, identity)
        self._is_under_way = True
        at, stream = sums.data_ptr(), cuda.current_stream(self.device)
        if result := self._all_reduce(at, at, sums.numel(), _FLOAT64, _SUM, communicator, stream):
            self.finish(result)
        return sums

    def finish(self, result: int) -> None:
        """A communicator that does not block enqueues the call later. The next kernel must wait."""
        state = c_int(result)
        while state.value == _IN_PROGRESS:
            os.sched_yield()
            failure = _library().ncclCommGetAsyncError(c_void_p(self._communicator()), byref(state))
            state.value = failure or state.value
        if state.value:
            reason = _library().ncclGetErrorString(state).decode()
            raise dist.DistBackendError(f"syncnorm's ncclAllReduce failed: {reason}")

"""`ncclAllReduce` on the group's own communicator and the current stream.

Through torch, each call also makes a work object, events and a flight record.
"""

import ctypes
import functools
import os
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._torch import cuda
from .._torch.distributed import communicator_getter, is_set, nccl_backend
from . import mismatch
from .errors import UnavailableError
from .exchange import Exchange
from .groups import Group

_FLOAT64, _SUM, _IN_PROGRESS = 8, 0, 7
# torch does these around each call, so a job that asks for them must go through torch.
_TORCH_FEATURES = "TORCH_NCCL_NAN_CHECK", "TORCH_DIST_NAN_CHECK"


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
    # The communicator of the last direct call. Asking torch for it waits, with the GIL, while one
    # that does not block is busy.
    _last = 0

    def __init__(self, job: Any, group: Group, device: int) -> None:
        super().__init__(job, group, device)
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

    def look(self, is_open: bool) -> tuple[str, str]:
        """NCCL reports a fault of the network only if it is asked. An abort ends the kernel, and so
        closes the ticket, long before it frees the communicator."""
        state = c_int()
        if is_open and self._last:
            _library().ncclCommGetAsyncError(c_void_p(self._last), byref(state))
        if state.value in (0, _IN_PROGRESS):
            return "", ""
        return f"as NCCL reports: {_library().ncclGetErrorString(state).decode()}", ""

    def all_reduce(self, sums: Tensor, direction: int, identity: int) -> Tensor:
        communicator = self._communicator()
        if not communicator:  # torch's first call on this device makes it.
            return super().all_reduce(sums, direction, identity)
        self._last = communicator
        if self.direct is None:
            address = ctypes.cast(self._all_reduce, c_void_p).value or 0
            word = mismatch.addresses(self.device)["mismatch"]
            self.direct = address, self._communicator, self.slots, word
        at, stream = sums.data_ptr(), cuda.current_stream(self.device)
        if result := self._all_reduce(at, at, sums.numel(), _FLOAT64, _SUM, communicator, stream):
            self.finish(result)
        return sums

    def finish(self, result: int) -> None:
        """A communicator that does not block enqueues the call later. The next kernel must wait."""
        state = c_int(result)
        while state.value == _IN_PROGRESS:
            os.sched_yield()
            failure = _library().ncclCommGetAsyncError(c_void_p(self._last), byref(state))
            state.value = failure or state.value
        if state.value:
            reason = _library().ncclGetErrorString(state).decode()
            raise dist.DistBackendError(f"syncnorm's ncclAllReduce failed: {reason}")

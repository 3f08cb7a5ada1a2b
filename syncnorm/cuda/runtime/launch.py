"""Loads compiled kernels and launches them with raw pointers, on torch's device and stream."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..._torch import cuda
from . import libcuda
from ._cupy import driver, runtime
from .arguments import binder
from .compiler import Program, cubin
from .gpu import Gpu

_INVALID_CONTEXT = 201
_DEFAULT_STREAM, _PER_THREAD_STREAM = 0, 2
_CONFIG = struct.Struct("@7IPPI4x")  # CUlaunchConfig.
# A CUlaunchAttribute that turns on programmatic stream serialisation.
_EARLY = ctypes.create_string_buffer(struct.pack("@I4xi60x", 6, 1))
_LEAST_BANDWIDTH = 1e5  # A GPU without memory of its own may report none.


class _ThreadArguments(threading.local):
    """Per thread, because a launch releases the GIL before the driver has copied its arguments."""

    def __init__(self) -> None:
        pointer = ctypes.c_char_p()
        self.memory = pointer, ctypes.addressof(pointer)
        self.for_ctypes = pointer, ctypes.byref(pointer)


_arguments = _ThreadArguments()
_launch = driver.launchKernel


@functools.cache
def gpu_of(device: int) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    kilohertz = runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryClockRate, device)
    bits = runtime.deviceGetAttribute(runtime.cudaDevAttrGlobalMemoryBusWidth, device)
    rating = 2 * kilohertz / 1000 * bits / 8
    return Gpu(
        multiprocessors=properties.multi_processor_count,
        bandwidth=max(0.9 * rating, _LEAST_BANDWIDTH),
        shared_bytes=properties.shared_memory_per_multiprocessor,
        is_hopper_or_later=properties.major >= 9,
    )


def launch_stream(device: int) -> int:
    """torch's current stream, unless that is CUDA's per-thread stream.

    That handle is another stream in each thread, yet torch's allocator and our scratch memory
    take it for one. CUDA orders the default stream with all of them.
    """
    stream = cuda.current_stream(device)
    if stream == _PER_THREAD_STREAM and not torch.cuda.is_current_stream_capturing():
        return _DEFAULT_STREAM
    return stream


def load(program: Program, device: int) -> int:
    """Loads a new copy of the program on `device`, the current one. It is never unloaded."""
    major, minor = torch.cuda.get_device_capability(device)
    code = cubin(program, 10 * major + minor)
    runtime.setDevice(device)
    return driver.moduleLoadData(code)


_load_once = functools.cache(load)


class Kernel:
    """`is_early` is for one that calls follow_previous_kernel(): see kernels/common/launch.cuh."""

    def __init__(
        self,
        program: Program,
        entry: str,
        record: Any,
        threads: int,
        device: int,
        shared_bytes: int = 0,
        is_early: bool = False,
    ) -> None:
        module = _load_once(program, device)
        runtime.setDevice(device)  # Another thread may have loaded it, and this one has no context.
        self._function = driver.moduleGetFunction(module, f"syncnorm_{entry}")
        if shared_bytes:
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(self._function, attribute, shared_bytes)
        self._record, self._device = record, device
        self._threads, self._shared_bytes = threads, shared_bytes
        self._is_early = is_early and gpu_of(device).is_hopper_or_later

    def bind(self, grid: tuple[int, int], **fixed: Any) -> Callable[..., None]:
        """Returns `launch(stream, **fields)`, which takes by name the record's other fields."""
        start = self._early_start(*grid) if self._is_early else self._start(*grid)
        return binder(self._record, frozenset(fixed))(start, **fixed)

    def resident_clusters(self, blocks: int) -> int:
        """How many can run at once, for a kernel that was compiled for clusters of this size."""
        count, function = ctypes.c_int(), ctypes.c_void_p(self._function)
        config = _CONFIG.pack(blocks, 1, 1, self._threads, 1, 1, self._shared_bytes, 0, 0, 0)
        runtime.setDevice(self._device)
        libcuda.call("cuOccupancyMaxActiveClusters", ctypes.byref(count), function, config)
        return count.value

    def _start(self, columns: int, rows: int) -> Callable[[int, bytes], None]:
        function, threads, shared = self._function, self._threads, self._shared_bytes

        def start(stream: int, packed: bytes) -> None:
            pointer, pointers = _arguments.memory
            pointer.value = packed
            try:
                _launch(function, columns, rows, 1, threads, 1, 1, shared, stream, pointers, 0)
            except driver.CUDADriverError as error:
                self._recover(error.status)
                _launch(function, columns, rows, 1, threads, 1, 1, shared, stream, pointers, 0)

        return start

    def _early_start(self, columns: int, rows: int) -> Callable[[int, bytes], None]:
        launch, function = libcuda.function("cuLaunchKernelEx"), ctypes.c_void_p(self._function)
        sizes = columns, rows, 1, self._threads, 1, 1, self._shared_bytes
        pack, early = functools.partial(_CONFIG.pack, *sizes), ctypes.addressof(_EARLY)

        def start(stream: int, packed: bytes) -> None:
            pointer, pointers = _arguments.for_ctypes
            pointer.value = packed
            config = pack(stream, early, 1)
            if status := launch(config, function, pointers, None):
                self._recover(status)
                libcuda.call("cuLaunchKernelEx", config, function, pointers, None)

        return start

    def _recover(self, status: int) -> None:
        """A new thread, such as autograd's, has no context yet. Any other failure is raised."""
        if status != _INVALID_CONTEXT:
            raise driver.CUDADriverError(status)
        runtime.setDevice(self._device)

"""One GPU, for the interpreters: its kernels, its memory, and launches on torch's stream."""

import ctypes
import struct
from ctypes import byref, c_char_p, c_void_p

import torch
from torch import Tensor

from .._torch import cuda
from . import workspace
from .compiler import Source, load
from .cupy_parts import call_libcuda, driver, libcuda, runtime
from .gpu import Gpu, Kernel

_INVALID_CONTEXT = 201
_DEFAULT_STREAM, _PER_THREAD_STREAM = 0, 2
_CONFIG = struct.Struct("@7IPPI4x")  # CUlaunchConfig.
# A CUlaunchAttribute that turns on programmatic stream serialisation.
_EARLY = ctypes.create_string_buffer(struct.pack("@I4xi60x", 6, 1))
_LEAST_BANDWIDTH = 1e5  # A GPU without memory of its own may report none.
_EARLY_AT = ctypes.addressof(_EARLY)


def _gpu_of(device: int) -> Gpu:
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


def _launch_plainly(kernel: Kernel, grid: tuple[int, int], stream: int, pointers: int) -> int:
    (function, threads, shared, _), (columns, rows) = kernel, grid
    try:
        driver.launchKernel(function, columns, rows, 1, threads, 1, 1, shared, stream, pointers, 0)
    except driver.CUDADriverError as error:
        return error.status
    return 0


class CudaDriver:
    """One device, as the interpreters see it. It must be the current one."""

    def __init__(self, index: int) -> None:
        self.index, self.device, self.gpu = index, torch.device("cuda", index), _gpu_of(index)
        self._modules: dict[Source, int] = {}
        self._workspace, self.empty = workspace.Workspace(index), cuda.empty
        self._launch_early = libcuda("cuLaunchKernelEx")

    def kernel(
        self, source: Source, entry: str, threads: int, shared_bytes: int = 0, early: bool = False
    ) -> Kernel:
        """`early` is for one that calls follow_previous_kernel()."""
        if source not in self._modules:
            self._modules[source] = load(source, self.index)
        runtime.setDevice(self.index)  # Another thread may have loaded it.
        function = driver.moduleGetFunction(self._modules[source], f"syncnorm_{entry}")
        if shared_bytes:
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function, attribute, shared_bytes)
        return Kernel(function, threads, shared_bytes, early and self.gpu.is_hopper_or_later)

    def resident_clusters(self, kernel: Kernel, blocks: int) -> int:
        """How many can run at once, for a kernel that was compiled for clusters of this size."""
        count, function = ctypes.c_int(), c_void_p(kernel.function)
        config = _CONFIG.pack(blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, 0, 0, 0)
        runtime.setDevice(self.index)
        call_libcuda("cuOccupancyMaxActiveClusters", byref(count), function, config)
        return count.value

    def stream(self) -> int:
        """torch's current stream, unless that is CUDA's per-thread stream.

        That handle is another stream in each thread, yet torch's allocator and our scratch memory
        take it for one. CUDA orders the default stream with all of them.
        """
        stream = cuda.current_stream(self.index)
        if stream == _PER_THREAD_STREAM and not torch.cuda.is_current_stream_capturing():
            return _DEFAULT_STREAM
        return stream

    def scratch(self, stream: int, size: int) -> tuple[int, int | Tensor, int]:
        """The counters, the partial sums, and the largest size for which both hold for all of this
        stream's later calls outside a capture."""
        if stream and torch.cuda.is_current_stream_capturing():  # The default one cannot capture.
            start = self._workspace.graph_counters(stream)
        else:
            start = self._workspace.pieces[stream]
            if size <= workspace.ROOM:
                return start, start + workspace.COUNTER_BYTES, workspace.ROOM
        return start, self.empty((size,), (1,), torch.uint8), 0

    def launch(self, kernel: Kernel, grid: tuple[int, int], stream: int, fields: bytes) -> None:
        """`fields` is the kernel's struct."""
        (function, threads, shared, is_early), (columns, rows) = kernel, grid
        pointer = c_char_p(fields)
        for _ in range(2):
            if is_early:  # CuPy has no call for this.
                config = _CONFIG.pack(columns, rows, 1, threads, 1, 1, shared, stream, _EARLY_AT, 1)
                status = self._launch_early(config, c_void_p(function), byref(pointer), None)
            else:
                status = _launch_plainly(kernel, grid, stream, ctypes.addressof(pointer))
            if not status:
                return
            self.recover(status)
        raise driver.CUDADriverError(status)

    def recover(self, status: int) -> None:
        """A new thread, such as autograd's, has no context yet. Any other failure is raised."""
        if status != _INVALID_CONTEXT:
            raise driver.CUDADriverError(status)
        runtime.setDevice(self.index)

    def functions(self) -> tuple[int, ...]:
        """The addresses of those that the C++ interpreter calls."""
        found = (
            libcuda("cuLaunchKernelEx"),
            libcuda("cuStreamIsCapturing"),
            cuda.library().aoti_torch_get_current_cuda_stream,
        )
        return tuple(ctypes.cast(each, c_void_p).value or 0 for each in found)


_drivers: dict[int, CudaDriver] = {}


def driver_of(index: int) -> CudaDriver:
    return _drivers.get(index) or _drivers.setdefault(index, CudaDriver(index))

"""A stand-in for the CUDA driver, on which both interpreters run programs with CPU tensors.

Its kernels record what they are given, and write a hash of all that they could read.
"""

import contextlib
import ctypes
import functools
import hashlib
from ctypes import CFUNCTYPE, POINTER, c_int, c_int32, c_size_t, c_uint, c_uint64, c_void_p
from unittest import mock

import torch
import torch.distributed as dist
from gpus import H100

from syncnorm._batch_norm.cuda import launches
from syncnorm._cuda import arguments
from syncnorm._cuda.gpu import Kernel
from syncnorm._distributed import mismatch
from syncnorm._distributed.exchange import Exchange
from syncnorm._engine import plan
from syncnorm._engine.native import loader

COUNTERS, PARTIALS, TICKET, COMMUNICATOR, NO_CONTEXT = 10**6, 2 * 10**6, 3000, 5000, 201
ALARM = {"mismatch": 8000, "halted": 9000}
_LOST_CHANNEL = c_int()
_NOT_MEMORY = "slot", "identity", "counters", "tally", "lost_channel", "mismatch", "halted"
# The fields that each kernel writes.
_WRITTEN = {
    "local_stats": "sums",
    "affine": "output open_bits choices",
    "backward_stats": "sums grad_weight grad_bias grad_residual",
    "backward_data": "grad_input",
    "forward": "output z mask stats",
    "backward": "grad_input grad_residual partials row_sums",
    "ticket": "",
    "column_sums": "grad_weight grad_bias grad_input_bias",
}


class _Config(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", c_uint64),
        ("attributes", POINTER(c_int)),
        ("count", c_uint),
    )


def _address(function):
    return ctypes.cast(function, c_void_p).value


class RecordingDriver:
    """Of each tensor, its kernels read and write only the first byte."""

    device, index, gpu = torch.device("cpu"), -1, H100

    def __init__(self):
        self.launches, self.failures = [], []  # The statuses that the next launches end with.
        self.current_stream, self.is_capturing, self._kernels = 0, False, []
        self._callbacks = (
            CFUNCTYPE(c_int, POINTER(_Config), c_uint64, POINTER(c_uint64), c_void_p)(self._in_c),
            CFUNCTYPE(c_int, c_uint64, POINTER(c_int))(self._give("is_capturing")),
            CFUNCTYPE(c_int, c_int32, POINTER(c_uint64))(self._give("current_stream")),
        )

    def _give(self, name):
        return lambda _, result: result.__setitem__(0, getattr(self, name)) or 0

    def functions(self):
        return tuple(map(_address, self._callbacks))

    def kernel(self, source, entry, threads, shared_bytes=0, early=False):
        self._kernels.append((source, entry))
        return Kernel(len(self._kernels), threads, shared_bytes, early)

    def resident_clusters(self, kernel, blocks):
        return 16

    def stream(self):
        return self.current_stream

    def empty(self, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def scratch(self, stream, size):
        if stream and self.is_capturing:
            return COUNTERS - 1, torch.empty(size, dtype=torch.uint8), 0
        return COUNTERS + stream, PARTIALS + stream, 2**40

    def recover(self, status):
        if status != NO_CONTEXT:
            raise RuntimeError(f"CUDA error {status}")

    def launch(self, kernel, grid, stream, arguments):
        while status := self._run(kernel, grid, stream, arguments):
            self.recover(status)

    def _in_c(self, config, function, pointers, _):
        config = config[0]
        columns, rows, _, threads, _, _, shared_bytes = config.sizes
        is_early = bool(config.count) and config.attributes[:3] == [6, 0, 1]
        kernel = Kernel(function, threads, shared_bytes, is_early)
        return self._run(kernel, (columns, rows), config.stream, pointers[0])

    def _run(self, kernel, grid, stream, address):
        if self.failures and (status := self.failures.pop(0)):
            return status
        source, entry = self._kernels[kernel.function - 1]
        record = source.name
        layout = arguments.layout(record)
        values = layout.unpack(ctypes.string_at(address, layout.size))
        fields = dict(zip((each.name for each in arguments.members(record)), values, strict=True))
        written = _WRITTEN[source.name.partition("/")[2]].split()
        written += ["statistics"] * (entry.startswith("affine") and "-DTRAINING=0" in source.flags)
        seen = dict(fields, identity=bool(fields.get("identity")))
        for name, _, code in arguments.members(record):
            if code == "P" and fields[name] and name not in _NOT_MEMORY:
                is_read = name not in written and (name != "partials" or "column_sums" in entry)
                seen[name] = ctypes.string_at(fields[name], 1) if is_read else "given"
        summary = source, entry, kernel[1:], grid, stream, seen
        digest = hashlib.sha256(repr(summary).encode()).digest()
        for name, byte in zip(written, digest, strict=False):
            if fields[name]:
                ctypes.memset(fields[name], byte & 1 if name == "mask" else byte, 1)
        self.launches.append((entry, fields, summary))
        return 0


class RecordingExchange(Exchange):
    """With `is_direct`, the C++ interpreter calls its stand-in for NCCL."""

    def __init__(self, driver, is_direct):
        self._log, self.status, self.word, self.slots = driver.launches, 0, c_uint64(), {}
        self.bits, self.job, self.device, self._group = 0, None, -1, lambda: dist.group.WORLD
        signature = CFUNCTYPE(c_int, *[c_uint64] * 2, c_size_t, c_int, c_int, *[c_uint64] * 2)
        self._callback, self._driver = signature(self._in_c), driver
        self.communicator = mock.Mock(return_value=COMMUNICATOR)
        if is_direct:
            word = ctypes.addressof(self.word)
            self.direct = _address(self._callback), self.communicator, self.slots, word

    def _note(self, *event):
        self._log.append((event[0], {}, event))

    def slot(self):
        return TICKET

    def _in_c(self, source, target, count, dtype, op, communicator, stream):
        is_right = (source, dtype, op, communicator) == (target, 8, 0, COMMUNICATOR)
        self._note("all_reduce", ctypes.string_at(source, 1), count * is_right, stream)
        return self.status

    def all_reduce(self, sums, direction, identity):
        at, stream = sums.data_ptr(), self._driver.current_stream
        if status := self._in_c(at, at, sums.numel(), 8, 0, COMMUNICATOR, stream):
            self.finish(status)
        return sums

    def finish(self, status):
        raise RuntimeError(f"NCCL error {status}")

    def without_input_gradient(self, identity):
        return self, identity | mismatch.NEEDS

    def abandon(self):
        self._note("abandoned")


@functools.cache
def _built():
    built = loader.Loader()
    assert built.load(may_build=True), built.obstacle
    return built.module


@contextlib.contextmanager
def interpreter(name):
    """Inside, "python" or "native" runs all programs, and no plan is known at first."""
    module = _built() if name == "native" else None
    with mock.patch.multiple(loader.process, module=module, has_started=True):
        plan.cache.clear()
        try:
            yield
        finally:
            plan.cache.clear()


@contextlib.contextmanager
def recording(name):
    """The same, with CPU tensors in the place of a GPU's. Gives the driver."""
    driver = RecordingDriver()
    with (
        interpreter(name),
        mock.patch.object(plan, "driver_for", lambda _: driver),
        mock.patch.object(launches, "lost_channel", lambda: _LOST_CHANNEL),
        mock.patch.object(mismatch, "addresses", lambda _: ALARM),
    ):
        yield driver

"""Loads compiled kernels and launches them with raw pointers, on torch's device and stream."""

import ctypes
import functools
import struct
import threading
from typing import Any

import torch

from ._cupy import driver, runtime
from .compiler import Program, cubin

_INVALID_CONTEXT = 201
_MAX_ARGUMENT_BYTES = 512


class Fields(struct.Struct):
    """The layout of a kernel's struct, from "name:code" pairs with `struct`'s format codes."""

    def __init__(self, fields: str) -> None:
        self.codes = dict(field.split(":") for field in fields.split())
        super().__init__("@" + "".join(self.codes.values()))


class _ThreadArguments(threading.local):
    """Per thread, because a launch releases the GIL before the driver has copied its arguments."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
        self.memory = memoryview(buffer), ctypes.addressof(self._pointers)


_arguments = _ThreadArguments()
_launch = driver.launchKernel


@functools.cache
def multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def shared_memory(device: int) -> int:
    """Bytes per multiprocessor."""
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor


def load(program: Program, device: int) -> int:
    """Loads a new copy of the program on `device`, the current one. It is never unloaded."""
    major, minor = torch.cuda.get_device_capability(device)
    code = cubin(program, 10 * major + minor)
    runtime.setDevice(device)
    return driver.moduleLoadData(code)


_load_once = functools.cache(load)


class Kernel:
    def __init__(
        self,
        program: Program,
        entry: str,
        fields: Fields,
        threads: int,
        device: int,
        shared_bytes: int = 0,
    ) -> None:
        self._function = driver.moduleGetFunction(_load_once(program, device), f"syncnorm_{entry}")
        if shared_bytes:
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(self._function, attribute, shared_bytes)
        self._pack = fields.pack_into
        self._threads, self._shared_bytes = threads, shared_bytes
        self._device = device

    def launch(self, columns: int, rows: int, stream: int, *values: Any) -> None:
        """Starts a grid of columns × rows blocks. `values` are the fields of its struct."""
        buffer, pointers = _arguments.memory
        self._pack(buffer, 0, *values)
        function, threads, shared = self._function, self._threads, self._shared_bytes
        try:
            _launch(function, columns, rows, 1, threads, 1, 1, shared, stream, pointers, 0)
        except driver.CUDADriverError as error:
            if error.status != _INVALID_CONTEXT:
                raise
            runtime.setDevice(self._device)  # A new thread, such as autograd's, has no context yet.
            _launch(function, columns, rows, 1, threads, 1, 1, shared, stream, pointers, 0)


class OnDevice:
    """Calls a launcher's methods with its device current, for when another one is."""

    def __init__(self, launcher: Any, device: int) -> None:
        self._launcher = launcher
        self._device = device

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            with torch.cuda.device(self._device):
                return getattr(self._launcher, name)(*arguments)

        return call

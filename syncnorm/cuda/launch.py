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


def load(program: Program, device: int) -> int:
    """Loads a new copy of the program on `device`, the current one. It is never unloaded."""
    major, minor = torch.cuda.get_device_capability(device)
    code = cubin(program, 10 * major + minor)
    runtime.setDevice(device)
    return driver.moduleLoadData(code)


_load_once = functools.cache(load)


class Kernel:
    def __init__(
        self, program: Program, entry: str, fields: Fields, threads: int, device: int
    ) -> None:
        self._function = driver.moduleGetFunction(_load_once(program, device), f"syncnorm_{entry}")
        self._pack = fields.pack_into
        self._threads = threads
        self._device = device

    def launch(self, columns: int, rows: int, stream: int, *values: Any) -> None:
        """Starts a grid of columns × rows blocks. `values` are the fields of its struct."""
        buffer, pointers = _arguments.memory
        self._pack(buffer, 0, *values)
        try:
            _launch(self._function, columns, rows, 1, self._threads, 1, 1, 0, stream, pointers, 0)
        except driver.CUDADriverError as error:
            if error.status != _INVALID_CONTEXT:
                raise
            runtime.setDevice(self._device)  # A new thread, such as autograd's, has no context yet.
            _launch(self._function, columns, rows, 1, self._threads, 1, 1, 0, stream, pointers, 0)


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

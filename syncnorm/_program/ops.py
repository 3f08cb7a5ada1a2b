"""The data of a program. `_native/interpreter.cpp` reads the same records, by position.

A program works on numbered slots, each of which holds a tensor, an address or nothing. Its
arguments fill the first ones.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .._gate import Form

SLOTS = 28
# The last four hold the address of the watchdog's ticket, the layer's identity, and
# the two addresses of the last `Scratch`.
TICKET, IDENTITY, COUNTERS, PARTIALS = range(SLOTS - 4, SLOTS)


class Kernel(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    is_early: bool  # It may start before the one ahead has ended: see kernels/common/launch.cuh.


class Alloc(NamedTuple):
    slot: int
    form: Form


class Scratch(NamedTuple):
    """Zeroed counters, and this much room for partial sums."""

    bytes: int


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    arguments: bytes  # The kernel's struct, in whole 8-byte words.
    pointers: bytes  # Pairs, by rising word: a word, and the slot whose address is added to it.


class AllReduce(NamedTuple):
    """In place, and only if the call has an exchange."""

    slot: int
    direction: int


class CallPython(NamedTuple):
    """`function(exchange, *tensors)`, whose result may fill a slot."""

    function: Callable[..., Tensor | None]
    arguments: tuple[int, ...]
    result: int | None


Op = Alloc | Scratch | Launch | AllReduce | CallPython


class Program(NamedTuple):
    ops: tuple[Op, ...]
    results: tuple[int | None, ...]
    written: tuple[int, ...]  # Arguments that it changes, as far as autograd must know.


class Guards(NamedTuple):
    """What the first arguments of a program must be, if they have not passed the gate."""

    forms: tuple[Form | None, ...]  # None for one that must be absent.
    aligned: tuple[int, ...] = ()  # Those that must start on a multiple of 16 bytes.


class Driver(Hashable, Protocol):
    """One device, as the interpreters see it."""

    device: Any

    def stream(self) -> int: ...

    def empty(self, shape: Any, strides: Any, dtype: Any, /) -> Tensor: ...

    def scratch(self, stream: int, size: int) -> tuple[int, int | Tensor, int]:
        """The counters, the partial sums, and the largest size for which both hold for all of
        this stream's later calls outside a capture."""

    def launch(self, kernel: Kernel, grid: tuple[int, int], stream: int, fields: bytes) -> None:
        """`fields` is the kernel's struct."""

    def recover(self, status: int) -> None:
        """After a launch has failed: raises, unless it can be tried again."""

    def functions(self) -> tuple[int, int, int]:
        """The addresses of `cuLaunchKernelEx`, `cuStreamIsCapturing` and
        `aoti_torch_get_current_cuda_stream`."""

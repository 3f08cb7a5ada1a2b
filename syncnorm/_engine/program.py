"""A call as data: a program of allocations, launches and all-reduces.

It works on numbered slots, each of which holds a tensor, an address or nothing. Its arguments fill
the first ones. `native/interpreter.h` reads the same records, by position.
"""

import itertools
import struct
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from .._cuda.arguments import layout, members
from .._cuda.gpu import Kernel
from .norm import Form, Spec

SLOTS = 28
# The last four hold the address of the watchdog's ticket, the layer's identity, and
# the two addresses of the last `Scratch`.
TICKET, IDENTITY, COUNTERS, PARTIALS = range(SLOTS - 4, SLOTS)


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
    """`function(identity, *tensors)`."""

    function: Callable[..., Any]
    arguments: tuple[int, ...]


Op = Alloc | Scratch | Launch | AllReduce | CallPython


class Program(NamedTuple):
    ops: tuple[Op, ...]
    results: tuple[int | None, ...]
    written: tuple[int, ...]  # Arguments that it changes, as far as autograd must know.


class Slot(NamedTuple):
    """Stands for a tensor or an address while a program is built."""

    number: int
    offset: int = 0  # Bytes that a launch adds to the address.


class Builder:
    """Builds the programs of one kind of call. Their sizes stay open, so that a new size is cheap:
    each op is a function of a `Sized`."""

    def __init__(self, kind: Spec, driver: Any, work: Any, is_aligned: bool) -> None:
        self.kind, self.driver, self.is_aligned = kind, driver, is_aligned
        self.is_whole = work.step is None
        self.needs, self.gaps = work.needs, work.gaps  # See `Work`.
        self.makers: list[Callable[[Sized], Op | None]] = []
        self.written: list[int] = []
        self.results: tuple[int | None, ...] = ()
        self._numbers = itertools.count()

    def program(self, sized: "Sized") -> Program:
        ops = filter(None, [make(sized) for make in self.makers])
        return Program((*ops,), self.results, (*self.written,))

    def slot(self) -> Slot:
        slot = Slot(next(self._numbers))
        assert slot.number < TICKET
        return slot

    def add(self, op: Op) -> None:
        self.makers.append(lambda _: op)

    def alloc(self, form: Callable[["Sized"], Any]) -> Slot:
        slot = self.slot()
        self.makers.append(lambda sized: Alloc(slot.number, form(sized)))
        return slot

    def call_python(self, function: Callable[..., Any], *slots: Slot) -> None:
        self.add(CallPython(function, tuple(slot.number for slot in slots)))

    def launch(self, source: str, fields: Mapping[str, Any], rest: Callable[[Any], Any]) -> None:
        """The struct of that source takes those of `fields` that it has. Given the norm's sizes,
        `rest` gives the kernel, the grid and the other fields in their order, or None."""
        names, pack, pointers = [each.name for each in members(source)], layout(source).pack, b""
        known = {name: fields[name] or 0 for name in names if name in fields}
        for index, name in enumerate(names):
            if isinstance(slot := known.get(name), Slot):
                end = struct.calcsize("".join(each.code for each in members(source)[: index + 1]))
                known[name], pointers = slot.offset, pointers + bytes([end // 8 - 1, slot.number])
        order = [*known, *(name for name in names if name not in known)]
        arrange, values = itemgetter(*map(order.index, names)), (*known.values(),)

        def make(sized: Sized) -> Launch | None:
            found = rest(sized.sizes)
            return found and Launch(found[0], found[1], pack(*arrange(values + found[2])), pointers)

        self.makers.append(make)


class Sized(NamedTuple):
    """What the programs of a spec need beyond its kind."""

    spec: Spec
    forms: dict[str, Any]  # By name.
    sizes: Any  # On a GPU, the norm's own: its tilings.


def form_of(name: str) -> Callable[[Sized], Any]:
    """A gradient has the form of its tensor."""
    key = name.removeprefix("grad_")
    return lambda sized: sized.forms[key]

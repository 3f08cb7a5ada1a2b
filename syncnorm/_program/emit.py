"""Builds a template: a program whose sizes are still open, so that a new size is cheap.

All that depends on sizes is given as a function of one object, which is each norm's own.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._gate import Form
from .ops import TICKET, Alloc, AllReduce, CallPython, Op, Program, Scratch


class Slot(NamedTuple):
    """Stands for a tensor or an address while a program is emitted."""

    number: int
    offset: int = 0  # Bytes that a launch adds to the address.


class Template(NamedTuple):
    makers: tuple[Callable[[Any], Op | None], ...]
    results: tuple[int | None, ...]
    written: tuple[int, ...]

    def program(self, sizes: Any) -> Program:
        ops = [make(sizes) for make in self.makers]
        return Program(tuple(op for op in ops if op is not None), self.results, self.written)


class Builder:
    def __init__(self) -> None:
        self._makers: list[Callable[[Any], Op | None]] = []
        self._written: list[int] = []
        self._count = 0

    def slots(self, count: int) -> list[Any]:
        """The first that are asked for are the program's arguments."""
        self._count += count
        assert self._count <= TICKET
        return [*map(Slot, range(self._count - count, self._count))]

    def add(self, make: Callable[[Any], Op | None]) -> None:
        """An op for each size, or None."""
        self._makers.append(make)

    def alloc(self, form: Callable[[Any], Form | None]) -> Any:
        (slot,) = self.slots(1)
        self.add(lambda sizes: (made := form(sizes)) and Alloc(slot.number, made))
        return slot

    def scratch(self, size: Callable[[Any], int]) -> None:
        self.add(lambda sizes: Scratch(room) if (room := size(sizes)) else None)

    def all_reduce(self, slot: Any, direction: int) -> None:
        op = AllReduce(slot.number, direction)
        self.add(lambda _: op)

    def call_python(self, function: Callable[..., Any], *slots: Any, result: Any = None) -> None:
        op = CallPython(function, tuple(slot.number for slot in slots), result and result.number)
        self.add(lambda _: op)

    def writes(self, slot: Any) -> None:
        self._written.append(slot.number)

    def template(self, results: Iterable[Any]) -> Template:
        numbers = tuple(None if slot is None else slot.number for slot in results)
        return Template(tuple(self._makers), numbers, tuple(self._written))

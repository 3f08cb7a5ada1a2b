"""A kernel's struct as a record: a NamedTuple whose fields have the types below."""

import functools
import struct
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, get_type_hints

from ..._program.emit import Slot
from ..._program.ops import Kernel, Launch

# The codes are `struct`'s.
Pointer = Annotated[Slot | int | None, "P"]
Int32 = Annotated[int, "i"]
UInt32 = Annotated[int, "I"]
Int64 = Annotated[int, "q"]
Double = Annotated[float, "d"]


class Member(NamedTuple):
    name: str
    path: str  # As C++ spells it, such as "norm.weight".
    code: str
    offset: int


@functools.cache
def members(record: Any) -> tuple[Member, ...]:
    """A second annotation names the inner struct that a field belongs to."""
    found, codes = [], "@"
    for name, hint in get_type_hints(record, include_extras=True).items():
        code, *inner = hint.__metadata__
        codes += code
        offset = struct.calcsize(codes) - struct.calcsize(code)
        found.append(Member(name, ".".join([*inner, name]), code, offset))
    return tuple(found)


@functools.cache
def layout(record: Any) -> struct.Struct:
    return struct.Struct("@" + "".join(member.code for member in members(record)))


def pack(record: NamedTuple) -> bytes:
    return layout(type(record)).pack(*record)


class Draft:
    """A kernel's struct, but for the fields that depend on sizes. Its pointers may be slots."""

    def __init__(self, record: Any, fields: Mapping[str, Any]) -> None:
        self._open = {m.name: m for m in members(record) if m.name not in fields}
        self._bytes = bytearray(layout(record).size)
        pointers: list[int] = []
        for member in members(record):
            value = fields.get(member.name)
            if isinstance(value, Slot):
                pointers += member.offset // 8, value.number
                value = value.offset
            if value is not None:
                struct.pack_into(member.code, self._bytes, member.offset, value)
        self._pointers = bytes(pointers)
        assert len(fields) + len(self._open) == len(members(record)), "it names an unknown field"

    def launch(self, kernel: Kernel, grid: tuple[int, int], **rest: Any) -> Launch:
        arguments = self._bytes.copy()
        for name, (_, _, code, offset) in self._open.items():
            struct.pack_into(code, arguments, offset, rest[name])
        return Launch(kernel, grid, bytes(arguments), self._pointers)

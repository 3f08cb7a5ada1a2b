"""A kernel's struct as a record: a NamedTuple whose fields have the types below."""

import functools
import struct
from typing import Annotated, Any, NamedTuple, get_type_hints

from torch import Tensor

# The codes are `struct`'s.
Pointer = Annotated[int, "P"]
Int32 = Annotated[int, "i"]
UInt32 = Annotated[int, "I"]
Int64 = Annotated[int, "q"]
Double = Annotated[float, "d"]


class Member(NamedTuple):
    path: str  # As C++ spells it, such as "layer.weight".
    code: str


@functools.cache
def members(record: Any) -> tuple[Member, ...]:
    """A second annotation names the inner struct that a field belongs to."""
    found = []
    for name, hint in get_type_hints(record, include_extras=True).items():
        code, *inner = hint.__metadata__
        found.append(Member(".".join([*inner, name]), code))
    return tuple(found)


@functools.cache
def layout(record: Any) -> struct.Struct:
    return struct.Struct("@" + "".join(member.code for member in members(record)))


def address(tensor: Tensor | None) -> int:
    """Of a tensor that has passed the gate, or that a step has made. None is a null pointer."""
    return 0 if tensor is None else tensor.data_ptr()

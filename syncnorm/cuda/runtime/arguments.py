"""A kernel's struct as a record: a NamedTuple whose fields have the types below."""

import functools
import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

from torch import Tensor

# The codes are `struct`'s.
Data = Annotated[Tensor | None, "P"]  # One that has passed the gate, or that a step has made.
Pointer = Annotated[int, "P"]
Int32 = Annotated[int, "i"]
UInt32 = Annotated[int, "I"]
Int64 = Annotated[int, "q"]
Double = Annotated[float, "d"]


class Member(NamedTuple):
    name: str
    path: str  # As C++ spells it, such as "layer.weight".
    code: str
    is_tensor: bool


@functools.cache
def members(record: Any) -> tuple[Member, ...]:
    """A second annotation names the inner struct that a field belongs to."""
    found = []
    for name, hint in get_type_hints(record, include_extras=True).items():
        code, *inner = hint.__metadata__
        found.append(Member(name, ".".join([*inner, name]), code, hint.__origin__ == Tensor | None))
    return tuple(found)


@functools.cache
def layout(record: Any) -> struct.Struct:
    return struct.Struct("@" + "".join(member.code for member in members(record)))


@functools.cache
def binder(record: Any, fixed: frozenset[str]) -> Callable[..., Callable[..., None]]:
    """`bind(start, **fixed)` gives `launch(stream, **others)`, which calls `start(stream, struct)`.

    It is generated, as a NamedTuple's constructor is. Making a record at each launch, and calling a
    function for each address, took an eighth of a layer's host time.
    """
    fields = members(record)
    others = ", ".join(field.name for field in fields if field.name not in fixed)
    values = ", ".join(
        f"0 if {f.name} is None else {f.name}.data_ptr()" if f.is_tensor else f.name for f in fields
    )
    names = {"pack": layout(record).pack}
    exec(
        f"def bind(start, {', '.join(fixed)}):\n"
        f"    def launch_{record.__name__}(stream, *, {others}):\n"
        f"        start(stream, pack({values}))\n"
        f"    return launch_{record.__name__}",
        names,
    )
    return names["bind"]  # type: ignore[return-value]

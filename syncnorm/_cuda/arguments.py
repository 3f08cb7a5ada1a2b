"""Reads the struct that a kernel takes from its source, so that it is declared only there.

Each struct starts with its fields, one to a line. The tests check every offset with NVRTC.
"""

import functools
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .compiler import KERNELS

_CODES = {"int": "i", "unsigned": "I", "int64": "q", "uint64": "Q", "double": "d"}  # `struct`'s.


class Member(NamedTuple):
    name: str  # Those of an inner struct go by their own.
    path: str  # As C++ spells it, such as "norm.weight".
    code: str


def _fields(name: str, text: str) -> Iterator[Member]:
    (body,) = re.findall(rf"^struct {name} {{\n((?:  .*\n)+)", text, re.MULTILINE)
    for line in body.splitlines():
        ((kind, field, count),) = re.findall(r"^  (\S.*?) (\w+)(?:\[(\d+)\])?;", line)
        if code := "P" if kind.endswith("*") else _CODES.get(kind):
            yield Member(field, field, count + code)
        else:
            yield from (m._replace(path=f"{field}.{m.path}") for m in _fields(kind, text))


@functools.cache
def members(source: str) -> tuple[Member, ...]:
    """Of the `Arguments` in that file of kernels/, such as "batch_norm/affine"."""
    files = KERNELS / f"{source}.cu", *KERNELS.rglob("*.cuh")
    return (*_fields("Arguments", "".join(file.read_text("utf-8") for file in files)),)


@functools.cache
def layout(source: str) -> struct.Struct:
    return struct.Struct("@" + "".join(member.code for member in members(source)))

"""Reads bytecode for anything beyond its arguments that a function could depend on or change."""

import dis
import functools
import math
import operator
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import get_overridable_functions

# Not isinstance, type or hasattr: on a traced value they answer for the stand-in.
_PURE_BUILTINS = (
    abs, dict, enumerate, float, getattr, int, iter, len, list, max, min, next, range, reversed,
    slice, str, sum, super, tuple, zip,
)  # fmt: skip
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
_MISSING = object()


def is_torch_code(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == "torch"


@functools.cache
def _torch_ops() -> frozenset[Any]:
    return frozenset(op for ops in get_overridable_functions().values() for op in ops)


def _is_pure(value: object) -> bool:
    if isinstance(value, (torch.dtype, torch.memory_format)):
        return True
    if isinstance(value, type) and issubclass(value, (nn.Module, Exception)):
        return True
    if not callable(value):
        return False
    home = getattr(value, "__module__", None)
    if isinstance(value, FunctionType) and not is_torch_code(home):
        return True  # It is read in its turn, if it runs.
    if home in (math.__name__, operator.add.__module__):
        return True
    return any(value is pure for pure in _PURE_BUILTINS) or value in _torch_ops()


def _outside_values(frame: FrameType) -> Iterator[tuple[str, object]]:
    """The globals and closure variables that the code names, followed through Python modules."""
    code = frame.f_code
    is_inner = code.co_name.startswith("<") and code.co_name != "<lambda>"  # A comprehension.
    name, value = "", _MISSING
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, (ModuleType, type)):
            name, value = f"{name}.{argument}", getattr(value, argument, None)
            continue
        if value is not _MISSING:
            yield name, value
        name, value = argument, _MISSING
        if operation == "LOAD_GLOBAL":
            value = frame.f_globals.get(argument, frame.f_builtins.get(argument))
        elif operation == "LOAD_DEREF" and argument in code.co_freevars and not is_inner:
            value = frame.f_locals.get(argument)


def impurity(frame: FrameType) -> str | None:
    """Why tracing the function that `frame` is about to run could change what it does."""
    code = frame.f_code
    for instruction in dis.get_instructions(code):
        is_nonlocal = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        if instruction.opname in _WRITES or is_nonlocal:
            return f"{code.co_name} assigns to {instruction.argval}"
    for name, value in _outside_values(frame):
        if not _is_pure(value):
            return f"{code.co_name} uses {name}, which tracing would freeze"
    return None

"""Registers a step as a custom op, which torch.compile puts in its graph as it is.

`torch.library.custom_op` would add Python wrappers for autograd that take longer than the step.
These ops need none: they run only inside an autograd.Function.
"""

import ast
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .private import Function, count_dispatch_modes, getter

_Record = TypeVar("_Record")

_library = torch.library.Library("syncnorm", "FRAGMENT")
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
_is_profiled = getter("_C._autograd._profiler_enabled", bool, lambda: True)


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], mark: int = 0
) -> Any:
    """The op `syncnorm::name`. `mark`, unless 0, is the place of an argument that is None in all
    calls but those of Inductor's graphs."""
    _library.define(name + schema, tags=_TAGS)
    op = getattr(torch.ops.syncnorm, name).default
    if mark and hasattr(op, "_op"):
        op._op = _past_the_dispatcher(op._op, run, mark)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"syncnorm::{name}", fake, lib=_library)
    return op


def _past_the_dispatcher(dispatch: Function, run: Function, mark: int) -> Function:
    """Inductor's code has only plain tensors. So unless a mode or a profiler watches, the
    dispatcher would do nothing but convert each argument twice, in a fifth of the op's time."""

    def call(*arguments: Any, **named: Any) -> Any:
        is_compiled = not named and arguments[mark] is not None and type(arguments[0]) is Tensor
        if is_compiled and not (count_dispatch_modes() or _is_profiled()):
            return run(*arguments)
        return dispatch(*arguments, **named)

    return call


def optional_tensors(names: Iterable[str], mutated: Sequence[str] = ()) -> str:
    """The part of a schema for a record of tensors."""
    return ", ".join(
        f"Tensor(a{i}!)? {name}" if name in mutated else f"Tensor? {name}"
        for i, name in enumerate(names)
    )


def present(results: Iterable[Tensor | None]) -> list[Tensor]:
    """An op cannot return None, so it returns a list of the results that exist."""
    return [result for result in results if result is not None]


def spread(results: Sequence[Any], exists: Iterable[bool]) -> list[Any]:
    """Undoes `present`."""
    remaining = iter(results)
    return [next(remaining) if is_there else None for is_there in exists]


def encode(record: Iterable[Any]) -> str:
    """A record of constants as one argument, which is quicker to pass than a dozen."""
    return repr(tuple(map(_constant, record)))


def _constant(value: Any) -> Any:
    """A symbolic number is fixed at its value, and numpy's become Python's. A dtype becomes a
    list with its name."""
    if isinstance(value, torch.dtype):
        return [str(value).removeprefix("torch.")]
    return value if value is None or type(value) in (bool, int, str) else float(value)


def decoder(record: Callable[..., _Record]) -> Callable[[str], _Record]:
    @functools.lru_cache(1024)
    def decode(text: str) -> _Record:
        values = ast.literal_eval(text)
        return record(*(getattr(torch, *v) if isinstance(v, list) else v for v in values))

    return decode

"""Registers a custom op, which torch.compile puts in its graph as it is.

`torch.library.custom_op` would add Python wrappers for autograd that take longer than the step.
These ops need none: they run only inside an autograd.Function.
"""

import ast
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .tracing import count_dispatch_modes, is_profiled

_library = torch.library.Library("syncnorm", "FRAGMENT")
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], mark: int = 0
) -> Any:
    """The op `syncnorm::name`. `mark`, unless 0, is the place of an argument that is None in all
    calls but those of compiled graphs. If `_op` goes, those too go through the dispatcher."""

    def past_the_dispatcher(*arguments: Any, **named: Any) -> Any:
        """Inductor's code has only plain tensors. So unless a mode or a profiler watches, the
        dispatcher would only convert each argument twice, in a fifth of the op's time."""
        is_compiled = not named and arguments[mark] is not None and type(arguments[0]) is Tensor
        if is_compiled and not (count_dispatch_modes() or is_profiled()):
            return run(*arguments)
        return dispatch(*arguments, **named)

    _library.define(name + schema, tags=_TAGS)
    op = getattr(torch.ops.syncnorm, name).default
    if mark and hasattr(op, "_op"):
        dispatch, op._op = op._op, past_the_dispatcher
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"syncnorm::{name}", lambda *given: fake(*given), lib=_library)
    return op


def encode(constants: tuple[Any, ...]) -> str:
    """Nested tuples of constants as one argument, which is quicker to pass than a dozen. A symbolic
    number is fixed at its value, numpy's become Python's, and a dtype a list with its name."""

    def literal(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(literal, value))
        if isinstance(value, torch.dtype):
            return [str(value).removeprefix("torch.")]
        return value if value is None or type(value) in (bool, int, str) else float(value)

    return repr(literal(constants))


def decode(text: str) -> tuple[Any, ...]:
    def constant(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(constant, value))
        return getattr(torch, *value) if isinstance(value, list) else value

    return constant(ast.literal_eval(text))

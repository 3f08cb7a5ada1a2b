"""Who is watching a call. Tracers cannot see raw kernel launches, so each gets another route."""

import enum
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import assume_constant_result, is_dynamo_compiling, is_exporting
from torch.fx import Proxy

from . import tensors
from .private import count_dispatch_modes, graph_task, is_jit_tracing, under_functorch


class Route(enum.Enum):
    EAGER = enum.auto()  # The kernels, or on the CPU their twin, called directly.
    CUSTOM_OPS = enum.auto()  # The same behind ops, for torch.compile and dispatch modes.
    TORCH_OPS = enum.auto()  # torch's own ops, for a graph that must run without syncnorm.
    FORMULAS = enum.auto()  # torch's own ops, for what the kernels cannot express.


@assume_constant_result
def is_really_exporting() -> bool:
    """Called for real, not traced: Dynamo in torch 2.11 takes is_exporting() to be always true."""
    return is_exporting()


def is_unwatched() -> bool:
    """Whether plain tensors take the eager route. It is `route` for a whole model."""
    return not (
        count_dispatch_modes()
        or is_exporting()
        or is_jit_tracing()
        or under_functorch()
        or tensors.may_have_tangents()
    )


def is_plain_pass() -> bool:
    """Whether this is neither a checkpoint's second pass nor forward-mode AD. All else that
    `route` looks for shows in the dispatch keys, which the gate's guards compare."""
    return graph_task() == -1 and getattr(forward_ad, "_current_level", 0) == -1


def needs_torch_ops(input: object) -> bool:
    """Whether export, jit.trace or fx is recording."""
    if is_dynamo_compiling():
        return is_really_exporting()
    return is_exporting() or is_jit_tracing() or isinstance(input, Proxy)


def route(values: Sequence[Any]) -> Route:
    """For a call with these tensors, the input first. They have not been checked yet."""
    input = values[0]
    if needs_torch_ops(input):
        return Route.TORCH_OPS
    if under_functorch() or tensors.has_tangent(values) or any(map(tensors.is_dtensor, values)):
        return Route.FORMULAS
    is_wrapped = any(tensors.is_wrapper(v) and not tensors.is_pending(v) for v in values)
    if is_wrapped or count_dispatch_modes() or (isinstance(input, Tensor) and input.is_meta):
        return Route.CUSTOM_OPS
    return Route.EAGER

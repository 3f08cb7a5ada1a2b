"""Who is watching a call. Tracers cannot see raw kernel launches, so each gets another route."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy

from . import tensors
from .autograd import graph_task, in_custom_forward
from .private import count_dispatch_modes, getter, is_jit_tracing, private, under_functorch

DEFAULT_DEVICE = "torch.utils._device"  # The home of the mode that `torch.device` enters.

_Function = TypeVar("_Function", bound=Callable[..., Any])
_count_function_modes = getter("_C._len_torch_function_stack", int, lambda: 1)
# In doubt, these say that there is a mode.
_function_modes = getter("overrides._get_current_function_mode_stack", list, lambda: [None])
_without_dispatch_modes = private("_C._DisableTorchDispatch", contextlib.nullcontext, callable)
_without_function_modes = private("_C.DisableTorchFunction", contextlib.nullcontext, callable)


class Route(enum.Enum):
    EAGER = enum.auto()  # The kernels, or on the CPU their twin, called directly.
    CUSTOM_OPS = enum.auto()  # The same behind ops, for torch.compile and dispatch modes.
    TORCH_OPS = enum.auto()  # torch's own ops, for a graph that must run without syncnorm.
    FORMULAS = enum.auto()  # torch's own ops, for what the kernels cannot express.


def run_while_tracing(function: _Function) -> _Function:
    """Has Dynamo call the function, not trace it. `torch.compiler.assume_constant_result` does the
    same, but imports Dynamo, which takes a second and reads the script's variables too early."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_really_exporting() -> bool:
    """Called for real, not traced: Dynamo in torch 2.11 takes is_exporting() to be always true."""
    return is_exporting()


def is_profiled() -> bool:
    """Whether torch's profiler is on. If torch no longer says so, layers have no label there."""
    return getattr(profiler, "_is_profiler_enabled", False)


def label(layer_name: str | None) -> contextlib.AbstractContextManager[Any]:
    """For a layer's forward in the profiler, which links its backward to that."""
    return profiler.record_function(f"syncnorm: {layer_name or 'batch norm'}")


def is_unwatched() -> bool:
    """Whether plain tensors take the eager route. It is `route` for a whole model."""
    return not (count_dispatch_modes() or is_exporting() or is_jit_tracing() or is_transformed())


def has_function_modes() -> bool:
    """Whether a `TorchFunctionMode` sees this thread's calls, besides that of a default device."""
    return bool(_count_function_modes()) and any(
        type(mode).__module__ != DEFAULT_DEVICE for mode in _function_modes()
    )


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Inside, no mode sees an op. Selective checkpointing would expect it again in backward."""
    with _without_function_modes(), _without_dispatch_modes():
        yield


def is_transformed() -> bool:
    return under_functorch() or tensors.may_have_tangents()


def is_plain_call() -> bool:
    """Whether there is no dispatch mode and no forward-mode AD. All else that `route` looks for
    shows in the dispatch keys that the gate's guards compare."""
    return not (count_dispatch_modes() or tensors.may_have_tangents())


def is_plain_pass() -> bool:
    """Whether this is a plain call, and neither pass of a reentrant checkpoint."""
    return graph_task() == -1 and is_plain_call() and (is_grad_enabled() or not in_custom_forward())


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

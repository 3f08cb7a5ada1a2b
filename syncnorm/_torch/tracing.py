"""Who is watching a call. Tracers cannot see raw kernel launches, so each gets another route."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy
from torch.jit import is_tracing

from . import tensors
from .modules import has_hooks
from .private import getter, private

DEFAULT_DEVICE = "torch.utils._device"  # The home of the mode that `torch.device` enters.

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Without these two, the gate refuses the tensors that they bring.
count_dispatch_modes = getter("_C._len_torch_dispatch_stack", int, lambda: 0)
_under_functorch = getter("_C._are_functorch_transforms_active", bool, lambda: False)
# Whether torch's profiler is on. If torch no longer says so, layers have no label there.
is_profiled = functools.partial(getattr, profiler, "_is_profiler_enabled", False)
_count_function_modes = getter("_C._len_torch_function_stack", int, lambda: 1)
# In doubt, these say that there is a mode.
_function_modes = getter("overrides._get_current_function_mode_stack", list, lambda: [None])
_without_dispatch_modes = private("_C._DisableTorchDispatch", contextlib.nullcontext, callable)
_without_function_modes = private("_C.DisableTorchFunction", contextlib.nullcontext, callable)


def run_while_tracing(function: _Function) -> _Function:
    """Has Dynamo call the function, not trace it. `torch.compiler.assume_constant_result` does the
    same, but imports Dynamo, which takes a second and reads the script's variables too early."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_really_exporting() -> bool:
    """Called for real, not traced: Dynamo in torch 2.11 takes is_exporting() to be always true."""
    return is_exporting()


def label(layer_name: str | None) -> contextlib.AbstractContextManager[Any]:
    """For a layer's forward in the profiler, which links its backward to that."""
    return profiler.record_function(f"syncnorm: {layer_name or 'batch norm'}")


def is_unwatched() -> bool:
    """Whether the kernels may take plain tensors."""
    return not (count_dispatch_modes() or is_exporting() or is_tracing() or is_transformed())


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
    return _under_functorch() or tensors.dual_level() != -1


def is_recorded(input: object) -> bool:
    """Whether export, jit.trace or fx is recording a graph that must run without syncnorm."""
    if is_dynamo_compiling():
        return is_really_exporting()
    return is_exporting() or is_tracing() or isinstance(input, Proxy)


def needs_formula(values: Sequence[Any]) -> bool:
    """Whether a call with these unchecked tensors is one that the kernels cannot express."""
    is_odd = getattr(values[0], "is_nested", False) or any(map(tensors.is_dtensor, values))
    return is_odd or _under_functorch() or tensors.has_tangent(values)


def needs_custom_ops(values: Sequence[Any]) -> bool:
    """Whether a mode or a tensor's class must see each op, or there are no values."""
    is_wrapped = any(tensors.is_wrapper(v) and not tensors.is_pending(v) for v in values)
    is_meta = isinstance(values[0], Tensor) and values[0].is_meta
    return is_wrapped or is_meta or bool(count_dispatch_modes())


def is_traced_inside_a_model(layer: nn.Module, input: Proxy) -> bool:
    """fx must then record it as a leaf, so that the graph follows train(), eval() and groups."""
    root = getattr(input.tracer, "root", None)
    return root is not None and root is not layer and any(each is layer for each in root.modules())


def record_call(layer: nn.Module, method: Any, function: Any, input: Proxy, **kwargs: Any) -> Any:
    """For use in `method`, a forward that does what `function(layer, ...)` does.

    The tracer has already been through the layer's hooks and any forward around this one. Those
    must not run a second time, so such a layer is not recorded as a call of the module.
    """
    tracer: Any = input.tracer
    if type(layer).forward is method and not has_hooks(layer):
        return tracer.create_proxy("call_module", tracer.path_of_module(layer), (input,), kwargs)
    return tracer.create_proxy("call_function", function, (layer, input), kwargs)

"""Private functions of torch, each tried out before it is trusted, and each with a stand-in."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

Function = Callable[..., Any]


def private(path: str, stand_in: Function, works: Callable[[Function], bool]) -> Function:
    """`torch.<path>`, unless it is gone or fails the trial `works`, as after a new signature."""
    try:
        function = attrgetter(path)(torch)
        return function if works(function) else stand_in
    except Exception:
        return stand_in


def _getter(path: str, kind: type, stand_in: Function) -> Function:
    return private(path, stand_in, lambda function: type(function()) is kind)


is_jit_tracing = _getter("_C._is_tracing", bool, torch.jit.is_tracing)
# These two have no public form. Without them, the gate refuses the tensors that they bring.
count_dispatch_modes = _getter("_C._len_torch_dispatch_stack", int, lambda: 0)
under_functorch = _getter("_C._are_functorch_transforms_active", bool, lambda: False)

graph_task = _getter("_C._current_graph_task_id", int, lambda: 0 if ModuleTracker().is_bw else -1)


def in_backward() -> bool:
    """Whether this thread is inside a backward pass, as when checkpointing runs a forward again."""
    return graph_task() != -1


# Autograd numbers its nodes in the order in which each thread makes them.
next_node_number = _getter("_C._autograd._get_sequence_nr", int, lambda: 0)
_running_node = private("_C._current_autograd_node", lambda: None, lambda get: get() is None)


def running_node_number() -> int | None:
    """The number of the autograd node whose backward this thread is running."""
    try:
        return _running_node()._sequence_nr()
    except (AttributeError, TypeError):
        return None


_has_forward_grad_mode = _getter("_C._is_fwd_grad_enabled", bool, lambda: False)


def in_custom_forward() -> bool:
    """Whether this thread is inside the forward of an `autograd.Function`."""
    return not (_has_forward_grad_mode() or torch.is_grad_enabled())


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return ()
    try:
        memory = tensor.shape, tensor.stride(), tensor.is_neg(), tensor.data_ptr() != 0
    except RuntimeError:  # It is nested, or has no storage.
        return ()
    autocast = torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")
    watchers = count_dispatch_modes(), under_functorch(), is_jit_tracing()
    return memory, autocast, watchers, tensor.dtype, tensor.device, tensor.requires_grad


class _PlainGuard:
    def __init__(self, *tensors: Tensor, **_: None) -> None:
        self._described = [*map(_describe, tensors)]

    def check(self, *tensors: Tensor) -> bool:
        return [*map(_describe, tensors)] == self._described


def _guard(make: Function, *tensors: Tensor) -> Callable[..., bool]:
    return make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _tells_tensors_apart(make: Function) -> bool:
    square = torch.empty(2, 2, device="cpu", dtype=torch.float32)
    check = _guard(make, square)
    with torch.inference_mode(
        not torch.is_inference_mode_enabled()
    ):  # It changes the dispatch keys.
        if check(square):
            return False
    return check(square.clone()) and not any(map(check, (square.T, square[:1], square.double())))


_TensorGuards = private("_C._dynamo.guards.TensorGuards", _PlainGuard, _tells_tensors_apart)


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether other tensors are like these in all but values, under the same modes.

    It is one call into C++, where reading the attributes from Python takes a tenth of a layer's
    time.
    """
    return _guard(_TensorGuards, *tensors)


def _unwrap(function: type[torch.autograd.Function]) -> Function:
    vars(function)["_backward_cls"].apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _can_unwrap(_: object) -> bool:
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    # Without a backward pass, which would start autograd's threads: a process may yet fork.
    with torch.inference_mode(False), torch.enable_grad():
        output = _unwrap(Double)(torch.ones((), device="cpu", requires_grad=True))
    return output.item() == 2 and output.grad_fn.apply(3) == 6


def direct_apply(function: type[torch.autograd.Function]) -> Function:
    """`function.apply` without the Python wrappers of both directions, which serve functorch and
    look the methods up. They take a twentieth of a layer's host time."""
    is_possible = private("_C._FunctionBase", bool, _can_unwrap) is not bool
    return _unwrap(function) if is_possible else function.apply

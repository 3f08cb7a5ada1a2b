"""Private functions of torch, each tried out before it is trusted, and each with a stand-in."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


def private(path: str, stand_in: Function, works: Callable[[Function], bool]) -> Function:
    """`torch.<path>`, unless it is gone or fails the trial `works`, as after a new signature."""
    try:
        function = attrgetter(path)(torch)
        return function if works(function) else stand_in
    except Exception:
        return stand_in


def getter(path: str, kind: type, stand_in: Function) -> Function:
    return private(path, stand_in, lambda function: type(function()) is kind)


is_jit_tracing = getter("_C._is_tracing", bool, torch.jit.is_tracing)
# These two have no public form. Without them, the gate refuses the tensors that they bring.
count_dispatch_modes = getter("_C._len_torch_dispatch_stack", int, lambda: 0)
under_functorch = getter("_C._are_functorch_transforms_active", bool, lambda: False)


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

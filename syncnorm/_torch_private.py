"""Every private torch call that saves host time, each with a public fallback."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker


def _private(path: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return fallback


def _empty_strided_cuda(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# On the current device. It takes plain tuples only, not a torch.Size.
empty_cuda = _private("_C._dynamo.guards._empty_strided_cuda", _empty_strided_cuda)
current_device = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
is_jit_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
# These two have no public form. Without them, torch's own errors take the place of ours.
count_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 0)
under_functorch = _private("_C._are_functorch_transforms_active", lambda: False)

_graph_task = _private("_C._current_graph_task_id", lambda: 0 if ModuleTracker().is_bw else -1)


def in_backward() -> bool:
    """Whether this thread is inside a backward pass, as when checkpointing runs a forward again."""
    return _graph_task() != -1


def _describe(tensors: tuple[Tensor, ...]) -> list[Any]:
    return [torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")] + [
        (t.shape, t.layout is torch.strided and t.stride(), t.dtype, t.device, t.requires_grad)
        for t in tensors
    ]


_TensorGuards = _private("_C._dynamo.guards.TensorGuards", _describe)


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether other tensors are like these in all but values, in the same autocast."""
    if _TensorGuards is _describe:
        described = _describe(tensors)
        return lambda *others: _describe(others) == described
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python wrapper, which only serves functorch.

    Also has the engine call `function.backward` without the wrapper that looks it up.
    """
    if node := vars(function).get("_backward_cls"):
        node.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)

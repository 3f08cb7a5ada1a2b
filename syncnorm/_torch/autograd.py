"""Where a call stands in autograd's work. If a name without a stand-in goes, its use raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled, is_inference_mode_enabled
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint
from torch.utils.module_tracker import ModuleTracker

from .private import Function, getter, private

graph_task = getter("_C._current_graph_task_id", int, lambda: 0 if ModuleTracker().is_bw else -1)


def in_backward() -> bool:
    """Whether this thread is inside a backward pass, as when checkpointing runs a forward again."""
    return graph_task() != -1


class BackwardPass:
    """Lives as long as the backward pass that this thread is running, which holds it."""

    def __init__(self) -> None:
        self._task = graph_task()
        torch.autograd.Variable._execution_engine.queue_callback(self._end)

    def _end(self) -> None:
        pass

    def is_innermost(self) -> bool:
        return graph_task() == self._task


# Autograd numbers its nodes in the order in which each thread makes them.
next_node_number = getter("_C._autograd._get_sequence_nr", int, lambda: 0)
_running_node = private("_C._current_autograd_node", lambda: None, lambda get: get() is None)


def running_node_number() -> int | None:
    """The number of the autograd node whose backward this thread is running."""
    try:
        return _running_node()._sequence_nr()
    except (AttributeError, TypeError):
        return None


_has_forward_grad_mode = getter("_C._is_fwd_grad_enabled", bool, lambda: False)


def in_custom_forward() -> bool:
    """Whether this thread is inside the forward of an `autograd.Function`."""
    return not (is_grad_enabled() or _has_forward_grad_mode() or is_inference_mode_enabled())


def _finds_hooks(find: Function) -> bool:
    with saved_tensors_hooks(id, abs):
        return find(True) == (id, abs)


# The pair in force, or None. In doubt, it says that there is one.
_top_hooks: Callable[[bool], Any] = private(
    "_C._autograd._top_saved_tensors_default_hooks", lambda _: (id, id), _finds_hooks
)


def has_saved_tensor_hooks() -> bool:
    """They hold in both passes of a checkpoint that is not reentrant. It matches the tensors that
    the two save by their order, so both must make the same calls."""
    return _top_hooks(True) is not None


def in_checkpoint() -> bool:
    """Whether this is a pass of torch's own checkpoint that is not reentrant."""
    hooks = _top_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def in_torchs_second_pass() -> bool:
    """Whether torch's own checkpoint, of either kind, is repeating a pass."""
    return in_checkpoint() or isinstance(_running_node(), _CHECKPOINTS[1][0])


def keep_with_running_node(value: object) -> bool:
    """It then lives as long as the node whose backward this thread is running. Returns whether
    this backward pass is the first to keep it there."""
    metadata = getattr(_running_node(), "metadata", {})
    return metadata.setdefault(id(value), (value, graph_task()))[1] == graph_task()


# Each kind of torch's checkpoints keeps the function that it will run again in this attribute.
_CHECKPOINTS: Any = (
    (checkpoint._CheckpointFrame, "recompute_fn"),
    (vars(checkpoint.CheckpointFunction)["_backward_cls"], "run_function"),
)


def wrap_second_passes(wrapper: Any) -> Callable[[], None]:
    """Until the result is called, torch's checkpoints make a `wrapper(function)` in their first
    pass, and run that as their second. Those from before run `wrapper(function, ())`."""

    def attribute(name: str) -> property:
        def get(self: Any) -> Function:
            function = vars(self)[name]
            return function if isinstance(function, wrapper) else wrapper(function, ())

        return property(get, lambda self, function: vars(self).update({name: wrapper(function)}))

    def undo() -> None:
        for cls, name in _CHECKPOINTS:
            if isinstance(vars(cls).get(name), property):
                delattr(cls, name)

    for cls, name in _CHECKPOINTS:
        setattr(cls, name, attribute(name))
    return undo


def record_in_compiled_autograd(
    compiler: Any, backward: Function, tensors: list[Any], count: int
) -> Any:
    """Puts `backward(*tensors)` with its `count` results in the graph, to run eagerly."""

    def opaque_backward(*tensors: Any) -> Any:
        with torch.no_grad():
            return backward(*tensors)

    return compiler.proxy_call(torch.compiler.disable(opaque_backward), (*tensors,), [None] * count)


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

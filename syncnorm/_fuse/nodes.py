"""What a node of Dynamo's graph does, as far as fusion cares. An unknown one may do anything."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._batch_norm import activations
from .._batch_norm.call import Inputs, Options
from .._batch_norm.functional import batch_norm_node
from .._torch.dynamo import example

LAYER = "syncnorm_layer"  # In a norm's `meta`: a weak reference to its layer, if that is fused.

_ADDS = "add", "add_", "iadd"
_DROPOUTS = "dropout", "dropout1d", "dropout2d", "dropout3d"
_SAVES_ITS_INPUT = "conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear"
_MAKES_NEW_MEMORY = (*_SAVES_ITS_INPUT, "add", "mul", "cat", "avg_pool2d", "max_pool2d")
_WRITING_OPERATORS = {"setitem", "delitem"} | {
    name
    for name in operator.__all__
    if name[0] == "i" and name[1:] in (*operator.__all__, "and", "or")
}


def name_of(node: fx.Node) -> str:
    """Of a tensor method, or of a public function of torch or `operator`. Otherwise empty."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    homes = (F, torch, operator) if node.op == "call_function" and name[:1] != "_" else ()
    return name if any(getattr(home, name, None) is node.target for home in homes) else ""


def is_norm(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is batch_norm_node


def inputs_of(norm: fx.Node) -> Any:
    return Inputs(*norm.args[0])  # type: ignore[arg-type,misc]


def options_of(norm: fx.Node) -> Options:
    return Options(*norm.args[1])  # type: ignore[arg-type,misc]


def _arguments(node: fx.Node) -> dict[str, Any]:
    """By name, where the function is written in Python. Else only those given by name."""
    if not inspect.isfunction(node.target):
        return dict(node.kwargs)
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def may_write(node: fx.Node) -> bool:
    """Whether it may change a tensor that existed before it, or what later nodes compute."""
    if is_norm(node):
        return bool(options_of(node).inplace)
    if not node.op.startswith("call_") or node.target is getattr:
        return False
    name = name_of(node)
    if not name or name.endswith("_") or name.startswith("set_") or name in _WRITING_OPERATORS:
        return True
    arguments = _arguments(node)
    return bool(arguments.get("inplace")) or arguments.get("out") is not None


def is_add(node: fx.Node) -> bool:
    return name_of(node) in _ADDS and len(node.args) == 2 and not node.kwargs


def activation_of(node: fx.Node) -> tuple[str, float] | None:
    if not node.args or node.kwargs.get("out") is not None:
        return None

    def argument(position: int, name: str, default: Any) -> Any:
        given = node.args[1:]
        return given[position] if position < len(given) else node.kwargs.get(name, default)

    return activations.recognise(name_of(node), argument)


def is_idle_dropout(node: fx.Node) -> bool:
    if name_of(node) not in _DROPOUTS or not inspect.isfunction(node.target) or not node.args:
        return False
    arguments = _arguments(node)
    return arguments["p"] == 0 or arguments["training"] is False


def reads_only_shape(node: fx.Node) -> bool:
    is_shape = node.target is getattr and node.args[1] == "shape"
    return is_shape or (node.op == "call_method" and node.target in ("size", "dim", "numel"))


def is_private(value: Any) -> bool:
    """Whether nothing but its one user can reach the value's memory."""
    is_new = is_norm(value) or name_of(value) in _MAKES_NEW_MEMORY or activation_of(value)
    return bool(is_new) and not may_write(value) and len(value.users) == 1


def is_kept_for_backward(value: fx.Node) -> bool:
    """Whether autograd would object to a later write to the value, fused or not."""
    return any(
        inputs_of(user).input is value
        if is_norm(user)
        else name_of(user) in _SAVES_ITS_INPUT and user.args[:1] == (value,)
        for user in value.users
    )


def needs_gradient(*values: Any) -> bool:
    return any(getattr(example(value), "requires_grad", False) for value in values)


def is_parameter(value: Any) -> bool:
    return isinstance(example(value), torch.nn.Parameter) and needs_gradient(value)


def shares_memory(value: fx.Node, other: Any) -> bool:
    first, second = example(value), example(other)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return first.layout is torch.strided and first.untyped_storage() is second.untyped_storage()


def are_alike(first: Any, second: Any, in_layout: bool = False) -> bool:
    """Whether two values have the same class, shape, type and device."""
    a, b = example(first), example(second)
    if not isinstance(a, Tensor) or type(a) is not type(b) or a.layout is not b.layout:
        return False
    if (a.dtype, a.device, a.dim()) != (b.dtype, b.device, b.dim()):
        return False
    try:
        sizes = zip(a.shape, b.shape, a.stride(), b.stride(), strict=True)
        return all(m == n and (not in_layout or m == 1 or s == t) for m, n, s, t in sizes)
    except RuntimeError:  # A size depends on the data.
        return False

"""What a node of Dynamo's graph does, as far as fusion cares. An unknown one may do anything."""

import inspect
from typing import Any

import torch
from torch import Tensor, fx

from .._batch_norm import activations
from .._batch_norm.call import Inputs, Options
from .._batch_norm.norm import BATCH_NORM, FORKED_BATCH_NORM
from .._batch_norm.pool import Pool
from .._engine.route import graph_node
from .._torch.dynamo import aten_name, example, is_subclass_input
from .._torch.modules import HELPERS
from . import accepted
from .folded import folded_node

LAYER = "syncnorm_layer"  # In a norm's `meta`: a weak reference to its layer, if that is fused.
NORMS = {norm.name: norm for norm in (BATCH_NORM, FORKED_BATCH_NORM)}

_ADDS = "add", "add_", "iadd"
_DROPOUTS = "dropout", "dropout1d", "dropout2d", "dropout3d"
_SAVES_ITS_INPUT = "conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear"
_MAKES_NEW_MEMORY = (*_SAVES_ITS_INPUT, "add", "mul", "cat", "avg_pool2d", "max_pool2d")
_POOL_PARAMETERS = {
    "kernel_size": None,
    "stride": None,
    "padding": 0,
    "dilation": 1,
    "ceil_mode": False,
    "return_indices": False,
}


def name_of(node: fx.Node) -> str:
    """Of an op that is accepted. Otherwise empty."""
    if node.op == "call_method":
        return str(node.target) if node.target in accepted.OPS else ""
    return accepted.OP_FUNCTIONS.get(node.target, "") if node.op == "call_function" else ""


def _reads_attribute(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else aten_name(node)
    return name in accepted.TENSOR_ATTRIBUTES


def _is_on_sizes(node: fx.Node) -> bool:
    """Whether it is arithmetic on sizes that vary, or reads one."""
    is_number = isinstance(example(node), (torch.SymInt, torch.SymFloat, torch.SymBool))
    is_listed = node.target in accepted.FUNCTIONS or aten_name(node) in ("sym_size", "sym_numel")
    return is_number and is_listed and name_of(node) != "getitem"


def is_accepted(node: fx.Node) -> bool:
    """Whether the node is known to do, in an eager run of the graph, what the Python did."""
    if node.op == "placeholder":
        return not is_subclass_input(node)
    is_ours = node.target in (graph_node, folded_node)
    is_listed = bool(name_of(node)) or _reads_attribute(node) or node.target in HELPERS
    return node.op == "output" or is_ours or is_listed or _is_on_sizes(node)


def describe(node: fx.Node) -> str:
    if node.op == "placeholder":
        return "a subclass of Tensor"
    return f"the op {getattr(node.target, '__name__', node.target)}, which is not known to be safe"


def is_norm(node: Any) -> bool:
    is_ours = isinstance(node, fx.Node) and node.target in (graph_node, folded_node)
    return is_ours and node.args[4] in NORMS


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
    """Unless it is known to change no tensor that existed before it, and to fail on no value."""
    if is_norm(node):
        return bool(options_of(node).inplace)
    if not node.op.startswith("call_") or _reads_attribute(node) or _is_on_sizes(node):
        return False
    name = name_of(node)
    arguments = _arguments(node) if name else {}
    if name == "getitem":  # An index that is a tensor may be out of range.
        return any(isinstance(example(each), Tensor) for each in node.all_input_nodes[1:])
    is_in_place = bool(arguments.get("inplace")) or arguments.get("out") is not None
    return is_in_place or name not in accepted.HARMLESS


def memory_of(value: Any) -> Any:
    """The same object for all values that share memory, or None."""
    tensor = example(value)
    is_dense = isinstance(tensor, Tensor) and tensor.layout is torch.strided
    return tensor.untyped_storage() if is_dense else None


def overwritten_by(node: fx.Node) -> Any:
    """The memory that an op of torch's changes in place, or None. A norm with `inplace=True` may
    follow a fused ReLU, and stored models rely on that."""
    if is_norm(node) or not may_write(node) or name_of(node) == "getitem":
        return None
    is_store = name_of(node) == "setitem"
    return memory_of(node.args[0] if is_store else node)


def is_add(node: fx.Node) -> bool:
    return name_of(node) in _ADDS and len(node.args) == 2 and not node.kwargs


def activation_of(node: fx.Node) -> tuple[str, float] | None:
    if not node.args or node.kwargs.get("out") is not None:
        return None

    def argument(position: int, name: str, default: Any) -> Any:
        given = node.args[1:]
        return given[position] if position < len(given) else node.kwargs.get(name, default)

    return activations.recognise(name_of(node), argument)


def pool_of(node: fx.Node) -> Pool | None:
    """If it is a max pool for which there are kernels."""
    if name_of(node) != "max_pool2d" or len(node.all_input_nodes) != 1 or not node.args:
        return None

    def side(value: Any) -> int:
        """The same in both dimensions, or else -1."""
        values = {*value} if isinstance(value, (tuple, list)) else {value}
        return only if len(values) == 1 and type(only := values.pop()) is int else -1

    given = (
        _POOL_PARAMETERS | dict(zip(_POOL_PARAMETERS, node.args[1:], strict=False)) | node.kwargs
    )
    size, stride, padding, dilation, ceil_mode, return_indices = given.values()
    pool = Pool(side(size), side(stride or size), side(padding), bool(ceil_mode))
    return pool if pool.has_kernels() and side(dilation) == 1 and not return_indices else None


def is_idle_dropout(node: fx.Node) -> bool:
    if name_of(node) not in _DROPOUTS or not inspect.isfunction(node.target) or not node.args:
        return False
    arguments = _arguments(node)
    return arguments["p"] == 0 or arguments["training"] is False


def reads_only_shape(node: fx.Node) -> bool:
    is_shape = node.target is getattr and node.args[1:2] == ("shape",)
    return is_shape or (node.op == "call_method" and node.target in ("size", "dim", "numel"))


def only_reads(user: fx.Node, value: fx.Node) -> bool:
    """Whether it neither writes to the value, nor gives a result on the value's memory."""
    if is_add(user):
        return user.args[0] is not value or not may_write(user)
    is_new = is_norm(user) or name_of(user) in _MAKES_NEW_MEMORY
    return is_new and not may_write(user)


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


def is_channels_last(value: Any) -> bool:
    """As far as Dynamo knows, and without a guard on sizes that vary."""
    tensor = example(value)
    return tensor.dim() == 4 and type(step := tensor.stride(1)) is int and step == 1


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

"""Finds norm → [add →] activation in a block's graph, and rewrites each to one call."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.conv import _ConvNd

from .._batch_norm.activations import activate
from .._batch_norm.module import SyncBatchNorm
from .._torch.modules import has_hooks
from .trace import IN_PLACE_OPERATORS

# By a node's target: a function, or the name of a method.
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((F.leaky_relu, F.leaky_relu_), "leaky_relu"),
    F.silu: "silu",
}
ACTIVATION_MODULES = {nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.SiLU: "silu"}
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
_ALWAYS_NEW_OUTPUT = (_ConvNd, nn.Linear, SyncBatchNorm)


class Place(NamedTuple):
    norm: nn.Module
    is_fused: bool
    description: str


class _LeaveError(Exception):
    """The reason to leave a place alone."""


def norm_add_activate(
    norm: nn.Module,
    input: Tensor,
    residual: Any,
    activation: str,
    slope: float,
    adds_in_place: bool,
) -> Tensor:
    """Only a call can tell whether the add broadcasts or changes the type."""
    if (
        isinstance(residual, Tensor)
        and residual.shape == input.shape
        and residual.dtype == input.dtype
        and residual.device == input.device
    ):
        return norm(input, residual=residual, activation=activation, negative_slope=slope)
    output = norm(input)
    return activate(
        output.add_(residual) if adds_in_place else output + residual, activation, slope
    )


class Rewriter:
    def __init__(self, block: nn.Module, graph: fx.Graph) -> None:
        self.block, self.graph = block, graph
        self.bypassed: set[str] = set()  # Modules whose hooks would see something else, or nothing.

    def rewrite(self) -> list[Place]:
        self._follow_in_place_results()
        places = []
        for node in list(self.graph.nodes):
            norm = self._module(node)
            if norm is None or type(norm) is not SyncBatchNorm or node._erased:
                continue
            try:
                places.append(Place(norm, True, self._fuse(node, norm)))
            except _LeaveError as reason:
                places.append(Place(norm, False, str(reason)))
        return places

    def _module(self, node: fx.Node) -> nn.Module | None:
        return self.block.get_submodule(str(node.target)) if node.op == "call_module" else None

    def _activation(self, node: fx.Node) -> str | None:
        if not node.args:
            return None
        if node.op == "call_module":
            return ACTIVATION_MODULES.get(type(self._module(node)))  # type: ignore[arg-type]
        return _ACTIVATIONS.get(node.target) if node.op.startswith("call_") else None

    def _is_add(self, node: fx.Node) -> bool:
        is_call = node.op in ("call_function", "call_method")
        return is_call and node.target in _ADDS and len(node.args) == 2 and not node.kwargs

    def _may_write(self, node: fx.Node) -> bool:
        """Whether the node may change one of its arguments."""
        if (module := self._module(node)) is not None:
            return any(
                getattr(part, "inplace", False)
                or has_hooks(part)
                or not type(part).__module__.startswith(("torch.nn.", "syncnorm"))
                for part in module.modules()
            )
        name = getattr(node.target, "__name__", str(node.target))
        return node.op.startswith("call_") and (
            name.endswith("_")
            or node.target in (*IN_PLACE_OPERATORS, operator.setitem)
            or bool(node.kwargs.get("inplace"))
            or "out" in node.kwargs
        )

    def _follow_in_place_results(self) -> None:
        """After `x.relu_()`, later uses of x are uses of that node."""
        seen: set[fx.Node] = set()
        for node in self.graph.nodes:
            seen.add(node)
            is_known = self._is_add(node) or (self._activation(node) and node.op != "call_module")
            if is_known and self._may_write(node) and isinstance(node.args[0], fx.Node):
                node.args[0].replace_all_uses_with(node, lambda user: user not in seen)

    def _is_private(self, value: Any) -> bool:
        """Whether nothing but its one user can reach the value's memory."""
        if not isinstance(value, fx.Node) or len(value.users) != 1:
            return False
        module = self._module(value)
        if module is None or getattr(module, "inplace", False):
            return False
        return isinstance(module, _ALWAYS_NEW_OUTPUT) and not has_hooks(module)

    def _next(self, chain: list[fx.Node]) -> fx.Node:
        """Extends the chain to its one user, through any nn.Identity."""
        while True:
            users = list(chain[-1].users)
            if len(users) > 1:
                raise _LeaveError("its output has a second use")
            if not users or users[0].op == "output":
                raise _LeaveError("no activation follows it in its block")
            chain.append(users[0])
            if type(self._module(users[0])) is not nn.Identity:
                return users[0]

    def _fuse(self, node: fx.Node, norm: nn.Module) -> str:
        if len(node.args) != 1 or node.kwargs:
            raise _LeaveError("it is called with more than its input")
        if norm.inplace:
            raise _LeaveError("it has inplace=True")
        chain, add, residual = [node], None, None
        last = self._next(chain)
        if self._is_add(last):
            add, residual = last, self._residual(last, chain[-2])
            last = self._next(chain)
        activation = self._activation(last)
        if activation is None or last.args[0] is not chain[-2]:
            raise _LeaveError("no supported activation follows it")
        modules = {str(link.target) for link in chain if link.op == "call_module"}
        if any(has_hooks(self.block.get_submodule(path)) for path in modules):
            raise _LeaveError("a hook would be skipped")
        if add is not None:
            self._check_delay(node, add, chain)

        given_slope = last.kwargs.get(
            "negative_slope", last.args[1] if len(last.args) > 1 else 0.01
        )
        if activation == "leaky_relu" and isinstance(given_slope, fx.Node):
            raise _LeaveError("its activation's slope is computed")
        with self.graph.inserting_before(add or node):
            slope = given_slope if activation == "leaky_relu" else 0.01
            if isinstance(self._module(last), nn.LeakyReLU):
                slope = self.graph.create_node("get_attr", f"{last.target}.negative_slope")
            if add is None:
                options = {"activation": activation, "negative_slope": slope}
                fused = self.graph.create_node("call_module", node.target, node.args, options)
            else:
                layer = self.graph.create_node("get_attr", node.target)
                in_place = self._may_write(add)
                arguments = layer, node.args[0], residual, activation, slope, in_place
                fused = self.graph.call_function(norm_add_activate, arguments)
        last.replace_all_uses_with(fused)
        for link in reversed(chain):
            self.graph.erase_node(link)
        self.bypassed |= modules
        return f"add and {activation}" if add else activation

    def _residual(self, add: fx.Node, normalised: fx.Node) -> Any:
        first, second = add.args
        residual = second if first is normalised else first
        if residual is normalised:
            raise _LeaveError("its output has a second use")
        if not isinstance(residual, fx.Node) or residual.op == "get_attr":
            raise _LeaveError("the add broadcasts a constant or a parameter")
        if residual is first and self._may_write(add):
            raise _LeaveError("the add writes over its other operand")
        return residual

    def _check_delay(self, node: fx.Node, add: fx.Node, chain: list[fx.Node]) -> None:
        """The norm moves down to the add: what runs in between must not notice."""
        norm, between = self._module(node), node.next
        while between is not add:
            if between not in chain:
                is_fused_call = between.target is norm_add_activate
                module = self._module(between)
                path = f"{between.target}."
                if (module is not None and any(part is norm for part in module.modules())) or (
                    between.op == "get_attr" and path.startswith(f"{node.target}.")
                ):
                    raise _LeaveError("the same layer is used again before the add")
                if (
                    not is_fused_call
                    and self._may_write(between)
                    and not self._is_private(node.args[0])
                ):
                    raise _LeaveError("its input might be changed before the add")
            between = between.next

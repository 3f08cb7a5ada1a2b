"""Turns a captured graph into a function that runs eagerly, or refuses it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from .._batch_norm.call import Add, Options
from .._batch_norm.functional import batch_norm, batch_norm_node, unfused
from .._distributed import binding, debug, groups
from .._torch.tracing import is_profiled, label
from . import nodes, patterns, report

_OTHER_FORM = "the other term of its add has another type or layout"


def compile_graph(module: fx.GraphModule) -> Callable[..., Any]:
    for node in module.graph.nodes:
        if not nodes.is_accepted(node):
            raise NotImplementedError(f"its graph has {nodes.describe(node)}")
    layers = {node: node.meta.get(nodes.LAYER) for node in module.graph.nodes}
    outcomes = patterns.fuse(module.graph)
    report.log(outcomes)
    _bind_options(module.graph, layers)
    module.recompile()

    def run(*tensors: Any) -> Any:
        report.record(outcomes)
        return module.forward(*tensors)

    return run


def _bind_options(graph: fx.Graph, layers: dict[fx.Node, Any]) -> None:
    """Makes each norm's options once, and finds each group once a run, not once a layer."""
    found: dict[str | None, fx.Node | None] = {None: None}
    for node in graph.find_nodes(op="call_function", target=batch_norm_node):
        inputs, options, group, _, *add = node.args
        if any(isinstance(value, fx.Node) for value in options):
            continue
        if group not in found:
            with graph.inserting_before(node):
                found[group] = graph.call_function(groups.named, (group,))
        node.target, node.args = (
            _bound(Options(*options), layers[node], Add(*add[0]) if add else None),
            (found[group], *inputs),
        )


def _bound(options: Options, layer: Any, add: Add | None) -> Callable[..., Tensor]:
    """`layer` is a weak reference, if the call is a layer's. A later wrap may rename that."""

    def run(group: Any, tensors: tuple[Any, ...]) -> Tensor:
        name = None if group is None or layer is None else debug.name_of(layer())
        if add is None or add.is_fusable(tensors[0], tensors[3]):
            return batch_norm(tensors, options, group, name)
        report.record([report.Outcome(layer, (None, False, _OTHER_FORM))])
        return unfused(tensors, options, group, name, add)

    def norm(group: Any, *tensors: Any) -> Tensor:
        if not is_profiled():
            return run(group, tensors)
        with label(layer and binding.known_name(layer())):
            return run(group, tensors)

    return norm

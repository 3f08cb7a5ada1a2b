"""Turns a captured graph into a function that runs eagerly, or refuses it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from .._batch_norm.call import Options
from .._batch_norm.functional import batch_norm, batch_norm_node
from .._torch.distributed import group_named
from . import nodes, patterns, report


def compile_graph(module: fx.GraphModule) -> Callable[..., Any]:
    for node in module.graph.nodes:
        if not nodes.is_accepted(node):
            raise NotImplementedError(f"its graph has {nodes.describe(node)}")
    outcomes = patterns.fuse(module.graph)
    report.log(outcomes)
    _bind_options(module.graph)
    module.recompile()

    def run(*tensors: Any) -> Any:
        report.record(outcomes)
        return module.forward(*tensors)

    return run


def _bind_options(graph: fx.Graph) -> None:
    """Makes each norm's options once, and finds each group once a run, not once a layer."""
    groups: dict[str | None, fx.Node | None] = {None: None}
    for node in graph.find_nodes(op="call_function", target=batch_norm_node):
        inputs, options, group, name = node.args
        if any(isinstance(value, fx.Node) for value in options):
            continue
        if group not in groups:
            with graph.inserting_before(node):
                groups[group] = graph.call_function(group_named, (group,))
        node.target, node.args = _bound(Options(*options), name), (groups[group], *inputs)


def _bound(options: Options, name: str | None) -> Callable[..., Tensor]:
    def norm(group: Any, *tensors: Any) -> Tensor:
        return batch_norm(tensors, options, group, name)

    return norm

"""Turns a captured graph into a function that runs eagerly, or refuses it."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .._batch_norm.call import Options
from .._batch_norm.norm import BATCH_NORM
from .._distributed import binding, debug, groups
from .._engine.route import call
from .._torch.tracing import is_profiled, label
from . import folded, nodes, patterns, report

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
    for node in [*filter(nodes.is_norm, graph.nodes)]:
        inputs, options, group, _, of, *add = node.args
        if any(isinstance(value, fx.Node) for value in options):
            continue
        if group not in found:
            with graph.inserting_before(node):
                found[group] = graph.call_function(groups.named, (group,))
        node.target, node.args = (
            _bound(Options(*options), layers[node], of, *add),
            (found[group], *inputs),
        )


def _bound(options: Options, layer: Any, of: Any, *add: Any) -> Callable[..., Any]:
    """`layer` is a weak reference, if the call is a layer's. A later wrap may rename that."""
    norm_of, fits = nodes.NORMS[of], folded.fit_test(options, *add) if add else None
    left = options.activation if options.adds_last or options.pool else None

    def run(group: Any, tensors: tuple[Any, ...]) -> Any:
        name = None if group is None or layer is None else debug.name_of(layer())
        if fits is None or fits(tensors[0], tensors[3]):
            return call(norm_of, tensors, options, group, name)
        report.record([report.Outcome(layer, (left, False, _OTHER_FORM))])
        return folded.run_unfused(
            lambda i, o: call(BATCH_NORM, i, o, group, name), tensors, options, add[0], of
        )

    def norm(group: Any, *tensors: Any) -> Any:
        if not is_profiled():
            return run(group, tensors)
        with label(layer and binding.known_name(layer())):
            return run(group, tensors)

    return norm

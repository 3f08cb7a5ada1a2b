"""A way into Inductor's graph that changes no setting. If it goes, no ops are merged."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import fx

_COLLECTIVE_LIBRARIES = "c10d", "symm_mem", "_dtensor", "fbgemm", "fsdp", "torchcomms"


@functools.cache
def rewrite_graphs_with(op: Any, rewrite: Callable[[fx.Graph], None]) -> None:
    """Has Inductor call `rewrite` once on each graph that holds `op`, after autograd has been
    traced. If torch no longer allows that, the graph stays as it is."""
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from torch._inductor.fx_passes.post_grad import pass_patterns
        from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

        def on_match(match: Any, *_: Any, **__: Any) -> None:
            if not match.nodes[0].meta.get(__name__):
                for node in match.graph.nodes:
                    node.meta[__name__] = True
                rewrite(match.graph)

        patterns: Any = pass_patterns[-1]
        register_graph_pattern(CallFunctionVarArgs(op), pass_dict=patterns)(on_match)


def _name(node: fx.Node) -> str:
    return str(node.target) if node.op == "call_function" else ""


def _is_functionalised(node: fx.Node) -> bool:
    return _name(node).startswith("auto_functionalized")


def op_of(node: fx.Node) -> Any:
    """An op that changes its arguments stands inside a wrapper, which takes them by name."""
    return node.args[0] if _is_functionalised(node) else node.target


def argument(node: fx.Node, name: str) -> Any:
    if name in node.kwargs:
        return node.kwargs[name]
    return node.args[[each.name for each in op_of(node)._schema.arguments].index(name)]


def set_arguments(node: fx.Node, **values: Any) -> None:
    names = [argument.name for argument in op_of(node)._schema.arguments]

    def updated(args: Any, kwargs: Any, given: dict[str, Any]) -> tuple[Any, Any]:
        if _is_functionalised(node):
            return args, {**kwargs, **given}
        return tuple({**dict(zip(names, args, strict=False)), **kwargs, **given}.values()), {}

    node.args, node.kwargs = updated(node.args, node.kwargs, values)
    if eager := node.meta.get("eager_input_vals"):  # Inductor gives each argument these strides.
        examples = {k: v.meta["val"] if isinstance(v, fx.Node) else v for k, v in values.items()}
        node.meta["eager_input_vals"] = updated(eager[0], eager[1], examples)


def is_collective(node: fx.Node) -> bool:
    """Whether it may be one. A subgraph may hold one."""
    namespace = getattr(op_of(node), "namespace", "")
    return any(name in namespace for name in _COLLECTIVE_LIBRARIES) or (
        node.op == "get_attr"
        and isinstance(getattr(node.graph.owning_module, str(node.target), None), fx.GraphModule)
    )


def is_all_reduce(node: fx.Node) -> bool:
    return _name(node) == "_c10d_functional.all_reduce.default"


def is_wait(node: fx.Node) -> bool:
    return _name(node) == "_c10d_functional.wait_tensor.default"

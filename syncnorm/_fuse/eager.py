"""Turns a captured graph into a function that runs eagerly, or refuses it."""

import ast
import functools
import linecache
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .._batch_norm.call import Options
from .._batch_norm.functional import batch_norm, batch_norm_node
from .._torch import dynamo
from .._torch.distributed import group_named
from . import patterns, report

_TORCH = str(Path(torch.__file__).parent / "nn")


def compile_graph(module: fx.GraphModule) -> Callable[..., Any]:
    for node in module.graph.nodes:
        _check_faithful(node)
    outcomes = patterns.fuse(module.graph)
    report.log(outcomes)
    _bind_options(module.graph)
    module.recompile()

    def run(*tensors: Any) -> Any:
        report.record(outcomes)
        return module.forward(*tensors)

    return run


def _check_faithful(node: fx.Node) -> None:
    """Refuses what an eager run of the graph would do otherwise than the block itself."""
    if dynamo.has_subgraph(node):  # It would lose its checkpointing, or its double backward.
        raise NotImplementedError("it uses checkpointing or an autograd.Function")
    if dynamo.switches_mode(node):  # After an exception, nothing would switch back.
        raise NotImplementedError("it switches autocast or gradients on or off")
    for file, line in re.findall(r'File "(.*)", line (\d+)', node.stack_trace or ""):
        if not file.startswith(_TORCH) and int(line) in _lines_with_handler(file):
            raise NotImplementedError(f"a graph could not catch errors, as {file}:{line} does")


def _catches(statement: ast.Try) -> bool:
    return any(not isinstance(handler.body[-1], ast.Raise) for handler in statement.handlers)


@functools.lru_cache(256)
def _lines_with_handler(file: str) -> set[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return set()
    bodies = [node.body for node in ast.walk(tree) if isinstance(node, ast.Try) and _catches(node)]
    return {n for body in bodies for n in range(body[0].lineno, (body[-1].end_lineno or 0) + 1)}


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

"""What a layer needs while Dynamo traces it. If that goes, nothing is fused."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx, nn

from .tensors import PLAIN_TYPES
from .tracing import run_while_tracing

_thread = threading.local()


@contextlib.contextmanager
def our_capture(observer: object) -> Iterator[None]:
    _thread.observer = observer
    try:
        yield
    finally:
        _thread.observer = None


def current_observer() -> Any:
    return getattr(_thread, "observer", None)


@run_while_tracing
def is_our_capture() -> bool:
    """Whether the graph that Dynamo is recording will run eagerly."""
    return current_observer() is not None


def example(node: Any) -> Any:
    """The fake tensor that stood for a node's value."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def set_example(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def aten_name(node: fx.Node) -> str:
    """Dynamo reads some attributes of a tensor by ops of ATen. For any other node it is empty."""
    namespace, _, name = str(node.target).partition(".")
    return name.partition(".")[0] if namespace == "aten" else ""


def is_subclass_input(node: fx.Node) -> bool:
    given = node.meta["grapharg"].example if "grapharg" in node.meta else example(node)
    return isinstance(given, Tensor) and type(given) not in PLAIN_TYPES


@run_while_tracing
def _has_comptime() -> bool:
    try:
        return hasattr(importlib.import_module("torch._dynamo.comptime"), "comptime")
    except ImportError:
        return False


def announce_call(layer: nn.Module, output: Tensor, listener: Callable[..., None]) -> None:
    """Gives `listener` the layer, the node that made its output, and a way to add a pass over the
    graph. If torch cannot, nothing is fused."""
    if _has_comptime():
        from torch._dynamo.comptime import comptime

        comptime(_announce)


def interpreter_of(context: Any) -> Any:
    """The part of Dynamo that is running the frame which called `comptime`."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _announce(context: Any) -> None:
    with contextlib.suppress(AttributeError, TypeError, NotImplementedError):
        layer, listener = (
            context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
            for name in ("layer", "listener")
        )
        recorder = interpreter_of(context).output

        def add_pass(rewrite: Callable[[fx.GraphModule], Any]) -> None:
            """To this one compilation, whatever its backend."""
            backend = recorder.compiler_fn

            def rewriting_backend(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
                rewrite(graph)
                return backend(graph, *args, **kwargs)

            if getattr(backend, "rewrite", None) is not rewrite:
                rewriting_backend.rewrite = rewrite  # type: ignore[attr-defined]
                rewriting_backend.__name__ = getattr(backend, "__name__", "backend")
                recorder.compiler_fn = rewriting_backend

        listener.get_function()(layer.value, context.get_local("output").as_proxy().node, add_pass)

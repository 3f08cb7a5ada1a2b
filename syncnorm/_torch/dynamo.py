"""What fusion needs of Dynamo. A failure in any of it means that a model runs unfused."""

import contextlib
import itertools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.comptime import comptime as comptime
from torch.compiler import assume_constant_result, is_dynamo_compiling

from .private import private

Backend = Callable[[fx.GraphModule], Callable[..., Any]]

# These hold while we capture, and only then.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would be ignored.
    "optimize_ddp": False,  # Its splitter has nothing to gain here, and fails on dynamic shapes.
    "trace_numpy": False,  # It would draw numpy's random numbers from torch's generator.
    "skip_tensor_guards_with_matching_dict_tags": False,  # Or it would miss a frozen parameter.
    "specialize_float": True,
    "suppress_errors": False,
    "record_runtime_overhead": False,  # Its marks for the profiler take 15 µs a call.
    "recompile_limit": 256,  # The caller keeps a lower limit of its own.
}
_MODE_SWITCHES = "_set_grad_enabled", "_enter_autocast", "_enter_inference_mode"
_MODULE_CALL = nn.Module.__call__

MISSED = object()
_serials = itertools.count()
_thread = threading.local()
_capturing = threading.RLock()  # Older versions of torch keep one set of settings for all threads.

# None unless this thread is inside a function that the user has compiled.
active_callback = private(
    "_C._dynamo.eval_frame.get_eval_frame_callback", lambda: False, lambda get: get() is None
)


@assume_constant_result
def is_our_capture() -> bool:
    """Whether the graph that Dynamo is recording will run eagerly."""
    return getattr(_thread, "is_capturing", False)


def _forward(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return MISSED
    return type(block).forward(block, *args, **kwargs)


_set_callback = private(
    "_C._dynamo.eval_frame.set_eval_frame", bool, lambda set: set(set(None)) is None
)


def _from_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch._dynamo.run`, less its wrapper, which costs a small block more than fusion saves."""
    if _set_callback is bool:
        return torch._dynamo.run(function)

    def run(*call: Any) -> Any:
        before = _set_callback(False)
        try:
            return function(*call)
        finally:
            _set_callback(before)

    return run


class CaptureError(Exception):
    """Nothing has run."""


class Graphs:
    """The graphs of one block's forward. Each is the whole of it, so that a failure to capture
    comes before anything has run."""

    def __init__(self) -> None:
        # Dynamo keeps its graphs, limits and dynamic shapes by code object.
        code = _forward.__code__.replace(co_name=f"fused_forward_{next(_serials)}")
        self._function = types.FunctionType(code, globals())
        # Runs a graph whose guards hold, and else returns MISSED.
        self.run: Callable[..., Any] = lambda *_: MISSED

    def capture_and_run(self, backend: Backend, *call: Any) -> Any:
        has_started, capture = False, contextlib.ExitStack()

        def compile_graph(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
            compiled = backend(graph)

            def run(*tensors: Any) -> Any:
                nonlocal has_started
                has_started = True
                capture.close()  # The graph may wait for another thread.
                return compiled(*tensors)

            return run

        try:
            self.run = _from_cache(self._function)
            _thread.is_capturing = True
            with capture:
                capture.enter_context(_capturing)
                capture.enter_context(torch._dynamo.config.patch(_SETTINGS))
                result = torch.compile(self._function, backend=compile_graph, fullgraph=True)(*call)
        except Exception as error:
            if has_started:
                raise
            cause = getattr(error, "inner_exception", error)
            raise CaptureError(str(cause).strip().partition("\n")[0]) from None
        finally:
            _thread.is_capturing = False
        if result is MISSED:
            raise CaptureError("torch.compile is switched off")
        return result


def example(node: Any) -> Any:
    """The fake tensor that stood for a node's value."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def has_subgraph(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def switches_mode(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in _MODE_SWITCHES


def on_traced_layer(context: Any) -> None:
    """For `comptime`, in a layer's forward: tells `self` of the node that made its `output`."""
    with contextlib.suppress(AttributeError, TypeError, NotImplementedError):
        variable = context.get_local("self")._i_will_not_complain_if_bc_breaks_VariableTracker()
        recorder = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output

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

        variable.value._was_traced(context.get_local("output").as_proxy().node, add_pass)


class CallOverride:
    """Takes over a module's call as `Module.compile` does, and leaves its class and forward."""

    def intercept(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def module(self) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.module()._call_impl(*args, **kwargs)
        # A tool that copies a module's __dict__, as DataParallel does, copies this object too.
        block = sys._getframe(1).f_locals["self"]
        is_traced = active_callback() is not None or nn.Module.__call__ is not _MODULE_CALL
        if is_traced or block is not self.module():
            return block._call_impl(*args, **kwargs)
        return self.intercept(block, args, kwargs)


def _keep_dynamo_out_of(function: Callable[..., Any]) -> bool:
    """It still enters the functions that this one calls."""
    try:
        torch._dynamo.eval_frame.skip_code(function.__code__)
    except (AttributeError, TypeError):
        return False
    return hasattr(nn.Module, "_compiled_call_impl") and hasattr(nn.Module, "_call_impl")


_CAN_OVERRIDE = _keep_dynamo_out_of(CallOverride.__call__)


def override_call(block: nn.Module, override: CallOverride) -> None:
    if _CAN_OVERRIDE and not _compiles_itself(block):
        vars(block)["_compiled_call_impl"] = override


def restore_call(block: nn.Module) -> None:
    if not _compiles_itself(block):
        vars(block).pop("_compiled_call_impl", None)


def _compiles_itself(module: nn.Module) -> bool:
    return not isinstance(vars(module).get("_compiled_call_impl"), (CallOverride, type(None)))


def is_compiled(module: nn.Module) -> bool:
    """Whether the user has given the module to torch.compile or TorchScript."""
    is_wrapper = "_orig_mod" in dict(module.named_children())
    return is_wrapper or _compiles_itself(module) or isinstance(module, torch.jit.ScriptModule)


def call_with_hooks(
    block: nn.Module, forward: Callable[..., Any] | None, args: Any, kwargs: Any
) -> Any:
    """The module's ordinary call, with `forward`, if given, in the place of its own."""
    if forward is None:
        return block._call_impl(*args, **kwargs)

    def once(*args: Any, **kwargs: Any) -> Any:
        withdraw()
        return forward(*args, **kwargs)

    def withdraw() -> None:
        if vars(block).get("forward") is once:
            vars(block).pop("forward", None)

    vars(block)["forward"] = once
    try:
        return block._call_impl(*args, **kwargs)
    finally:
        withdraw()

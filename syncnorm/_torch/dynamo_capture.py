"""Has Dynamo record a block's forward. A failure in any of it means that the block runs unfused.

Importing this module imports Dynamo.
"""

import contextlib
import itertools
import random
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import config, eval_frame
from torch._dynamo.comptime import comptime
from torch.compiler import is_dynamo_compiling

from .changes import Changes
from .dynamo import current_observer, interpreter_of, our_capture
from .dynamo_watch import Observer, Watch
from .private import private

Backend = Callable[[fx.GraphModule], Callable[..., Any]]

# These hold while we capture, whatever the user has set. A torch that lacks one lacks its fault.
_SETTINGS = {
    # Guards that Dynamo would leave out.
    "guard_nn_modules": True,
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "_unsafe_skip_fsdp_module_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # It would miss a frozen parameter.
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "prefer_deferred_runtime_asserts_over_guards": False,
    # Python that it would turn into other ops.
    "rewrite_assert_with_torch_assert": False,
    "enable_dynamo_decompositions": False,
    "trace_numpy": False,
    "specialize_float": True,
    # Passes that would split, merge or reorder the graph, or keep it in a file.
    "optimize_ddp": False,
    "use_graph_deduplication": False,
    "canonicalize_output_graph_node_order": False,
    "install_free_tensors": False,
    "caching_precompile": False,
    # Things that it would do besides: wait for other ranks, run the graph twice, hide a failure.
    "enable_compiler_collectives": False,
    "verify_correctness": False,
    "repro_after": None,
    "suppress_errors": False,
    "error_on_recompile": False,
    "record_runtime_overhead": False,  # Its marks for the profiler take 15 µs a call.
    "recompile_limit": 256,  # The caller keeps a lower limit of its own.
}
# After tracing, Dynamo sets these generators back, which would repeat another thread's numbers.
_RESTORERS = (random, "setstate"), (torch.random, "set_rng_state"), (torch.cuda, "set_rng_state")

_OUR_GLOBALS = "G['__import_syncnorm_dot_", "G['_begin']", "G['_end']", "G['is_dynamo_compiling']"

MISSED = object()
_serials = itertools.count()
_capturing = threading.RLock()  # Older versions of torch keep one set of settings for all threads.


def _forward(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return MISSED
    comptime(_begin)
    result = type(block).forward(block, *args, **kwargs)
    comptime(_end)
    return result


def _begin(context: Any) -> None:
    interpreter = interpreter_of(context)
    interpreter.output.syncnorm_watch = Watch(interpreter, current_observer())


def _end(context: Any) -> None:
    interpreter_of(context).output.syncnorm_watch.finish()


_set_callback = private(
    "_C._dynamo.eval_frame.set_eval_frame", bool, lambda set: set(set(None)) is None
)
_cached_graphs = private(
    "_C._dynamo.eval_frame._debug_get_cache_entry_list",
    lambda _: [None],
    lambda get: get(_forward.__code__) == [],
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


def has_default_stance() -> bool:
    """Any other would have Dynamo use another backend or none, skip guards, or raise."""
    stance = getattr(eval_frame, "_stance", None)
    return stance is not None and stance == type(stance)()


def _except_on_this_thread(function: Callable[..., None]) -> Callable[..., None]:
    thread = threading.get_ident()
    return lambda *args, **kwargs: (
        None if threading.get_ident() == thread else function(*args, **kwargs)
    )


@contextlib.contextmanager
def _capture_settings(observer: Observer) -> Iterator[None]:
    with _capturing, our_capture(observer), contextlib.ExitStack() as undo:
        undo.enter_context(config.patch({k: v for k, v in _SETTINGS.items() if hasattr(config, k)}))
        undo.callback((changes := Changes()).undo)
        for home, name in _RESTORERS:
            changes.replace(home, name, _except_on_this_thread)
        yield


def _is_needed(guard: Any) -> bool:
    """Nobody replaces our own code, and hooks are looked for by other guards or before the call.
    Nor does a graph depend on whether its layers share a `_fusion`, which Python would check."""
    if guard.guard_type == "DUPLICATE_INPUT" and guard.name.endswith("._fusion"):
        return False
    is_code = isinstance(guard.value, (types.FunctionType, types.CodeType, types.ModuleType))
    is_hook = guard.name.endswith("hooks_with_kwargs") or "SAVED_TENSORS_HOOKS" in guard.guard_type
    return not (is_hook or (is_code and guard.name.startswith(_OUR_GLOBALS)))


def _options() -> dict[str, Any] | None:
    """The filter takes a quarter off the guards' time. Older versions of torch cannot filter a
    guard on a missing attribute."""
    is_possible = torch.__version__ >= "2.11"
    return {"guard_filter_fn": lambda all: [*map(_is_needed, all)]} if is_possible else None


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
        self._has_had_one = False

    def were_dropped(self) -> bool:
        """As by `torch.compiler.reset`."""
        return self._has_had_one and not _cached_graphs(self._function.__code__)

    def capture_and_run(self, backend: Backend, observer: Observer, *call: Any) -> Any:
        has_started, capture = False, contextlib.ExitStack()

        def compile_graph(graph: fx.GraphModule, *_: Any, **__: Any) -> Callable[..., Any]:
            compiled = backend(graph)

            def run(*tensors: Any) -> Any:
                nonlocal has_started
                if not has_started:
                    has_started = self._has_had_one = True
                    capture.close()  # The graph may wait for another thread.
                return compiled(*tensors)

            return run

        try:
            self.run = _from_cache(self._function)
            with capture:
                capture.enter_context(_capture_settings(observer))
                compiler = torch.compile(backend=compile_graph, fullgraph=True, options=_options())
                result = compiler(self._function)(*call)
        except Exception as error:
            if has_started:
                raise
            cause = getattr(error, "inner_exception", error)
            raise CaptureError(str(cause).strip().partition("\n")[0]) from None
        if result is MISSED:
            raise CaptureError("torch.compile is switched off")
        return result

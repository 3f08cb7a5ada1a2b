"""Has Dynamo record a block's forward, and runs the rewritten graph eagerly."""

import copy
import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from .._batch_norm.module import SyncBatchNorm
from .._torch import dynamo
from .._torch.modules import has_global_hooks, has_own_hooks
from .._torch.tracing import is_unwatched
from . import eager, patterns, report
from .classes import ClassGuard
from .nodes import LAYER

_ATTRIBUTE = "_syncnorm_capture"
_MOST_GRAPHS = 8  # Of one block in one mode. Each takes seconds to capture.


class Fusion:
    """What the blocks and layers of one fused model share. Pickles name this class."""

    def __init__(self) -> None:
        self.has_warned = self.has_run = False
        self.obstacles: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, ()

    def mark(self, layer: SyncBatchNorm, node: fx.Node, add_pass: Callable[..., None]) -> None:
        """Called while Dynamo traces a layer, for us or for the user's own torch.compile."""
        node.meta[LAYER] = weakref.ref(layer)
        if layer._origin is None:
            layer._last_dims = dynamo.example(node).dim()
        if not dynamo.is_our_capture():
            add_pass(_fuse_for_compiler)

    def warn(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"{message}. See syncnorm.fusion_report(model)", stacklevel=1)


def _fuse_for_compiler(graph: fx.GraphModule) -> None:
    for part in graph.modules():  # A checkpointed region has a graph of its own.
        if isinstance(part, fx.GraphModule):
            report.log(patterns.fuse(part.graph))
            part.recompile()


class Capture(dynamo.CallOverride):
    """Attaches itself to a block, in copies and unpickled models too. Pickles name this class."""

    def __init__(
        self, block: nn.Module | None, fusion: Fusion, captures: bool, is_model: bool
    ) -> None:
        self._block = (lambda: None) if block is None else weakref.ref(block)
        self._fusion, self._captures, self._is_model = fusion, captures, is_model
        self._graphs, self._classes = dynamo.Graphs(), ClassGuard(None)
        self._counts: Counter[tuple[bool, bool]] = Counter()  # By training and grad mode.
        if block is not None:
            vars(block)[_ATTRIBUTE] = self
            dynamo.override_call(block, self)

    def __reduce__(self) -> tuple[Any, ...]:
        block, cls = self._block(), type(self._block())
        # A module that pickles in its own way, as fx's do, cannot be named from within its state.
        is_usual = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
        return Capture, (block if is_usual else None, self._fusion, self._captures, self._is_model)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Capture":
        block, fusion = memo.get(id(self._block())), copy.deepcopy(self._fusion, memo)
        return Capture(block, fusion, self._captures, self._is_model)

    def module(self) -> Any:
        return self._block()

    def intercept(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_unwatched() or has_global_hooks():  # Dynamo does not guard against these hooks.
            return dynamo.call_with_hooks(block, None, args, kwargs)
        if not self._captures or "forward" in vars(block):
            result = dynamo.call_with_hooks(block, None, args, kwargs)
        elif has_own_hooks(block):  # They run as ever, outside the graph.
            forward = functools.partial(self._forward, block)
            result = dynamo.call_with_hooks(block, forward, args, kwargs)
        else:
            result = self._forward(block, *args, **kwargs)
        if self._is_model and not self._fusion.has_run:
            self._fusion.has_run = True
            if report.is_nothing_fused(block):
                self._fusion.warn("fuse_activations fused nothing in the model's first step")
        return result

    def _forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._classes.holds():
            self._graphs, self._classes = dynamo.Graphs(), ClassGuard(None)
        result = self._graphs.run(block, args, kwargs)
        if result is not dynamo.MISSED:
            return result
        mode = block.training, torch.is_grad_enabled()
        if self._counts[mode] > _MOST_GRAPHS:
            return type(block).forward(block, *args, **kwargs)
        try:
            _check_can_capture(block, self._counts[mode])
            self._classes = ClassGuard(block)
            result = self._graphs.capture_and_run(eager.compile_graph, block, args, kwargs)
            self._counts[mode] += 1
            return result
        except dynamo.CaptureError as error:
            obstacle = f"{type(block).__name__} cannot be captured: {error}"
        for layer in block.modules():
            self._fusion.obstacles[layer] = obstacle
        # If this raises too, the fault was the input's, and the next call gets another try.
        result = type(block).forward(block, *args, **kwargs)
        self._counts[mode] = _MOST_GRAPHS + 1
        self._fusion.warn(f"{obstacle}. What its own forward does runs unfused")
        return result


def _check_can_capture(block: nn.Module, graphs: int) -> None:
    if graphs == _MOST_GRAPHS:
        raise dynamo.CaptureError(f"it keeps changing, and has been captured {graphs} times")
    if any(map(dynamo.is_compiled, block.modules())):
        raise dynamo.CaptureError("a part of it is compiled, and would lose that")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise dynamo.CaptureError("it had no warm-up call before a CUDA graph was recorded")


def release(block: nn.Module) -> None:
    if vars(block).pop(_ATTRIBUTE, None) is not None:
        dynamo.restore_call(block)


# They run no code of a file's choosing, so `torch.load(weights_only=True)` may build them.
torch.serialization.add_safe_globals([Capture, Fusion])

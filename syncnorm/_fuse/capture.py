"""Stands in for the call of a fused model's block. Pickles name both classes."""

import copy
import functools
import re
import warnings
import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._batch_norm import fusion_state, mask_blocks
from .._batch_norm.module import SyncBatchNorm
from .._torch import calls, dynamo
from .._torch.autograd import has_saved_tensor_hooks
from .._torch.modules import has_global_hooks, has_own_hooks
from .._torch.tracing import has_function_modes, is_unwatched
from . import report

_WATCHED = "it ran under a global module hook, a mode or a tracer"
_CHECKPOINTED = (
    "it ran under saved-tensor hooks, as in a checkpoint with use_reentrant=False, whose two "
    "passes must make the same calls"
)
_TOO_SMALL = (
    "its block has too few norms, and too small an input, to pay for its guards in an eager step. "
    "fuse_activations(model, everywhere=True) fuses it all the same"
)
NEWEST_TORCH = 2, 16  # That the tables of what is accepted have been tested on.
_is_on_gpu = attrgetter("is_cuda")


def _untested_torch() -> str:
    """A newer Dynamo may record code in ways that the audit does not know."""
    version = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    newest = ".".join(map(str, NEWEST_TORCH))
    reason = f"torch {torch.__version__} is newer than {newest}, the last that fusion is tested on"
    return reason if version > NEWEST_TORCH else ""


class Fusion:
    """What the blocks and layers of one fused model share."""

    def __init__(self, lasts: bool = True) -> None:
        self.lasts = lasts  # Whether copies and pickles of the model are fused too.
        self.has_warned = self.has_run = self.has_left_small_blocks = False
        self.obstacles: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, ()

    def mark(self, layer: nn.Module, node: fx.Node, add_pass: Callable[..., None]) -> None:
        """Called while Dynamo traces a layer, for us or for the user's own torch.compile."""
        from . import nodes, patterns

        if reason := _untested_torch():
            fusion_state.of(layer)["_last_run"] = None, False, reason
            return self.warn(f"the model runs unfused, as {reason}")
        node.meta[nodes.LAYER] = weakref.ref(layer)
        if isinstance(layer, SyncBatchNorm) and layer._origin in (None, nn.SyncBatchNorm):
            layer._last_dims = dynamo.example(node).dim()
        if not dynamo.is_our_capture():
            add_pass(patterns.fuse_for_compiler)
        return None

    def look_back(self, model: nn.Module) -> None:
        """After each forward pass."""
        if self.has_left_small_blocks and torch.cuda.is_initialized():  # noqa: SIM102
            if torch.cuda.is_current_stream_capturing():
                warnings.warn(
                    "this CUDA graph holds small blocks that run unfused. A replay has no guards "
                    "to pay for, so use fuse_activations(model, everywhere=True)",
                    stacklevel=1,
                )
        if not self.has_run:
            self.has_run = True
            if report.is_nothing_fused(model):
                self.warn("fuse_activations fused nothing in the model's first step")

    def warn(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"{message}. See syncnorm.fusion_report(model)", stacklevel=1)


class Capture(calls.CallOverride):
    """Attaches itself to a block, in copies and unpickled models too."""

    def __init__(
        self,
        block: nn.Module | None,
        fusion: Fusion,
        captures: bool,
        is_model: bool,
        least: int = 0,
    ) -> None:
        """On a GPU, it leaves the block alone for an input of fewer than `least` elements."""
        self._block = (lambda: None) if block is None else weakref.ref(block)
        self._fusion, self._captures, self._is_model = fusion, captures, is_model
        self._least, self._is_left_alone = least, False
        self._obstacle: str | None = None  # The last that the block's norms have been told of.
        if block is not None:
            calls.override_call(block, self, fusion.lasts)

    def __reduce__(self) -> tuple[Any, ...]:
        block, cls = self._block(), type(self._block())
        # A module that pickles in its own way, as fx's do, cannot be named from within its state.
        is_usual = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
        settings = self._captures, self._is_model, self._least
        return Capture, (block if is_usual else None, self._fusion, *settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Capture":
        block, fusion = memo.get(id(self._block())), copy.deepcopy(self._fusion, memo)
        return Capture(block, fusion, self._captures, self._is_model, self._least)

    def module(self) -> Any:
        return self._block()

    def intercept(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._least:
            is_small = _is_small(args or kwargs.values(), self._least)
            if is_small != self._is_left_alone:
                self._leave_alone(block, is_small)
            if is_small:
                return calls.call_with_hooks(block, None, args, kwargs)
        # Dynamo guards against none of these.
        if not is_unwatched() or has_global_hooks() or has_function_modes():
            self._note(_WATCHED, block)
            return calls.call_with_hooks(block, None, args, kwargs)
        if mask_blocks.is_other_second_pass():  # A graph reads the masks that are in force.
            with mask_blocks.first_passes_masks():
                return self.intercept(block, args, kwargs)
        mask_blocks.note_call()
        if not self._captures or "forward" in vars(block):
            result = calls.call_with_hooks(block, None, args, kwargs)
        elif has_saved_tensor_hooks():
            self._note(_CHECKPOINTED, block)
            result = calls.call_with_hooks(block, None, args, kwargs)
            self._fusion.warn(f"{type(block).__name__} runs unfused: {_CHECKPOINTED}")
        elif has_own_hooks(block):  # They run as ever, outside the graph.
            forward = functools.partial(self._forward, block)
            result = calls.call_with_hooks(block, forward, args, kwargs)
        else:
            result = self._forward(block, *args, **kwargs)
        if self._is_model:
            self._fusion.look_back(block)
        return result

    def _leave_alone(self, block: nn.Module, is_left: bool) -> None:
        """The blocks inside it too, as even a look at each would slow a step by some percent."""
        self._is_left_alone = is_left
        for inner in filter(None, map(calls.override_of, block.modules())):
            inner.is_muted = is_left and inner is not self
        if is_left:
            self._note(_TOO_SMALL, block)
            self._fusion.has_left_small_blocks = True

    @functools.cached_property
    def _forward(self) -> Callable[..., Any]:
        if not (reason := _untested_torch()):
            try:
                from .forward import FusedForward

                return FusedForward(self._run_unfused)
            except ImportError as error:
                reason = f"torch {torch.__version__} lacks a part of Dynamo ({error})"
        return lambda block, /, *args, **kwargs: self._run_unfused(reason, block, args, kwargs)

    def _run_unfused(self, reason: str, block: nn.Module, args: Any, kwargs: Any) -> Any:
        obstacle = f"{type(block).__name__} cannot be captured: {reason}"
        is_news = self._note(obstacle, block)
        result = type(block).forward(block, *args, **kwargs)
        if is_news and report.has_uncaptured_norm(block):
            self._fusion.warn(f"{obstacle}. What its own forward does runs unfused")
        return result

    def _note(self, obstacle: str, block: nn.Module) -> bool:
        """Tells the block's norms, for the report. Returns whether they did not know."""
        if obstacle == self._obstacle:
            return False
        self._obstacle = obstacle
        self._fusion.obstacles.update(dict.fromkeys(block.modules(), obstacle))
        return True


def _is_small(arguments: Iterable[Any], least: int) -> bool:
    """By its first tensor."""
    for each in arguments:
        if type(each) is Tensor:
            return _is_on_gpu(each) and each.numel() < least
    return False


# They run no code of a file's choosing, so `torch.load(weights_only=True)` may build them.
torch.serialization.add_safe_globals([Capture, Fusion])

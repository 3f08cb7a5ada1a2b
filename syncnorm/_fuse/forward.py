"""A block's forward, as a fused graph where one is accepted, and else as it is written.

Importing this module imports Dynamo.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._torch.calls import is_compiled
from .._torch.dynamo_capture import MISSED, CaptureError, Graphs, has_default_stance
from .._torch.modules import has_hooks_for_errors, has_own_hooks
from . import eager
from .assumptions import Assumptions
from .audit import Audit

_MOST_GRAPHS = 8  # Of one block in one mode. Each takes seconds to capture.

_Mode = tuple[bool, bool]  # Training, and whether gradients are on.


class _Refusal(NamedTuple):
    reason: str
    hooked: list[nn.Module]  # The block gets another try once these have lost their hooks.

    def stands(self) -> bool:
        return not self.hooked or any(map(has_own_hooks, self.hooked))


class FusedForward:
    """`run_unfused` takes the reason, the block and its arguments."""

    def __init__(self, run_unfused: Callable[..., Any]) -> None:
        self._run_unfused = run_unfused
        self._graphs, self._assumptions = Graphs(), Assumptions()
        self._counts: Counter[_Mode] = Counter()
        self._refusals: dict[_Mode, _Refusal] = {}

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._assumptions.hold():
            self._graphs, self._assumptions = Graphs(), Assumptions()
        result = self._graphs.run(block, args, kwargs)
        if result is not MISSED:
            return result
        mode = block.training, torch.is_grad_enabled()
        if (refusal := self._refusals.get(mode)) and refusal.stands():
            return self._run_unfused(refusal.reason, block, args, kwargs)
        if reason := _reason_to_wait(block):
            return self._run_unfused(reason, block, args, kwargs)
        try:
            return self._capture_and_run(mode, block, args, kwargs)
        except CaptureError as error:
            reason = f"{error}{_parametrisations(block)}"
        # If this raises too, the fault was the input's, and the next call gets another try.
        result = self._run_unfused(reason, block, args, kwargs)
        parts = [*block.modules()][1:]
        self._refusals[mode] = _Refusal(reason, [*filter(has_own_hooks, parts)])
        return result

    def _capture_and_run(self, mode: _Mode, block: nn.Module, *call: Any) -> Any:
        if self._graphs.were_dropped():
            self._graphs, self._counts = Graphs(), Counter()
        if self._counts[mode] == _MOST_GRAPHS:
            raise CaptureError(f"it keeps changing, and has been captured {_MOST_GRAPHS} times")
        if any(map(is_compiled, block.modules())):
            raise CaptureError("a part of it is compiled, and would lose that")
        if any(map(has_hooks_for_errors, [*block.modules()][1:])):
            raise CaptureError("a part of it has a hook that must also run after an error")
        self._assumptions.add_block(block)
        audit = Audit(self._assumptions)
        try:
            result = self._graphs.capture_and_run(eager.compile_graph, audit, block, *call)
        except CaptureError as error:
            raise CaptureError(audit.refusal or error) from None
        self._counts[mode] += 1
        return result


def _reason_to_wait(block: nn.Module) -> str | None:
    """Why this call cannot capture the block, though a later one may."""
    if not has_default_stance():
        return "torch.compiler.set_stance is in force"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "it had no warm-up call before a CUDA graph was recorded"
    lazy = [part for part in block.modules() if isinstance(part, LazyModuleMixin)]
    if any(part.has_uninitialized_params() for part in lazy):  # type: ignore[misc]
        return "a lazy layer in it has yet to be initialised"
    return None


def _parametrisations(block: nn.Module) -> str:
    """For a reason, which may lie in code that the user has never seen."""
    names = {
        re.sub("(?<=[a-z])(?=[A-Z])", "_", type(each).__name__).strip("_").lower()
        for part in block.modules()
        if is_parametrized(part)
        for chain in part.get_submodule("parametrizations").children()
        for each in chain.children()
    }
    return f" (it has a layer parametrised by {', '.join(sorted(names))})" if names else ""

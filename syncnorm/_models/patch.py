"""Gives `nn.SyncBatchNorm` our forward. The class stays the one that other libraries know."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._batch_norm.module import run_layer
from .._exchange import debug, names
from .._torch.distributed import DDP_CPU_CHECK
from .._torch.tracing import run_while_tracing

_torchs_forward = nn.SyncBatchNorm.forward
_originals: dict[tuple[type, str], Any] = {}
_marks: list[str] = []


def patch() -> None:
    """Makes `nn.SyncBatchNorm`, and every subclass that calls its forward, run on our kernels.

    It holds for layers that exist already too. Calling it again changes nothing.
    """
    replacements = {(nn.SyncBatchNorm, "forward"): forward}
    if hasattr(DistributedDataParallel, DDP_CPU_CHECK):  # Our forward runs on the CPU too.
        replacements[DistributedDataParallel, DDP_CPU_CHECK] = lambda *_: None  # type: ignore[index,assignment]
    for (cls, name), replacement in replacements.items():
        if (cls, name) not in _originals:
            _originals[cls, name] = getattr(cls, name)
            setattr(cls, name, replacement)


def unpatch() -> None:
    """Undoes `patch`. Calling it again changes nothing."""
    while _originals:
        (cls, name), original = _originals.popitem()
        setattr(cls, name, original)


def patch_for_launcher(mark: str) -> None:
    """The file `mark` is removed when a layer first runs."""
    _marks.append(mark)
    patch()


@run_while_tracing
def _note_use() -> None:
    while _marks:
        with contextlib.suppress(OSError):
            os.remove(_marks.pop())


def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    if isinstance(input, Tensor) and not (input.is_cuda or input.is_cpu):
        return _torchs_forward(self, input)  # torch also runs on other accelerators.
    _note_use()
    if debug.watcher is not None and not hasattr(self, "_name"):
        torch.compiler.disable(names.name_layers)(self)
    return run_layer(self, input)


def is_torchs_forward(function: Any) -> bool:
    """Whether it is the forward of `nn.SyncBatchNorm`, patched or not."""
    return function in (forward, _torchs_forward, nn.SyncBatchNorm.forward)

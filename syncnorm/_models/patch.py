"""Gives `nn.SyncBatchNorm` our forward. The class stays the one that other libraries know."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from .._batch_norm import notes
from .._batch_norm.module import run_layer
from .._distributed import binding
from .._distributed.ddp import review, review_all
from .._fuse import fuse_for_now, fusion_report, unfuse
from .._torch import ddp as private
from .._torch.calls import uncompiled
from .._torch.dynamo import announce_call
from .._torch.modules import BatchNormBase
from .._torch.tracing import run_while_tracing

_torchs_forward = nn.SyncBatchNorm.forward
_replaced: dict[tuple[type, str], tuple[Any, Any]] = {}  # The original, and what stands for it.
_marks: list[str] = []
_fused: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_unreported: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_fuses = _is_launched = False


def patch(*, fuse: bool = False) -> None:
    """Makes `nn.SyncBatchNorm`, and every subclass that calls its forward, run on our kernels.

    It holds for layers that exist already too. With `fuse`, a model also gets
    `fuse_activations` when DDP wraps it, though its copies and pickles do not.
    Calling it again undoes nothing.
    """
    global _fuses
    _fuses = _fuses or bool(fuse)
    _replace(nn.SyncBatchNorm, "forward", lambda _: forward)
    _replace(DistributedDataParallel, private.CPU_CHECK, lambda _: review)  # Ours can.
    if _fuses or _is_launched:
        _replace(DistributedDataParallel, "__init__", _then_take_model)
        _replace(DistributedDataParallel, private.END_OF_FORWARD, _then_report)
    binding.classes.add(nn.SyncBatchNorm)
    review_all()


def _replace(cls: type, name: str, wrap: Callable[[Any], Any]) -> None:
    if (cls, name) not in _replaced and (original := getattr(cls, name, None)):
        _replaced[cls, name] = original, wrap(original)
        setattr(cls, name, _replaced[cls, name][1])


def unpatch() -> None:
    """Undoes `patch`. Calling it again changes nothing."""
    global _fuses
    _fuses = notes.is_used = False
    while _fused:
        unfuse(_fused.pop())
    binding.classes.discard(nn.SyncBatchNorm)
    review_all()
    _unreported.clear()
    while _replaced:
        (cls, name), (original, ours) = _replaced.popitem()
        if cls is nn.SyncBatchNorm or getattr(cls, name) is ours:  # Or it has been wrapped since.
            setattr(cls, name, original)


def patch_for_launcher(mark: str, fuse: bool) -> None:
    """The file `mark` is removed when a layer first runs, or the user is told that none will."""
    global _is_launched
    _marks.append(mark)
    _is_launched = True
    patch(fuse=fuse)


@run_while_tracing
def _remove_mark() -> None:
    while _marks:
        with contextlib.suppress(OSError):
            os.remove(_marks.pop())


def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    if isinstance(input, Tensor) and input.device.type not in ("cuda", "cpu"):
        return _torchs_forward(self, input)  # torch also runs on other accelerators.
    _remove_mark()
    output = run_layer(self, input)
    if notes.is_used and is_dynamo_compiling():
        announce_call(self, output, notes.tell_fusion)
    elif notes.is_used:
        notes.of(self)["_last_run"] = None, False, None
    return output


def is_torchs_forward(function: Any) -> bool:
    """Whether it is the forward of `nn.SyncBatchNorm`, patched or not."""
    return function in (forward, _torchs_forward, nn.SyncBatchNorm.forward)


def _then_take_model(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def __init__(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        construct(ddp, *args, **kwargs)
        model = uncompiled(ddp.module)
        if layers := binding.layers_of(model):
            _unreported.add(ddp)
            if _fuses and not any(notes.of(layer).get("_fusion") for layer in layers.values()):
                _fused.add(fuse_for_now(model))
        elif _is_launched and (count := sum(isinstance(m, BatchNormBase) for m in model.modules())):
            _remove_mark()
            _say(
                f"warning: DDP has wrapped a {type(model).__name__} with {count} batch norms, and "
                "none is an nn.SyncBatchNorm, so syncnorm is not used for it. Is the script's own "
                "switch for it on, such as --sync-bn or sync_batchnorm=True?"
            )

    return __init__


def _then_report(end: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    report = private.unseen(_report_first_step)

    @functools.wraps(end)
    def end_of_forward(ddp: Any, output: Any) -> Any:
        if not private.is_traced_whole(ddp):
            report(ddp)
        return end(ddp, output)

    return end_of_forward


def _report_first_step(ddp: Any) -> None:
    if ddp in _unreported and ddp.training:
        _unreported.discard(ddp)
        _remove_mark()
        model = uncompiled(ddp.module)
        layers = {name for name, layer in binding.layers_of(model).items() if layer.training}
        fused = {name for name, line in fusion_report(model).items() if line.startswith("fused")}
        _say(f"{len(layers)} layers are synchronised, and {len(fused & layers)} are fused")


def _say(message: str) -> None:
    if dist.get_rank() == 0:
        print(f"syncnorm: {message}", file=sys.stderr, flush=True)

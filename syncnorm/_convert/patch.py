"""Puts torch's own layers on our code. Their classes stay the ones that other libraries know."""

import contextlib
import os
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._batch_norm import fusion_state
from .._batch_norm.forward import BLOCK_ATTRIBUTES, is_supported, run_layer
from .._distributed import binding, ddp
from .._fuse import fuse_for_now, unfuse
from .._torch import ddp as private
from .._torch import fsdp
from .._torch.calls import uncompiled
from .._torch.changes import Changes
from .._torch.modules import BatchNormBase
from .._torch.tracing import run_while_tracing
from . import status
from .plain_layers import PlainLayers

_torchs_forward = nn.SyncBatchNorm.forward


class _Patch:
    """What `patch` has done, and does to each model that DDP or FSDP wraps."""

    def __init__(self) -> None:
        self.changes, self.undo = Changes(), contextlib.ExitStack()
        self.plain: PlainLayers | None = None
        self.fused: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.changes.replace(nn.SyncBatchNorm, "forward", lambda _: forward)
        self.changes.replace(DistributedDataParallel, private.CPU_CHECK, lambda _: ddp.review)
        for name in BLOCK_ATTRIBUTES:
            # Without a default, each check of a graph's guards raises an error for each layer.
            self.changes.set(BatchNormBase, name, None)
        self.undo.enter_context(fsdp.noting_shards(self._take_shard))
        binding.classes.add(nn.SyncBatchNorm)

    def take(self, model: nn.Module, group: Any) -> None:
        if self.plain is not None:
            self.plain.synchronise(model, None if group is dist.group.WORLD else group)
        layers = binding.layers_of(model := uncompiled(model)).values()
        if layers:
            _remove_mark()
        # FSDP wraps from the inside out. What the user has fused stays as it is.
        fusions = [fusion_state.of(layer).get("_fusion") for layer in layers]
        if status.wants_fusion and layers and not any(each and each.lasts for each in fusions):
            self.fused.add(fuse_for_now(model))

    def _take_shard(self, model: nn.Module) -> None:
        """`fully_shard` has not noted its mesh yet, so the group is put right at the first call."""
        self.take(model, None)
        binding.bind(layers := binding.layers_of(model), is_wrapped=True)
        if layers:
            status.expect_from_fsdp(model, model)

        def put_right(model: nn.Module, _: Any) -> None:
            hook.remove()
            if self.plain is not None and (group := fsdp.group_of(model)) is not dist.group.WORLD:
                self.plain.synchronise(model, group)

        if layers and self.plain is not None:
            hook = self.undo.enter_context(
                model.register_forward_pre_hook(private.unseen(put_right))
            )

    def end(self) -> None:
        self.undo.close()
        for model in self.fused:
            unfuse(model)
        if self.plain is not None:
            self.plain.release()
        self.changes.undo()
        nn.SyncBatchNorm.forward = _torchs_forward  # type: ignore[method-assign]
        binding.classes.discard(nn.SyncBatchNorm)


_patch: _Patch | None = None
_marks: list[str] = []
_is_launched = _has_said_undone = False


def patch(*, fuse: bool = False, convert: bool = False) -> None:
    """Makes `nn.SyncBatchNorm`, and every subclass that calls its forward, run on our kernels.

    That holds for layers that exist already too. The options act on each model that DDP or FSDP
    wraps from now on, though not on its copies and pickles. `convert` synchronises all of its batch
    norms, and `fuse` applies `fuse_activations`. Calling it again undoes nothing.
    """
    global _patch
    _patch = _patch or _Patch()
    status.wants_fusion |= bool(fuse)
    if convert and _patch.plain is None:
        _patch.plain = PlainLayers(_patch.changes)
    review_wrapped_models()


def unpatch() -> None:
    """Undoes `patch`. Calling it again changes nothing."""
    global _patch
    if _patch is not None:
        _patch.end()
        _patch, status.wants_fusion = None, False
        status.forget()
        review_wrapped_models()


def review_wrapped_models() -> None:
    """After a change to which layers run on our code."""
    global _has_said_undone
    _has_said_undone = False
    for each in ddp.review_all():
        status.expect_from_ddp(each)


def patch_for_launcher(mark: str, fuse: bool, convert: bool) -> None:
    """The file `mark` is removed when a layer first runs, or the user is told that none will."""
    global _is_launched
    _marks.append(mark)
    _is_launched = True
    patch(fuse=fuse, convert=convert)


@run_while_tracing
def _remove_mark() -> None:
    while _marks:
        with contextlib.suppress(OSError):
            os.remove(_marks.pop())


def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    if isinstance(input, Tensor) and not is_supported(input):
        return _torchs_forward(self, input)
    _remove_mark()
    return fusion_state.after_call(self, run_layer(self, input), None)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "module" and isinstance(parent, DistributedDataParallel):
        _on_ddp(parent, child)
    elif name == private.FSDP_CHILD:
        if _patch is not None:
            _patch.take(child, fsdp.group_of(parent))
        if layers := binding.layers_of(child):
            binding.bind(layers, is_wrapped=True)
            status.expect_from_fsdp(parent, child)
    elif type(child) is nn.SyncBatchNorm and _patch is None:
        _say_if_undone(getattr(parent, name, None))


register_module_module_registration_hook(_on_registration)


def _on_ddp(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    if _patch is not None:
        _patch.take(model, wrapper.process_group)
    if ddp.review(wrapper, model):
        status.expect_from_ddp(wrapper)
    elif _patch is not None and _patch.plain is not None and status.norms_of(model):
        _remove_mark()
        status.report(model)
    elif _is_launched and (count := len(status.norms_of(model))):
        _remove_mark()
        status.say(
            f"warning: DDP has wrapped a {type(model).__name__} with {count} batch norms, and none "
            "is an nn.SyncBatchNorm, so syncnorm is not used for it. Pass --convert, or "
            "turn on the script's own switch, such as --sync-bn or sync_batchnorm=True"
        )
        status.report(model)


def _say_if_undone(replaced: Any) -> None:
    global _has_said_undone
    if isinstance(replaced, binding.Synchronised) and not _has_said_undone:
        _has_said_undone = True
        status.say(
            "warning: torch's converter has replaced our layers, which no longer run on syncnorm. "
            "Drop that call, such as Lightning's sync_batchnorm=True, or call syncnorm.patch()"
        )

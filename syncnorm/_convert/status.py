"""The lines that rank 0 prints after a model's first training pass."""

import atexit
import functools
import sys
import weakref
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._batch_norm import first_pass, fusion_state
from .._distributed import binding, job
from .._fuse import fusion_report
from .._torch import ddp as private
from .._torch.calls import uncompiled
from .._torch.fsdp import sharded_modules
from .._torch.modules import BatchNormBase

_MOST_NAMED = 8  # Of the layers that are unfused for one reason.
_reported: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Layers.
_expected: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()  # Wrappers.
_waiting: "weakref.WeakSet[job.Job]" = weakref.WeakSet()
wants_fusion = False  # `patch` has been asked for it.


def say(message: str, rank: int | None = None) -> None:
    if not (dist.get_rank() if rank is None and dist.is_initialized() else rank):
        print(f"syncnorm: {message}", file=sys.stderr, flush=True)


def norms_of(model: nn.Module) -> dict[str, Any]:
    found = uncompiled(model).named_modules()
    return {name: each for name, each in found if _is_norm(each)}


def _is_norm(module: nn.Module) -> bool:
    """TorchScript keeps only the name of a layer's class."""
    is_scripted = "BatchNorm" in getattr(module, "original_name", "")
    return isinstance(module, BatchNormBase) or (is_scripted and hasattr(module, "momentum"))


def _why_local(layer: Any) -> str:
    if not binding.runs_here(layer):
        if isinstance(layer, nn.SyncBatchNorm):
            return "torch synchronises it, not syncnorm"
        is_plain = isinstance(layer, BatchNormBase)
        return "it is a plain batch norm: use --convert" if is_plain else "it is in TorchScript"
    if first_pass.is_local(layer):
        return "it is inside syncnorm.local"
    if fusion_state.of(layer).get("_last_run", True) is None:
        return "its forward calls neither F.batch_norm nor torch.batch_norm"
    return ""


def _listed(reasons: dict[str, str], most: int | None = None) -> str:
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(repr(binding.unwrapped(name)))
    parts = []
    for reason, names in by_reason.items():
        rest = f" and {len(names) - most} more" if most and len(names) > most else ""
        parts.append(f"{', '.join(names[:most])}{rest} ({reason})")
    return "; ".join(parts)


def report(model: nn.Module, rank: int | None = None) -> None:
    norms, lines = norms_of(model), fusion_report(uncompiled(model))
    _reported.update(norms.values())
    reasons = {name: _why_local(layer) for name, layer in norms.items() if layer.training}
    local = {name: reason for name, reason in reasons.items() if reason}
    ours = [name for name in reasons if name not in local]
    fused = [name for name in ours if lines.get(name, "").startswith("fused")]
    counts = f"{len(ours)} of {len(norms)} batch norms are synchronised"
    say(f"{counts}, and {len(fused)} are fused", rank)
    if local:
        say(f"not synchronised: {_listed(local)}", rank)
    unfused = {}
    for name in [name for name in ours if name not in fused]:
        if fusion_state.of(norms[name]).get("_fusion") is not None:
            unfused[name] = lines.get(name, "it has not run").removeprefix("not fused: ")
        elif wants_fusion:
            unfused[name] = "neither DDP nor FSDP has wrapped the model: call fuse_activations"
    if unfused:
        say(f"not fused: {_listed(unfused, _MOST_NAMED)}", rank)


def _has_reported(model: nn.Module) -> bool:
    """After a pass, which it reports if that was the first one in training."""
    norms = norms_of(model).values()
    if all(each in _reported for each in norms):
        return True
    is_training = any(each.training and not first_pass.is_local(each) for each in norms)
    is_frozen = not any(each.training for each in norms)
    if is_training or (is_frozen and model.training and torch.is_grad_enabled()):
        report(model)
        return True
    return False


def expect_from_ddp(ddp: Any) -> None:
    """For one that has our layers. Unlike a hook, the attribute stays out of its pickles."""
    reference: Any = weakref.ref(ddp)

    def end_of_forward(output: Any) -> Any:
        ddp = reference()
        if _has_reported(ddp.module):
            del vars(ddp)[private.END_OF_FORWARD]
        return getattr(type(ddp), private.END_OF_FORWARD)(ddp, output)

    if not private.is_traced_whole(ddp):
        vars(ddp)[private.END_OF_FORWARD] = private.unseen(end_of_forward)


def expect_from_fsdp(wrapper: nn.Module, model: nn.Module) -> None:
    """It wraps from the inside out, and the outermost wrapper speaks."""

    def hook(wrapper: nn.Module, *_: Any) -> None:
        if _has_reported(wrapper):
            _expected.pop(wrapper).remove()

    for inner in [each for each in (wrapper, *model.modules()) if each in _expected]:
        _expected.pop(inner).remove()
    _expected[wrapper] = wrapper.register_forward_hook(private.unseen(hook))


def forget() -> None:
    while _expected:
        _expected.popitem()[1].remove()


def _on_first_use(of: job.Job) -> None:
    """Without a wrapper that we can see, as under DeepSpeed, the end of the pass is not known. So
    the lines come after the optimiser's first step, or else when the job ends."""
    running = private.running_ddp()
    if (
        of in _waiting
        or (running is not None and not private.is_traced_whole(running))
        or _expected
    ):
        return
    if sharded := [each for each in sharded_modules() if binding.layers_of(each)]:
        return expect_from_fsdp(sharded[-1], sharded[-1])
    rank = dist.get_rank() if dist.is_initialized() else 0

    @functools.cache
    def report_all() -> None:
        atexit.unregister(report_all)
        models = [(norms_of(each), each) for each in binding.all_modules() if _holds_news(each)]
        for _, model in sorted(models, key=lambda pair: -len(pair[0])):
            if _holds_news(model):
                report(model, rank)

    if rank == 0:
        _waiting.add(of)
        atexit.register(report_all)
        of.undo.callback(report_all)
        of.undo.enter_context(
            register_optimizer_step_post_hook(private.unseen(lambda *_: report_all()))
        )
    return None


def _holds_news(model: nn.Module) -> bool:
    """Whether it is a model with a synchronised layer that has run, and is in no report."""
    if isinstance(model, BatchNormBase) or "_modules" not in vars(model):
        return False
    layers = binding.layers_of(model).values()
    return any(
        m.training and m not in _reported and fusion_state.of(m).get("_last_run") for m in layers
    )


job.on_first_use.append(_on_first_use)

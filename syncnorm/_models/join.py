"""Lets a model with synchronised layers train on under `Join` while ranks run out of data."""

import functools
import weakref
from collections import defaultdict
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from .._exchange import attendance, groups, members, names, siblings
from .._exchange.ddp import joined, watch_ddp
from .._torch.calls import uncompiled
from .._torch.ddp import joinables_of, receiving_gradients, trains_on_in_join

_Model = TypeVar("_Model", bound=nn.Module)
_joinable: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_rolls: "weakref.WeakKeyDictionary[Join, attendance.Roll]" = weakref.WeakKeyDictionary()


def joinable(ddp: _Model) -> _Model:
    """Makes `ddp.join()`, and any `Join` that lists `ddp`, train on every batch. Returns `ddp`.

    A step's statistics are those of the ranks that still have data. At the end all ranks hold the
    same parameters and running statistics. Every rank must call it, before the join.
    """
    model = uncompiled(ddp)
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"ddp must be a DistributedDataParallel, not {type(model).__name__}")
    ours = names.layers_of(model.module)
    for name, layer in model.module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm) and name not in ours:
            raise ValueError(
                f"layer {name!r} of ddp is torch's own nn.SyncBatchNorm, which waits for all "
                "ranks: call syncnorm.convert_sync_batchnorm or syncnorm.patch first"
            )
    watch_joins()
    _joinable.add(model)
    return ddp


@functools.cache
def watch_joins() -> None:
    """A join hook would not do: it runs only after the rank has entered DDP's collectives, and not
    at all after an error."""
    enter, leave = Join.__enter__, Join.__exit__

    def __enter__(join: Join) -> Any:
        _begin(join)
        return enter(join)

    def __exit__(join: Join, error_type: Any, *error: Any) -> Any:
        if (roll := _rolls.pop(join, None)) is None:
            return leave(join, error_type, *error)
        try:
            if error_type is None:
                roll.call(is_leaving=True)
        finally:
            _end()
        is_sharded = any(isinstance(each, torch.optim.Optimizer) for each in joinables_of(join))
        with ExitStack() as stack:
            for model in _models_of(join) if is_sharded else ():
                stack.enter_context(receiving_gradients(model))
            leave(join, error_type, *error)
        return None if error_type else _share_running_statistics(_models_of(join), roll.calls)

    Join.__enter__, Join.__exit__ = __enter__, __exit__  # type: ignore[method-assign,assignment]


def _models_of(join: Join) -> list[Any]:
    listed = map(uncompiled, joinables_of(join))
    return [each for each in listed if isinstance(each, DistributedDataParallel)]


def _begin(join: Join) -> None:
    models, is_patched = _models_of(join), nn.SyncBatchNorm in names.classes
    if attendance.roll is not None or not any(is_patched or m in _joinable for m in models):
        return
    joined.update(models)
    group = models[0].process_group
    if group.size() == 1 or not trains_on_in_join(models[0]):
        return
    if not siblings.is_possible(group):
        joined.difference_update(models)
        return
    watch_ddp()
    roll = attendance.Roll(group)
    roll.call(objection=_objection(models, {*groups.ranks(group)}))
    attendance.roll = _rolls[join] = roll


def _objection(models: list[Any], ranks: set[int]) -> str:
    for model in models:
        for name, layer in names.layers_of(model.module).items():
            asked = groups.resolve(layer.process_group) if layer.training else None
            if asked is not None and not ranks.issuperset(members.ranks_of(asked, name)):
                return f"{names.called(name)} is synchronised with ranks that are not in the join"
    return ""


def _end() -> None:
    attendance.roll = None
    siblings.release(in_step=False)


@torch.no_grad()
def _share_running_statistics(models: list[Any], steps: int) -> None:
    """From a rank that ran to the end. DDP leaves them out unless it broadcasts buffers."""
    group, device = models[0].process_group, models[0].join_device
    by_type = defaultdict(list)
    for model in models:
        for name, layer in names.layers_of(model.module).items():
            for full_name, buffer in layer.named_buffers(name, recurse=False):
                if full_name not in model.parameters_to_ignore:
                    by_type[buffer.dtype].append(buffer)
    last = torch.tensor([steps * group.size() + group.rank()], device=device)
    dist.all_reduce(last, dist.ReduceOp.MAX, group)
    source = dist.get_global_rank(group, int(last) % group.size())
    for buffers in by_type.values():
        flat = torch.cat([buffer.flatten().to(device) for buffer in buffers])
        dist.broadcast(flat, source, group)
        for buffer, values in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(values.view_as(buffer))

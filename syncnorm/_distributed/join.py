"""Lets a model with synchronised layers train on under `Join` while ranks run out of data.

A rank that has finished cannot know which layers the others will run, so it runs none. The ranks
answer a roll call before each step, and the layers use a group of those that remain. The calls go
through the store, so they have no place among the collectives that the ranks could disagree on.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._torch.autograd import in_backward
from .._torch.ddp import join_settings, on_next_join, running_ddp
from . import binding, communicators, groups
from .job import Job, job_of, jobs

_CAPTURED = (
    "a CUDA graph has captured a synchronised layer, and its replays would wait for ranks that "
    "have run out of data. Delete the graph before the join, and capture none inside it"
)
_LEAVES = "leaves"


class Roll:
    def __init__(self, job: Job, stops_all: bool) -> None:
        """`stops_all` says that the first rank to run out ends the join."""
        self.job, self._stops_all, self.calls = job, stops_all, 0
        self._ballot = job.ballot("join", "the join's next step, or its end,")
        self.absent: frozenset[int] = frozenset()
        self.exchanges: dict[Job, dict[Any, Any]] = {}  # Those of the ranks that are present.

    def is_due(self) -> bool:
        """A layer outside DDP's forward, such as a teacher's, may be the first of a new step."""
        return running_ddp() is None and not in_backward()

    def call(self, objection: str = "") -> None:
        """An objection is raised on all that answer: at the first call, or once any has left."""
        self.calls, ballot = self.calls + 1, self._ballot
        ballot.timeout = self.job.timeout()
        objection = objection or _CAPTURED * self.job.has_captures()
        answers = ballot.gather(self.calls, None if self._stops_all else objection or None)
        if leaving := {rank for rank, answer in answers.items() if answer == _LEAVES}:
            self.absent, self.exchanges = self.absent | leaving, {}
            ballot.ranks = [rank for rank in ballot.ranks if rank not in leaving]
        for rank, answer in answers.items():
            if answer != _LEAVES and (self.absent or self.calls == 1):
                raise RuntimeError(f"syncnorm cannot run this join: on rank {rank}, {answer}")

    def leave(self, device: torch.device) -> None:
        """It waits for no answer, as the others may be in a collective that waits for this rank."""
        if device.type == "cuda":  # The others may then end the groups that it was in.
            torch.cuda.synchronize(device)
        self._ballot.post(self.calls + 1, _LEAVES)
        self._ballot.leave(self.calls + 1)


def take_next_join(ddp: Any, hook: Any) -> Any:
    """For the hook of a model that the `Join` under construction lists. Hooks alone would not do:
    they run only after a collective with the ranks that remain, and not at all after an error."""

    def take(join: Any) -> None:
        if not hasattr(join, "synchronised_models"):
            cls: Any = type(join)
            join.__class__, join.synchronised_models = _with_roll_calls(cls), []
        join.synchronised_models.insert(0, ddp)

    on_next_join(take, hook)
    return hook


@functools.cache
def _with_roll_calls(base: Any) -> type:
    class Join(base):
        def __enter__(self) -> Any:
            self.roll = _begin(self.synchronised_models)
            return super().__enter__()

        def __exit__(self, error_type: Any, *error: Any) -> Any:
            if (roll := self.roll) is None:
                return super().__exit__(error_type, *error)
            first, world = self.synchronised_models[0], roll.job.world
            try:
                if error_type is None:
                    roll.leave(first.join_device)
                world.roll = None
                result = super().__exit__(error_type, *error)
                if error_type is None:
                    _share_running_statistics(self.synchronised_models, roll.calls)
                return result
            finally:
                world.roll = self.roll = None
                for job in [*jobs.values()]:
                    job.end_passing_groups(is_over=True)

    return Join


def _begin(models: list[Any]) -> Roll | None:
    group, (is_enabled, stops_all) = models[0].process_group, join_settings(models[0])
    job = job_of(group)
    is_possible = communicators.backend_for(group, next(models[0].parameters()).get_device())
    if not (is_enabled and is_possible and group.size() > 1) or job.world.roll is not None:
        return None
    roll = Roll(job, stops_all)
    roll.call(_objection(models, {*groups.ranks(group)}))
    job.world.roll = roll
    return roll


def _objection(models: list[Any], ranks: set[int]) -> str:
    for model in models:
        if problem := unpatched_layer(model.module):
            return problem
        for name, layer in binding.layers_of(model.module).items():
            asked = groups.resolve(layer.process_group) if layer.training else None
            job = asked and job_of(groups.parent(asked))
            if job and not ranks.issuperset(job.ranks(isinstance(asked, str), name)):
                return f"{binding.called(name)} is synchronised with ranks that are not in the join"
    return ""


def unpatched_layer(model: nn.Module) -> str:
    ours = binding.layers_of(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.SyncBatchNorm) and name not in ours:
            return (
                f"layer {name!r} of ddp is torch's own nn.SyncBatchNorm, which waits for all "
                "ranks: call syncnorm.convert_sync_batchnorm or syncnorm.patch first"
            )
    return ""


@torch.no_grad()
def _share_running_statistics(models: list[Any], steps: int) -> None:
    """From a rank that ran to the end. DDP leaves them out unless it broadcasts buffers."""
    group, device = models[0].process_group, models[0].join_device
    by_type = defaultdict(list)
    for model in models:
        for name, layer in binding.layers_of(model.module).items():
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

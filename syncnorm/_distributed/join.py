"""Lets a model with synchronised layers train on under `Join` while ranks run out of data.

A rank that has finished cannot know which layers the others will run, so it runs none. The ranks
answer a roll call before each step, and the layers use a group of those that remain. The calls go
through the store, so they have no place among the collectives that the ranks could disagree on.
"""

import functools
from typing import Any

import torch
from torch import nn

from .._cuda import graphs
from .._torch.autograd import in_backward
from .._torch.ddp import join_settings, on_next_join, running_ddp, share_after_join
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
        self.job, self._stops_all, self._calls = job, stops_all, 0
        self._ballot = job.ballot("join", "the join's next step, or its end,")
        self.absent: frozenset[int] = frozenset()

    def _set_absent(self, ranks: frozenset[int]) -> None:
        self.absent = ranks
        for job in jobs.values():
            job.exchanges.clear()

    def is_due(self) -> bool:
        """A layer outside DDP's forward, such as a teacher's, may be the first of a new step."""
        return running_ddp() is None and not in_backward()

    def call(self, objection: str = "") -> None:
        """An objection is raised on all that answer: at the first call, or once any has left."""
        self._calls, ballot = self._calls + 1, self._ballot
        ballot.timeout = self.job.timeout()
        if graphs.forget_dead(self.job.world.captures):
            objection = objection or _CAPTURED
        answers = ballot.gather(self._calls, None if self._stops_all else objection or None)
        if leaving := {rank for rank, answer in answers.items() if answer == _LEAVES}:
            self._set_absent(self.absent | leaving)
            ballot.ranks = [rank for rank in ballot.ranks if rank not in leaving]
        for rank, answer in answers.items():
            if answer != _LEAVES and (self.absent or self._calls == 1):
                raise RuntimeError(f"syncnorm cannot run this join: on rank {rank}, {answer}")

    def leave(self, has_run_out: bool, device: torch.device) -> None:
        """It waits for no answer, as the others may be in a collective that waits for this rank."""
        self.job.world.roll = None
        self._set_absent(frozenset())
        if has_run_out:
            if device.type == "cuda":  # The others may then end the groups that it was in.
                torch.cuda.synchronize(device)
            self._ballot.post(self._calls + 1, _LEAVES)
            self._ballot.leave(self._calls + 1)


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
            try:
                roll.leave(error_type is None, self.synchronised_models[0].join_device)
                super().__exit__(error_type, *error)
                if error_type is None:
                    _share_running_statistics(self.synchronised_models)
            finally:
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
            asked = binding.group_of(layer) if layer.training else None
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


def _share_running_statistics(models: list[Any]) -> None:
    """From a rank that ran to the end. DDP leaves them out unless it broadcasts buffers."""
    for model in models:
        layers = binding.layers_of(model.module).items()
        named = [each for name, layer in layers for each in layer.named_buffers(name, False)]
        share_after_join(model, [b for name, b in named if name not in model.parameters_to_ignore])

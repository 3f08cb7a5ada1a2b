"""Runs one DDP job twice: with our layers, and as its control with torch's plain ones.

So that both have the same statistics, a rank of the control feeds its layers the batches of all
ranks that have one, and takes its loss from its own rows. All is float64.
"""

import collections
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from oracle import random
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import syncnorm

RETURNS = "tensor", "dict", "dataclass", "attribute"
OPTIMISERS = "sgd", "adamw", "zero sgd", "zero adamw"


@dataclass(frozen=True)
class Recipe:
    """A set is one of ranks."""

    returns: str = "tensor"
    skip_early: frozenset = frozenset()  # They leave out a layer ahead of a norm,
    skip_late: frozenset = frozenset()  # or one behind it.
    has_spare: bool = False  # A layer that no rank uses.
    needs_gradient: frozenset = frozenset()
    accumulates: int = 1
    forwards: int = 1  # Before each backward.
    names_inputs: bool = False  # backward(inputs=...)
    hooks: bool = False
    optimiser: str = "sgd"
    clips: bool = False
    scales: bool = False
    lengths: tuple = ()  # Each rank's number of optimiser steps, in a join. Without, it is two.
    counter: str = ""  # A joinable of the user's, "first" or "last".
    broadcasts: bool = True


@dataclass
class Output:
    loss: torch.Tensor


class Net(nn.Module):
    """Left alone, a rank that skips `early` would start its bucket ahead of the norm's backward."""

    def __init__(self, recipe):
        super().__init__()
        torch.manual_seed(1)
        self.recipe, self.entry, self.norm = recipe, nn.BatchNorm1d(32), nn.BatchNorm1d(32)
        self.head, self.late, self.early = (nn.Linear(32, 32) for _ in range(3))
        self.spare = nn.Linear(32, 32) if recipe.has_spare else None

    def forward(self, parts, me, returns):
        sizes, recipe = [len(x) for x in parts.values()], self.recipe
        rows = zip(parts, self.entry(torch.cat([*parts.values()])).split(sizes), strict=True)
        rows = [x.sin() if rank in recipe.skip_early else self.early(x).sin() for rank, x in rows]
        mine = self.head(self.norm(torch.cat(rows)).split(sizes)[[*parts].index(me)])
        mine = mine if me in recipe.skip_late else self.late(mine.tanh())
        self.loss = loss = (mine - 1).square().sum() / 100
        return {"tensor": loss, "dict": {"loss": loss}, "dataclass": Output(loss)}.get(
            returns, mine
        )


class Counter(Joinable):
    """As in torch's tutorial: it counts the batches of all ranks, by an all-reduce of its own."""

    def __init__(self, device):
        super().__init__()
        self.count = torch.zeros(1, device=device)

    def __call__(self):
        Join.notify_join_context(self)
        self.add(1)

    def add(self, batches):
        dist.all_reduce(total := torch.full_like(self.count, batches))
        self.count += total

    def join_hook(self, **_):
        hook = JoinHook()
        hook.main_hook = lambda: self.add(0)
        return hook

    join_device = property(lambda self: self.count.device)
    join_process_group = property(lambda self: dist.group.WORLD)


def count_calls(net, calls):
    """The control's `early` also serves the other ranks' rows, so it is left out."""
    watched = {n: p for n, p in net.named_parameters() if not n.startswith("early")}
    nodes = [get_gradient_edge(each).node for each in watched.values()]
    for (name, parameter), node in zip(watched.items(), nodes, strict=True):
        parameter.register_hook(lambda g, n=name: calls.update([(n, "tensor", g is None)]))
        parameter.register_post_accumulate_grad_hook(lambda _, n=name: calls.update([(n, "after")]))
        node.register_hook(lambda *_, n=name: calls.update([(n, "accumulator")]))
    register_multi_grad_hook(
        [*watched.values()], lambda grads: calls.update([tuple(g is None for g in grads)])
    )
    return nodes


def optimiser_for(recipe, parameters):
    kind, settings = torch.optim.SGD, {"lr": 0.05, "momentum": 0.9}
    if recipe.optimiser.endswith("adamw"):
        kind, settings = torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}
    if recipe.optimiser.startswith("zero"):
        return ZeroRedundancyOptimizer(parameters, kind, **settings)
    return kind(parameters, **settings)


def run(job, recipe, convert):
    """Without `convert`, the control. Returns all that can be seen of the job afterwards."""
    net = Net(recipe).to(job.device, torch.float64)
    may_skip = bool(recipe.skip_early or recipe.skip_late or recipe.has_spare)
    model = DistributedDataParallel(
        convert(net) if convert else net,
        find_unused_parameters=may_skip,
        bucket_cap_mb=0.004,
        # Older torch would overwrite what the control's first forward has saved.
        broadcast_buffers=recipe.broadcasts and recipe.forwards == 1,
    )
    net, calls, counter = model.module, collections.Counter(), Counter(job.device)
    kept = count_calls(net, calls) if recipe.hooks else None  # noqa: F841
    optimiser = optimiser_for(recipe, model.parameters())
    scaler = torch.amp.GradScaler(job.device.type, 64.0, enabled=recipe.scales)
    listed = [model, *[optimiser] * recipe.optimiser.startswith("zero")]
    listed = {"first": [counter, *listed], "last": [*listed, counter]}.get(recipe.counter, listed)
    lengths = recipe.lengths or (2,) * job.ranks
    passes = max(lengths) * recipe.accumulates * recipe.forwards
    inputs = random(passes, job.ranks, 6, 32, dtype=torch.float64, device=job.device)
    input_gradients, indices = torch.zeros_like(inputs), iter(range(passes))

    def forward(step, leaves, returns):
        index = next(indices)
        ranks = [job.rank] if convert else [r for r in range(job.ranks) if step < lengths[r]]
        parts = {r: (inputs[index, r, : 3 + r] + r) for r in ranks}
        for rank in {*parts} & recipe.needs_gradient:
            leaves[index, rank] = parts[rank].requires_grad_()
        output = model(parts, job.rank, returns)
        if returns == "attribute":
            return net.loss
        return output["loss"] if returns == "dict" else getattr(output, "loss", output)

    with Join(listed) if recipe.lengths else nullcontext():
        for step in range(lengths[job.rank]):
            optimiser.zero_grad()
            if recipe.counter == "first":
                counter()
            for part in range(recipe.accumulates):
                with model.no_sync() if part < recipe.accumulates - 1 else nullcontext():
                    leaves, kinds = {}, [recipe.returns, "dataclass"][: recipe.forwards]
                    loss = scaler.scale(sum(forward(step, leaves, kind) for kind in kinds))
                    used = [p for n, p in net.named_parameters() if not n.startswith("spare")]
                    loss.backward(inputs=[*used, *leaves.values()] if recipe.names_inputs else None)
                for (index, rank), leaf in leaves.items():
                    input_gradients[index, rank, : len(leaf)] = leaf.grad
            if recipe.clips:
                scaler.unscale_(optimiser)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimiser), scaler.update()
            if recipe.counter == "last":
                counter()
    dist.all_reduce(input_gradients)
    is_up_to_date = recipe.broadcasts or lengths[job.rank] == max(lengths)  # In the control.
    state = net.state_dict() if is_up_to_date else dict(net.named_parameters())
    gradients = {name: each.grad for name, each in net.named_parameters()}
    moments = getattr(optimiser, "optim", optimiser).state_dict()["state"]
    return state, gradients, moments, input_gradients, counter.count, dict(calls)


def assert_like_control(job, recipe, convert=syncnorm.convert_sync_batchnorm):
    control, ours = run(job, recipe, None), run(job, recipe, convert)
    assert ours[-1] == control[-1], f"the hooks' calls differ for {recipe}"
    torch.testing.assert_close(
        ours[:-1], control[:-1], rtol=1e-9, atol=1e-10, msg=lambda text: f"{recipe}\n{text}"
    )

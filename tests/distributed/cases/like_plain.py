"""A job with our layers does what it does with plain ones. Run on two or three ranks."""

import copy
import dataclasses
import itertools
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, random
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from twin_jobs import OPTIMISERS, RETURNS, Recipe, assert_like_control
from uneven_data import check_epochs
from whole_batch import conv_net
from worlds import world

import syncnorm


def uneven(job):
    return (1, 3, 2)[: job.ranks]


@st.composite
def recipes(draw, ranks):
    some, flag = st.frozensets(st.integers(0, ranks - 1)), st.booleans()
    lengths = st.tuples(*[st.integers(0, 3)] * ranks).filter(any)
    recipe = Recipe(
        returns=draw(st.sampled_from(RETURNS)),
        skip_early=draw(some),
        skip_late=draw(some),
        has_spare=draw(flag),
        needs_gradient=draw(some),
        accumulates=draw(st.integers(1, 2)),
        names_inputs=draw(flag),
        hooks=draw(flag),
        optimiser=draw(st.sampled_from(OPTIMISERS)),
        clips=draw(flag),
        scales=draw(flag),
        lengths=draw(st.just(()) | lengths),
        broadcasts=draw(flag),
    )
    # torch's join needs each joinable to run once for each forward, and each forward a backward.
    if not recipe.lengths:
        return dataclasses.replace(recipe, forwards=draw(st.integers(1, 2)))
    if recipe.skip_early or recipe.skip_late or recipe.has_spare:
        # A rank that has had no batch tells torch from unwritten memory which parameters it used.
        recipe = dataclasses.replace(recipe, lengths=tuple(max(n, 1) for n in recipe.lengths))
    counter = draw(st.sampled_from(["", "first", "last"]))
    is_alone = not counter and not recipe.optimiser.startswith("zero")
    return dataclasses.replace(recipe, counter=counter, accumulates=recipe.accumulates**is_alone)


def case_jobs_drawn_at_random(job):
    drawn = [[]]
    draw = given(recipes(job.ranks))(lambda recipe: drawn[0].append(recipe))
    if job.rank == 0:
        count = 60 if job.device.type == "cpu" else 10
        settings(max_examples=count, derandomize=True, deadline=None, database=None)(draw)()
    dist.broadcast_object_list(drawn)
    assert len({*drawn[0]}) >= 8
    for recipe in drawn[0]:
        assert_like_control(job, recipe)


def case_control_notices_layers_that_are_not_synchronised(job):
    with pytest.raises(AssertionError, match="not close"):
        assert_like_control(job, Recipe(), convert=lambda net: net)


def case_unused_parameter_whatever_the_model_returns(job):
    for setting in ("own", "shared"):
        with world(job, setting):
            for returns in RETURNS:
                skips = frozenset([1])
                assert_like_control(job, Recipe(returns, skips, has_spare=True, hooks=True))
    assert_like_control(job, Recipe(has_spare=True, names_inputs=True))
    assert_like_control(job, Recipe(has_spare=True, forwards=2, hooks=True))


def case_joinable_of_the_users_before_or_after_the_model(job):
    for place in ("first", "last"):
        assert_like_control(job, Recipe(lengths=uneven(job), counter=place))


def case_sharded_optimiser_on_finished_ranks(job):
    for extra in ({"clips": True}, {"scales": True}, {"has_spare": True}):
        assert_like_control(job, Recipe(optimiser="zero adamw", lengths=uneven(job), **extra))


def case_patched(job):
    syncnorm.patch()
    try:
        recipe = Recipe(optimiser="zero adamw", lengths=uneven(job), clips=True, has_spare=True)
        assert_like_control(job, recipe, nn.SyncBatchNorm.convert_sync_batchnorm)
    finally:
        syncnorm.unpatch()


def case_model_that_is_converted_after_the_wrap_or_copied(job):
    def converted_late(model):
        syncnorm.convert_sync_batchnorm(model.module)
        return model

    for then in (lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))):
        model = then(converted_late(DistributedDataParallel(conv_net(job.device))))
        check_epochs(job, model, [uneven(job)])
        gone = weakref.ref(model)
        del model
        assert gone() is None  # With no collection: its reducer would go on averaging.


def case_backward_has_a_collective_only_if_some_input_needs_a_gradient(job):
    """Where no input does, only rank 0 runs backward. A stray all-reduce would meet a forward."""
    from torch.utils.flop_counter import FlopCounterMode

    def under_a_mode(layer, x):
        with FlopCounterMode(display=False):
            return layer(x)

    torch.compiler.reset()
    ways = [lambda layer, x: layer(x), under_a_mode]
    ways += [torch.compile(lambda layer, x: layer(x), backend=b) for b in ("aot_eager", "inductor")]
    parts = random(job.ranks, 4, 3, dtype=torch.float64, device=job.device)
    plain = nn.Sequential(nn.BatchNorm1d(3)).to(parts)
    net = syncnorm.convert_sync_batchnorm(copy.deepcopy(plain))
    for way, needs, is_graphed in itertools.product(ways, (False, True), (False, True)):
        if is_graphed and way is not ways[0]:
            continue
        x, whole = parts[job.rank].clone(), parts.flatten(0, 1).clone().requires_grad_()
        output, exact = way(net, x.requires_grad_(needs and job.rank == 1)), plain(whole)
        mine = slice(4 * job.rank, 4 * job.rank + 4)
        assert_close(output, exact[mine])
        if needs or job.rank == 0:
            wanted = [net[0].weight, *[x] * x.requires_grad]
            found = torch.autograd.grad(output.sin().sum(), wanted, create_graph=is_graphed)
            own = torch.autograd.grad(exact[mine].sin().sum(), plain[0].weight, retain_graph=True)
            assert_close(found[0], own[0])
            if x.requires_grad:
                assert_close(found[1], torch.autograd.grad(exact.sin().sum(), whole)[0][mine])


def case_frozen_head_that_one_rank_has_no_loss_for(job):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(1)
            self.main, self.frozen = nn.Linear(3, 3), nn.Sequential(nn.BatchNorm1d(3))

        def forward(self, x, rows):
            main, side = self.main(x)[rows].square().sum(), self.frozen(x)[rows].sin().sum()
            return main + side if job.rank else main

    parts, results = random(job.ranks, 4, 3, dtype=torch.float64, device=job.device), []
    for is_ours in (False, True):
        net = syncnorm.convert_sync_batchnorm(Heads()) if is_ours else Heads()
        model = DistributedDataParallel(net.to(parts), find_unused_parameters=True)
        whole = parts.flatten(0, 1), slice(4 * job.rank, 4 * job.rank + 4)
        for _ in range(3):
            model(*((parts[job.rank], slice(None)) if is_ours else whole)).backward()
        results.append([net.state_dict(), [each.grad for each in net.parameters()]])
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)

"""A call leaves no state behind for another, and one that fails leaves none at all."""

import copy
import functools

import pytest
import torch
from batch_norm_case import check, expect, make_layer
from oracle import assert_close, random
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import syncnorm

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:syncnorm's kernels cannot take")]


@pytest.fixture
def x(device):
    return random(6, 8, 8, dtype=torch.float64, device=device, mean=1).requires_grad_()


LAYERS = {
    "batch norm": (nn.BatchNorm1d, syncnorm.convert_sync_batchnorm),
    "converted": (nn.LayerNorm, syncnorm.convert_layer_norm),
    "layer norm": (nn.LayerNorm, lambda m: syncnorm.FusedDropoutResidualLayerNorm(8).to(m.weight)),
}


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
@pytest.mark.parametrize("is_first_call", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_selective_checkpointing(x, kind, is_first_call, policy):
    cls, convert = LAYERS[kind]
    original, grad = cls(8).to(x), random(*x.shape, seed=1).to(x)
    layer = convert(copy.deepcopy(original))
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    for each in () if is_first_call else (layer, original):
        each(x).sum().backward()
    outputs = checkpoint(layer, x, use_reentrant=False, context_fn=contexts), original(x)
    assert_close(*(torch.autograd.grad(output, x, grad)[0] for output in outputs))
    torch.testing.assert_close(layer.state_dict(), original.state_dict())


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("when", ["before", "between"])
def test_untracked_first_pass_whose_second_never_comes(x, reentrant, when):
    layer = make_layer(8, x.device, torch.float64)

    def abandon():
        layer.track_running_stats = False
        checkpoint(layer, x, use_reentrant=True)
        layer.track_running_stats = True

    def call(x, **_):
        when == "before" and abandon()
        output = checkpoint(lambda x: layer(x) * torch.ones_like(x), x, use_reentrant=reentrant)
        when == "between" and abandon()
        return output

    check(layer, [x], call=call)
    assert layer.num_batches_tracked == 1


def test_batches_in_flight_that_count_in_different_passes(x):
    layer = make_layer(8, x.device, torch.float64)

    def counts_late(x):
        layer.track_running_stats = torch.is_grad_enabled()
        output = layer(x)
        layer.track_running_stats = True
        return output

    functions = counts_late, layer, counts_late, counts_late, layer
    for output in [checkpoint(function, x, use_reentrant=True) for function in functions]:
        output.sum().backward()
    assert layer.num_batches_tracked == len(functions)


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


TRANSFORMS = {
    "forward-mode AD": with_tangent,
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,))[0],
    "vjp": lambda function, x: torch.func.vjp(function, x)[0],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_in_place_under_a_transform_overwrites_the_input(x, transform):
    layer = make_layer(8, x.device, torch.float64, inplace=True).eval()
    exact, _ = expect(layer, [x])

    def overwritten(x):
        layer(x := x * 1)
        return x

    assert_close(TRANSFORMS[transform](overwritten, x), exact.output[0])


@pytest.mark.parametrize("argument", ["input", "residual"])
def test_bad_shape_under_a_transform_moves_nothing(x, argument):
    layer = make_layer(8, x.device, torch.float64)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="has shape"):
        if argument == "input":
            with_tangent(layer, x[:, :5])
        else:
            with_tangent(lambda x: layer(x, residual=x[:, :5]), x)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)

"""Models of torchvision and timm go through each route and back, beside an untouched twin."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, channels_last, random
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm

pytestmark = pytest.mark.stacks
timm, torchvision = (pytest.importorskip(name) for name in ("timm", "torchvision"))

OF_TORCHVISION = "resnet18 mobilenet_v3_small shufflenet_v2_x0_5 regnet_x_400mf mnasnet0_5".split()
OF_TIMM = "test_efficientnet test_byobnet lcnet_035 repghostnet_050 levit_128s dla46_c".split()
KINDS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


def converted(model):
    return syncnorm.convert_sync_batchnorm(model), syncnorm.revert_sync_batchnorm


def wrapped(model):
    syncnorm.patch(convert=True)
    return DistributedDataParallel(model), lambda _: syncnorm.unpatch()


def trace(model, call, x):
    """The output, the gradients, and the strides of each norm's output."""
    strides, norms = [], [m for m in model.modules() if isinstance(m, KINDS)]
    hooks = [m.register_forward_hook(lambda _, __, y: strides.append(y.stride())) for m in norms]
    torch.manual_seed(1), model.zero_grad()
    (output := call(x)).sin().sum().backward()
    for hook in hooks:
        hook.remove()
    return output, torch.cat([p.grad.flatten() for p in model.parameters()]), strides


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("route", [converted, wrapped])
@settings(max_examples=8)
@given(
    name=st.sampled_from(OF_TORCHVISION + OF_TIMM),
    layout=st.sampled_from([torch.clone, channels_last]),
    is_training=st.booleans(),
)
def test_route_and_back(device, one_rank_group, route, name, layout, is_training):
    make = timm.create_model if name in OF_TIMM else torchvision.models.get_model
    twin = make(name, num_classes=3).double().train(is_training)
    side = 224 if name.startswith("levit") else 64
    model, x = copy.deepcopy(twin), layout(random(3, 3, side, side, dtype=torch.float64))
    call, back = route(model)
    try:
        for ours, theirs in zip(model.modules(), twin.modules(), strict=True):
            assert type(ours) is type(theirs) or (
                route is converted and isinstance(ours, type(theirs))
            )
            assert [isinstance(ours, k) for k in KINDS] == [isinstance(theirs, k) for k in KINDS]
        (*found, strides), (*exact, their_strides) = trace(model, call, x), trace(twin, twin, x)
        for ours, theirs in zip(found, exact, strict=True):
            assert_close(ours, theirs, tolerance=1e-8)
        assert strides == their_strides and syncnorm.fusion_report(model)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-8, atol=1e-10)
    finally:
        back(model)
    assert [*map(type, model.modules())] == [*map(type, twin.modules())]
    assert b"syncnorm" not in pickle.dumps(model) and not syncnorm.fusion_report(model)

"""Other libraries' tensors and wrappers, and their models as earlier releases pickled them."""

import copy

import pytest
import torch
from batch_norm_case import compare, expect, make_layer
from fusion import assert_same_results
from oracle import assert_close, random
from torch import nn
from torchrun import TESTS

import syncnorm

pytestmark = pytest.mark.stacks


def need(name):
    return pytest.importorskip(name, reason="needs the stacks extra")


def test_monai_meta_tensor_keeps_its_class_and_metadata(device):
    layer, x = make_layer(4, device), random(2, 4, 5, 6, device=device).requires_grad_()
    exact, grads = expect(layer, [x], activation="relu")
    tagged = x.as_subclass(need("monai").data.MetaTensor)
    tagged.__dict__ |= vars(need("monai").data.MetaTensor(x.detach(), meta={"source": "scan"}))
    output = layer(tagged).relu_()
    tail = syncnorm.FusedDropoutResidualLayerNorm(6, device=device)(output)
    assert type(output) is type(tail) is type(tagged)
    assert output.meta["source"] == tail.meta["source"] == "scan"
    output.backward(grads[0])
    compare(layer, exact, 0, x, output.as_tensor())


@pytest.mark.parametrize("fuse", [False, True])
def test_fairscales_checkpoint_wrapper_counts_each_step_once(device, fuse):
    original = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()).to(device, torch.float64)
    model = syncnorm.convert_sync_batchnorm(nn.Sequential(copy.deepcopy(original)))
    model = syncnorm.fuse_activations(model) if fuse else model
    model[0] = need("fairscale.nn").checkpoint_wrapper(model[0])
    for step in range(2):
        x = random(9, 4, dtype=torch.float64, device=device, seed=step).requires_grad_()
        (model(x) + original(x)).sum().backward()
    assert model[0][0].num_batches_tracked == 2
    assert_close(model[0][0].running_var, original[0].running_var)


@pytest.mark.parametrize("name", ["converted", "fused", "timm"])
def test_model_pickled_by_the_first_release_opens_whole(device, name):
    need("timm")
    stored = torch.load(TESTS / "stored/libraries-0.1.0.pt", device, weights_only=False)
    model, plain = stored[name]["model"], stored[name]["plain"]
    assert_same_results(model, plain, stored["input"])
    reverted = syncnorm.revert_sync_batchnorm(model)
    assert [type(m) for m in reverted.modules()] == [type(m) for m in plain.modules()]

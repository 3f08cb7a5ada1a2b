"""Converted and fused models of torchvision, timm and Hugging Face compute what they did."""

import copy
import pickle
import re

import pytest
import torch
from fusion import assert_same_results, fuse, fused_calls
from oracle import assert_close, random
from torch import nn

import syncnorm

pytestmark = pytest.mark.stacks
torchvision = pytest.importorskip("torchvision", reason="needs the stacks extra")
timm = pytest.importorskip("timm", reason="needs the stacks extra")


@pytest.fixture
def x(device):
    return random(4, 3, 64, 64, dtype=torch.float64, device=device)


def supported_activations_after_norms(model, x):
    """Counted from a real run: the ReLU, leaky ReLU and SiLU nodes behind a norm, or its sum."""
    output = model(x)
    todo, seen = [(output["out"] if isinstance(output, dict) else output).grad_fn], set()
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo += [before for before, _ in node.next_functions]

    def is_behind_norm(node, through_add=True):
        names = [(before, before.name()) for before, _ in node.next_functions if before]
        return any(
            "BatchNorm" in name or (through_add and "Add" in name and is_behind_norm(before, False))
            for before, name in names
        )

    return sum(bool(re.match("Relu|LeakyRelu|Silu", n.name())) and is_behind_norm(n) for n in seen)


def deeplab():
    return torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None, num_classes=3)


MODELS = {  # The maker, the places that exist, and the layers that are left, with the reason.
    "torchvision resnet50": (torchvision.models.resnet50, 49, {}),
    "torchvision mobilenet_v3": (torchvision.models.mobilenet_v3_large, 11, {}),
    "torchvision deeplabv3": (deeplab, 56, {"backbone.bn1": "IntermediateLayerGetter"}),
    "timm resnet50": (lambda: timm.create_model("resnet50"), 49, {"bn1": "is_scripting"}),
    "timm efficientnet_b0": (lambda: timm.create_model("efficientnet_b0"), 33, {}),
}


def check_fusion(original, x, places, left):
    assert supported_activations_after_norms(copy.deepcopy(original), x) == places
    model, log = fuse(original)
    for name, reason in left.items():
        assert any(line.startswith(f"left {name}:") and reason in line for line in log), log
    assert fused_calls(copy.deepcopy(model), x) == places - len(left)
    assert_same_results(model, original, x, tolerance=1e-8)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_fused_model_gives_the_originals_outputs_and_gradients(name, x):
    make, places, left = MODELS[name]
    original = make().to(x)
    for layer in original.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight, 0.5), nn.init.normal_(layer.bias, 0, 0.2)
    model = check_fusion(original, x, places, left)
    assert isinstance(model, type(original))
    assert fused_calls(pickle.loads(pickle.dumps(model)), x) == places - len(left)
    reverted = syncnorm.revert_sync_batchnorm(model)
    assert [type(m) for m in reverted.modules()] == [type(m) for m in original.modules()]


@pytest.mark.download
def test_pretrained_resnet50():
    original = timm.create_model("resnet50.a1_in1k", pretrained=True).double()
    x = random(4, 3, 96, 96, dtype=torch.float64)
    check_fusion(original, x, *MODELS["timm resnet50"][1:])


def test_timm_layer_that_torch_or_timm_has_synchronised(x):
    original = nn.Sequential(timm.layers.BatchNormAct2d(3, act_layer=nn.Hardswish)).to(x)
    synced = timm.layers.convert_sync_batchnorm(copy.deepcopy(original))
    model = syncnorm.convert_sync_batchnorm(synced)
    assert isinstance(model[0], syncnorm.SyncBatchNorm)
    assert_same_results(model, original, x)


def test_timm_ema_copy(x):
    original = timm.create_model("resnet10t").to(x)
    model = fuse(original)[0]
    results = []
    for each in (model, original):
        ema = timm.utils.ModelEmaV3(each, decay=0.5)
        each(x)
        ema.update(each)
        results.append(ema.module(x))
    assert_close(*results, tolerance=1e-10)


def test_hugging_face_resnet(x, tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the stacks extra")

    class Logits(transformers.ResNetForImageClassification):
        def forward(self, x):
            return super().forward(x).logits

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    original = Logits(config).to(x)
    model = fuse(original)[0]
    assert fused_calls(copy.deepcopy(model), x) == 7  # Each add is in another block than its norm.
    assert_same_results(model, original, x)
    model.save_pretrained(tmp_path)
    loaded = transformers.ResNetForImageClassification.from_pretrained(tmp_path).to(x)
    assert_close(loaded(x).logits, original(x), tolerance=1e-10)

"""Converted and fused models of torchvision, timm and Hugging Face compute what they did."""

import copy
import pickle

import pytest
import torch
from fusion import assert_same_results, checkpointed_gradient, fuse, global_hook, open_places
from oracle import assert_close, random
from torch import nn

import syncnorm

pytestmark = pytest.mark.stacks
torchvision = pytest.importorskip("torchvision", reason="needs the stacks extra")
timm = pytest.importorskip("timm", reason="needs the stacks extra")


@pytest.fixture
def x(device):
    return random(4, 3, 64, 64, dtype=torch.float64, device=device)


def deeplab():
    return torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None, num_classes=3)


def hugging_face(name):
    transformers = pytest.importorskip("transformers", reason="needs the stacks extra")
    config = getattr(transformers, f"{name}Config")()
    return getattr(transformers, f"{name}ForImageClassification")(config)


MODELS = {  # The maker, and the activations that follow a norm or its sum.
    "densenet121": (torchvision.models.densenet121, 121),
    "mobilenet_v2": (torchvision.models.mobilenet_v2, 35),
    "mobilenet_v3": (torchvision.models.mobilenet_v3_large, 31),
    "regnet": (torchvision.models.regnet_y_400mf, 49),
    "deeplabv3": (deeplab, 56),
    "timm res2net50": (lambda: timm.create_model("res2net50_26w_4s"), 81),
    "timm repvgg": (lambda: timm.create_model("repvgg_a0"), 22),
    "timm efficientnet_b0": (lambda: timm.create_model("efficientnet_b0"), 33),
    "hugging face resnet": (lambda: hugging_face("ResNet"), 49),
    "hugging face mobilenet_v2": (lambda: hugging_face("MobileNetV2"), 35),
    "hugging face mobilevit": (lambda: hugging_face("MobileViT"), 25),
}


def check_fusion(original, x, places):
    assert open_places(copy.deepcopy(original), x) == places
    model = fuse(original, everywhere=x.is_cuda)
    assert_same_results(model, original, x, tolerance=1e-8, modes=[True])
    assert open_places(model, x.clone().requires_grad_()) == 0
    return model


# The others have the same patterns as one of these.
IN_CI = "mobilenet_v3", "regnet", "timm repvgg", "hugging face mobilevit"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in IN_CI else pytest.mark.exhaustive) for n in MODELS]
)
def test_every_place_is_fused_and_the_results_are_the_originals(name, x):
    make, places = MODELS[name]
    original = make().to(x)
    for layer in original.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight, 0.5), nn.init.normal_(layer.bias, 0, 0.2)
    model = check_fusion(original, x, places)
    reverted = syncnorm.revert_sync_batchnorm(pickle.loads(pickle.dumps(model)))
    assert [type(m) for m in reverted.modules()] == [type(m) for m in original.modules()]


@pytest.mark.download
def test_pretrained_resnet50():
    original = timm.create_model("resnet50.a1_in1k", pretrained=True).double()
    check_fusion(original, random(4, 3, 96, 96, dtype=torch.float64), 49)


@pytest.mark.parametrize(
    "activation", ["relu6", "hard_swish", "gelu", "gelu_tanh", "mish", "swish"]
)
def test_timm_layer_uses_the_kernels_activation_without_a_capture(x, activation):
    original = nn.Sequential(timm.layers.BatchNormAct2d(3, act_layer=activation)).to(x)
    model = syncnorm.convert_sync_batchnorm(copy.deepcopy(original))
    assert_same_results(model, original, 4 * x)
    assert open_places(model, x) == 0 and syncnorm.fusion_report(model)["0"].startswith("fused")


def test_timm_layer_that_torch_or_timm_has_synchronised(x):
    original = nn.Sequential(timm.layers.BatchNormAct2d(3, act_layer=nn.Hardswish)).to(x)
    synced = timm.layers.convert_sync_batchnorm(copy.deepcopy(original))
    model = syncnorm.convert_sync_batchnorm(synced)
    assert isinstance(model[0], syncnorm.SyncBatchNorm)
    assert_same_results(model, original, x)


def test_timm_ema_copy(x):
    original = timm.create_model("resnet10t").to(x)
    model = fuse(original)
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
    model = fuse(original)
    assert_same_results(model, original, x)
    model.save_pretrained(tmp_path)
    loaded = transformers.ResNetForImageClassification.from_pretrained(tmp_path).to(x)
    assert_close(loaded(x).logits, original(x), tolerance=1e-10)


@pytest.mark.parametrize("hooked_pass", ["first", "second"])
def test_timm_layer_with_a_hook_around_one_pass_of_a_checkpoint(x, hooked_pass):
    original = nn.Sequential(timm.layers.BatchNormAct2d(3), nn.Conv2d(3, 3, 1)).to(x)
    model = syncnorm.convert_sync_batchnorm(copy.deepcopy(original))
    assert_close(
        *(checkpointed_gradient(m, x, hooked_pass, global_hook) for m in (model, original))
    )


@pytest.mark.cuda
def test_hrnet_trains_fused_under_float16_autocast():
    plain = pytest.importorskip("timm").create_model("hrnet_w18_small", num_classes=3).cuda()
    model = syncnorm.convert_sync_batchnorm(copy.deepcopy(plain))
    model, x = syncnorm.fuse_activations(model, everywhere=True), torch.randn(8, 3, 128, 128).cuda()
    with torch.autocast("cuda", torch.float16):
        output, unfused = model(x), copy.deepcopy(plain)(x)
    output.float().square().mean().backward()
    exact = plain.double()(x.double())
    assert (output - exact).abs().max() <= 2 * (unfused - exact).abs().max()
    assert all(each.grad.isfinite().all() for each in model.parameters())
    lines = syncnorm.fusion_report(model).values()
    assert sum(line.startswith("fused") for line in lines) > len(lines) / 2

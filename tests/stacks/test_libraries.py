"""Other libraries' tensors and wrappers, and their models as earlier releases pickled them."""

import copy
import pickle

import pytest
import torch
from batch_norm_case import compare, expect, make_layer
from fusion import assert_same_results, main_output
from oracle import assert_close, random
from torch import nn
from torchrun import TESTS
from whole_batch import conv_net

import syncnorm

pytestmark = pytest.mark.stacks


def need(name):
    return pytest.importorskip(name, reason=f"needs {name}")


@pytest.mark.core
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
    assert all(
        isinstance(new, type(old))
        for new, old in zip(model.modules(), plain.modules(), strict=True)
    )
    reverted = syncnorm.revert_sync_batchnorm(model)
    assert [type(m) for m in reverted.modules()] == [type(m) for m in plain.modules()]


def timm_net(x):
    net = need("timm").create_model("test_efficientnet", num_classes=2).to(x)
    for name, tensor in net.state_dict().items():
        if name.endswith(("running_mean", "bias")):
            nn.init.normal_(tensor, std=0.3)
    return net


def freeze_and_thaw(model):
    need("timm").utils.freeze(model), need("timm").utils.unfreeze(model)
    return model


def with_features(model):
    extraction = need("torchvision").models.feature_extraction
    return extraction.create_feature_extractor(model, {"bn1": "out"})


TOOLS = {
    "timm's freeze": lambda model: need("timm").utils.freeze(model) or model,
    "timm's unfreeze": freeze_and_thaw,
    "timm's converter": lambda model: need("timm").layers.convert_sync_batchnorm(model),
    "timm's features": lambda model: need("timm").models.create_feature_extractor(
        model, {"bn1": "out"}
    ),
    "torchvision's features": with_features,
    "mmengine's revert": lambda model: need("mmengine.model").revert_sync_batchnorm(model),
    "lightning's revert": lambda model: (
        need("lightning").pytorch.plugins.TorchSyncBatchNorm().revert(model)
    ),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tool_does_to_a_converted_model_what_it_does_to_the_original(tool):
    x = random(4, 3, 32, 32, dtype=torch.float64)
    original = timm_net(x)
    model = syncnorm.convert_sync_batchnorm(copy.deepcopy(original))
    results = [TOOLS[tool](each).to(x) for each in (model, original)]
    for training in (True, False):
        assert_close(*(main_output(each.train(training)(x)) for each in results), tolerance=1e-9)


@pytest.mark.parametrize("library", ["torch", "mmengine"])
def test_converting_again_is_right_or_warns(library):
    convert = (
        nn.SyncBatchNorm.convert_sync_batchnorm
        if library == "torch"
        else need("mmengine.model").convert_sync_batchnorm
    )
    x, original = random(4, 3, 6, 6, dtype=torch.float64), conv_net("cpu")
    assert_same_results(convert(syncnorm.convert_sync_batchnorm(conv_net("cpu"))), original, x)
    with pytest.warns(UserWarning, match="drops the activation"):
        convert(syncnorm.convert_sync_batchnorm(timm_net(x)))


def test_lightning_plugin_undoes_only_what_it_did():
    need("lightning")
    from syncnorm.lightning import SyncNorm

    layers = [nn.BatchNorm1d(4), nn.SyncBatchNorm(4), syncnorm.SyncBatchNorm(4), nn.ReLU()]
    model, plugin = nn.Sequential(*layers), SyncNorm(skip_nonfinite=False, fuse=True)
    plugin.apply(model)
    assert not any(layer.skip_nonfinite for layer in model[:3])
    plugin.revert(model)
    assert [type(layer) for layer in model] == [type(layer) for layer in layers]
    assert model[2].skip_nonfinite and model[2](random(3, 4), activation="relu").min() == 0
    assert b"_fuse" not in pickle.dumps(model) and model(random(3, 4)).shape == (3, 4)


@pytest.mark.core
def test_fvcore_counts_a_model_in_training_mode():
    count, x = need("fvcore.nn").FlopCountAnalysis, random(2, 3, 6, 6, dtype=torch.float64)
    model = syncnorm.fuse_activations(syncnorm.convert_sync_batchnorm(conv_net("cpu")))
    assert count(model, x).by_operator() == count(conv_net("cpu"), x).by_operator()

"""`convert_layer_norm` on torch's layers and hand-written ones. tests/stacks has the libraries'."""

import copy
import itertools
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from conversion import assert_like_original, is_converted, ran_on_our_layer_norm, randomised
from oracle import assert_close, channels_last, random
from torch import fx, nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import syncnorm

pytestmark = pytest.mark.filterwarnings("error:syncnorm's kernels cannot stand in")


class HandRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale, self.epsilon, self.offset = nn.Parameter(torch.ones(width)), 1e-3, 0

    def forward(self, hidden):
        wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        unit = wide / (wide.square().mean(-1, keepdim=True) + self.epsilon).sqrt()
        return unit.type_as(hidden) * (self.offset + self.scale)


class PlaneNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
        return (x - mean) / (variance + 1e-6).sqrt() * self.gain.view(-1, 1, 1) + self.shift.view(
            -1, 1, 1
        )


LAYERS = {
    "LayerNorm": lambda: nn.LayerNorm(8, eps=1e-2),
    "no bias": lambda: nn.LayerNorm(8, bias=False),
    "no parameters": lambda: nn.LayerNorm(8, elementwise_affine=False),
    "two dimensions": lambda: nn.LayerNorm((3, 8)),
    "RMSNorm": lambda: nn.RMSNorm(8),
    "by hand": lambda: HandRMSNorm(8),
    "channels first": lambda: PlaneNorm(8),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_results_types_and_layouts_are_the_originals(device, kind):
    floats = torch.float32, torch.bfloat16, torch.float64
    for weight, dtype, autocast in itertools.product(floats, floats, (False, True)):
        original = randomised(LAYERS[kind]()).to(device, weight)
        layer = syncnorm.convert_layer_norm(copy.deepcopy(original))
        x = random(2, 8, 3, 8, dtype=dtype, device=device, mean=1)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            for each in (x, channels_last(x)):
                assert_like_original(layer, original, each)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.core
def test_default_eps_of_rms_norm(device, dtype):
    original = nn.RMSNorm(8, device=device, dtype=dtype)
    layer = syncnorm.convert_layer_norm(copy.deepcopy(original))
    for std in (1e-8, 3e-4, 0.1):
        x = random(3, 8, dtype=dtype, device=device, std=std)
        assert_close(layer(x), original(x))


def test_layer_keeps_what_it_had_and_reverts():
    original, seen = nn.LayerNorm(8), []
    original.register_forward_hook(lambda layer, *_: seen.append(layer))
    model = nn.Sequential(original, HandRMSNorm(8), original)
    parameters, keys = [*model.parameters()], [*model.state_dict()]
    assert syncnorm.convert_layer_norm(syncnorm.convert_layer_norm(model)) is model
    assert all(map(is_converted, model)) and model[0] is model[2]
    assert isinstance(model[0], nn.LayerNorm) and isinstance(model[1], HandRMSNorm)
    assert [*map(id, model.parameters())] == [*map(id, parameters)] and [
        *model.state_dict()
    ] == keys
    assert ran_on_our_layer_norm(model[1](hidden=random(3, 8))) and ran_on_our_layer_norm(
        model(random(3, 8))
    )
    assert seen == [model[0]] * 2
    syncnorm.revert_layer_norm(model)
    assert [type(layer) for layer in model] == [nn.LayerNorm, HandRMSNorm, nn.LayerNorm]
    assert vars(model[0]).keys() == vars(original).keys()


def test_fused_layer_is_left_alone():
    layer = syncnorm.FusedDropoutResidualLayerNorm(8)
    assert syncnorm.convert_layer_norm(layer) is layer


def near_miss(forward):
    return type("OddLayerNorm", (nn.LayerNorm,), {"forward": forward})(4096)


def plain(layer, x):
    return nn.LayerNorm.forward(layer, x)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def finish(layer, unit):
    return unit * layer.weight + layer.bias


NEAR_MISSES = {
    "unbiased": lambda m, x: finish(m, centred(x) / (x.var(-1, keepdim=True) + m.eps).sqrt()),
    "eps outside the root": lambda m, x: finish(m, centred(x) / (x.std(-1, False, True) + m.eps)),
    "detached mean": lambda m, x: finish(
        m, F.rms_norm(x - x.mean(-1, True).detach(), (4096,), eps=m.eps)
    ),
    "dropout": lambda m, x: F.dropout(plain(m, x), 0.1, m.training),
    "otherwise when long": lambda m, x: plain(m, x) * (1 if x.shape[0] < 512 else 0.9),
    "rounded to 16 bits": lambda m, x: plain(m, x.half().float()),
    "in place": lambda m, x: plain(m, x.mul_(1)),
    "clamped": lambda m, x: plain(m, x).clamp(-6e4, 6e4),
    "optional gate": lambda m, x, gate=None: plain(m, x if gate is None else x * gate),
    "a pair": lambda m, x: (plain(m, x), x),
    "keeps a record": lambda m, x: (setattr(m, "last", x), plain(m, x))[1],
    "a collective": lambda m, x: (dist.all_reduce(x.detach()), plain(m, x))[1],
}


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("kind", NEAR_MISSES)
def test_near_miss_is_left_with_a_warning(device, one_rank_group, kind):
    model = nn.ModuleDict({"odd": near_miss(NEAR_MISSES[kind]), "right": near_miss(plain)})
    with pytest.warns(UserWarning, match=r"layer 'odd' \(OddLayerNorm\): not converted"):
        syncnorm.convert_layer_norm(model)
    assert not is_converted(model.odd) and is_converted(model.right)


def test_layers_that_something_else_has_rewritten_are_left():
    model = nn.Sequential(*(nn.LayerNorm(8) for _ in range(3)))
    model[0].forward = lambda x: x
    parametrize.register_parametrization(model[1], "weight", nn.Softplus())
    prune.random_unstructured(model[2], "weight", 0.5)
    with pytest.warns(UserWarning, match="not converted"):
        assert not any(map(is_converted, syncnorm.convert_layer_norm(model)))


def test_later_changes_take_effect(device):
    original = nn.Sequential(HandRMSNorm(8), nn.LayerNorm(8, bias=False)).to(device)
    model, x = syncnorm.convert_layer_norm(copy.deepcopy(original)), random(3, 8, device=device)
    for change in [
        lambda m: None,
        lambda m: setattr(m[0], "epsilon", 0.5),
        lambda m: setattr(m[0], "offset", 1),
        lambda m: m[1].register_parameter("bias", nn.Parameter(random(8, device=device))),
    ]:
        change(model), change(original)
        assert_like_original(model, original, x)
    model[0].offset = original[0].offset = 2
    with pytest.warns(UserWarning, match="cannot stand in for this HandRMSNorm"):
        assert_close(model(x), original(x))
    for each in (model, original):
        each[0].offset = 0
        parametrize.register_parametrization(each[0], "scale", nn.Softplus())
    with pytest.warns(UserWarning, match="cannot stand in for this HandRMSNorm"):
        assert_close(model(x), original(x))
    with pytest.raises(ValueError, match=r"layer '0'.* parametrisation"):
        syncnorm.revert_layer_norm(model)
    assert is_converted(model[1])


def test_wrong_width_gives_the_layers_own_error():
    for affine in (True, False):
        with pytest.raises(RuntimeError, match="normalized_shape"):
            syncnorm.convert_layer_norm(nn.LayerNorm(8, elementwise_affine=affine))(random(3, 7))


def test_first_call_inside_a_checkpoint_or_inference_mode(device):
    original, x = randomised(HandRMSNorm(8)).to(device), random(3, 8, device=device)
    for index, wrap in enumerate(
        [torch.inference_mode(), lambda m: lambda x: checkpoint(m, x, use_reentrant=False)]
    ):
        layer = syncnorm.convert_layer_norm(copy.deepcopy(original))
        layer.epsilon = original.epsilon = 0.1 + index
        output = wrap(layer.forward)(x)
        assert_close(output, original(x))
    assert_close(
        *(
            torch.autograd.grad(y.sum(), m.scale)[0]
            for y, m in [(output, layer), (original(x), original)]
        )
    )


def test_conversion_on_the_meta_device_draws_no_random_number(device):
    state = torch.get_rng_state()
    with torch.device("meta"):
        layer = syncnorm.convert_layer_norm(nn.LayerNorm(11))
        assert layer(torch.empty(3, 11)).shape == (3, 11)
    assert torch.equal(state, torch.get_rng_state())
    layer.to_empty(device=device).reset_parameters()
    assert_like_original(layer, nn.LayerNorm(11, device=device), random(3, 11, device=device))


TOOLS = {
    "deepcopy": lambda m, x: copy.deepcopy(m),
    "pickle": lambda m, x: pickle.loads(pickle.dumps(m)),
    "fx": lambda m, x: fx.symbolic_trace(m),
    "compile": lambda m, x: torch.compile(m, fullgraph=True, backend="aot_eager"),
    "export": lambda m, x: torch.export.export(m, (x,)).module(),
    "vmap": lambda m, x: torch.vmap(m),
    "trace": lambda m, x: torch.jit.trace(m, x),
    "script": lambda m, x: torch.jit.script(m),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.core
def test_tools(device, tool):
    if tool in ("trace", "script") and not hasattr(torch.jit, tool):
        pytest.skip("TorchScript is gone")
    original = randomised(nn.Sequential(HandRMSNorm(8), nn.LayerNorm(8))).to(device)
    model, x = syncnorm.convert_layer_norm(copy.deepcopy(original)), random(2, 3, 8, device=device)
    model(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        output = TOOLS[tool](model, x)(x)
    assert_close(output, original.double()(x.double()))
    assert tool not in ("deepcopy", "pickle", "fx") or ran_on_our_layer_norm(output)


@pytest.mark.filterwarnings(
    "ignore:syncnorm's kernels cannot take", "ignore:The PyTorch API of nested"
)
@pytest.mark.parametrize("mode", ["train", "eval", "eval without gradients"])
def test_transformer_encoder_with_a_padding_mask(device, mode):
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    original = randomised(nn.TransformerEncoder(block, 2, nn.LayerNorm(16)))
    original.to(device, torch.float64).train(mode == "train")
    model = syncnorm.convert_layer_norm(copy.deepcopy(original))
    x = random(3, 5, 16, dtype=torch.float64, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [2], [3]], device=device)
    if mode == "eval without gradients":
        with torch.no_grad():
            assert_close(*(each(x, src_key_padding_mask=padding) for each in (model, original)))
    else:
        assert_like_original(model, original, x, src_key_padding_mask=padding)

"""The layer norm in other libraries' models and tools."""

import copy
import importlib
import threading
import warnings

import pytest
import torch
from conversion import assert_like_original, is_converted, ran_on_our_layer_norm, randomised
from oracle import TOLERANCES, assert_close, random
from torch import nn

import syncnorm

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.filterwarnings("error:.*(not converted|cannot stand in)"),
]


def need(name):
    return pytest.importorskip(name, reason=f"needs {name}")


def hugging_face(name, **sizes):
    transformers = need("transformers")
    sizes = sizes or {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(name, **sizes, **heads, pad_token_id=0)
    return transformers.AutoModel.from_config(config), torch.arange(14).view(2, 7)


def timm_model(name, **sizes):
    return need("timm").create_model(name, num_classes=5, **sizes), random(2, 3, 32, 32)


def torchvision_convnext():
    convnext = need("torchvision.models.convnext")
    stages = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
    return convnext.ConvNeXt(stages, num_classes=5), random(2, 3, 32, 32)


MODELS = {
    **{
        name: lambda name=name: hugging_face(name)
        for name in ("bert", "llama", "gemma", "gemma3_text", "qwen3")
    },
    "gpt2": lambda: hugging_face("gpt2", n_embd=32, n_layer=2),
    "timm vit": lambda: timm_model("vit_tiny_patch16_224", img_size=32, depth=2),
    "timm convnext": lambda: timm_model("convnext_atto", depths=(1, 1, 1, 1)),
    "torchvision convnext": torchvision_convnext,
}


@pytest.mark.parametrize("name", MODELS)
def test_model_gives_the_originals_outputs_and_gradients(device, name):
    original, x = MODELS[name]()
    original = randomised(original).to(device, torch.float64).eval()
    x = x.to(device, torch.float64 if x.is_floating_point() else None)
    model = syncnorm.convert_layer_norm(copy.deepcopy(original))
    # Hand-written RMS norms compute in float32, whatever they are given.
    is_by_hand = name in ("llama", "gemma", "gemma3_text", "qwen3")
    output = assert_like_original(
        model, original, x, TOLERANCES[torch.float32] if is_by_hand else None
    )
    norms = [
        layer
        for layer in model.modules()
        if "Norm" in type(layer).__name__ and not [*layer.children()]
    ]
    assert all(map(is_converted, norms)) and ran_on_our_layer_norm(output) == len(norms)


@pytest.mark.parametrize(
    "path",
    [
        "transformers.models.llama.modeling_llama.LlamaRMSNorm",
        "transformers.models.gemma.modeling_gemma.GemmaRMSNorm",
        "transformers.models.t5.modeling_t5.T5LayerNorm",
        "timm.layers.LayerNorm2d",
        "timm.layers.RmsNorm",
    ],
)
def test_types_in_mixed_precision(device, path):
    module, _, name = path.rpartition(".")
    need(path.partition(".")[0])
    cls, floats = getattr(importlib.import_module(module), name), (torch.float32, torch.bfloat16)
    for weight, dtype, autocast in [
        (w, d, a) for w in floats for d in floats for a in (False, True)
    ]:
        original = randomised(cls(8)).to(device, weight)
        layer = syncnorm.convert_layer_norm(copy.deepcopy(original))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert_like_original(layer, original, random(2, 8, 3, 8, dtype=dtype, device=device))


@pytest.mark.download
def test_pretrained_distilgpt2_keeps_its_loss(device):
    transformers, name = need("transformers"), "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    text = "The ranks add up their sums, and each then normalises its own part of the batch."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        text, return_tensors="pt"
    ).input_ids.to(device)
    exact = copy.deepcopy(model).double()(tokens, labels=tokens).loss
    loss = syncnorm.convert_layer_norm(model)(tokens, labels=tokens).loss
    assert ran_on_our_layer_norm(loss) == 13
    assert_close(loss, exact)


def test_weight_decay_spares_the_fused_layer():
    model = nn.ModuleDict(
        {
            "dense": nn.Linear(4, 4),
            "tail": syncnorm.FusedDropoutResidualLayerNorm(4, input_bias=True),
        }
    )
    norms, _ = need("torchvision.ops._utils").split_normalization_params(model)
    assert len(norms) == 3
    assert need("transformers").Trainer.get_decay_parameter_names(None, model) == ["dense.weight"]


def test_documented_cure_for_a_checkpoint_without_input_bias(tmp_path):
    plain, _ = hugging_face("bert")
    plain.save_pretrained(tmp_path)

    class Fused(type(plain)):
        def __init__(self, config):
            super().__init__(config)
            tail = syncnorm.FusedDropoutResidualLayerNorm(32, input_bias=True)
            self.encoder.layer[0].output.LayerNorm = tail

    model, info = Fused.from_pretrained(tmp_path, output_loading_info=True)
    assert [*info["missing_keys"]] == ["encoder.layer.0.output.LayerNorm.input_bias"]
    for name in info["missing_keys"]:
        nn.init.zeros_(model.get_parameter(name))
    assert not model.encoder.layer[0].output.LayerNorm.input_bias.any()


@pytest.mark.parametrize("converted_first", [True, False])
def test_accelerates_offloading(device, converted_first):
    original, tokens = hugging_face("llama")
    original = randomised(original).eval()
    model, threads = copy.deepcopy(original), {*threading.enumerate()}
    steps = [syncnorm.convert_layer_norm, lambda m: need("accelerate").cpu_offload(m, device)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not converted")
        for step in steps if converted_first else reversed(steps):
            model = step(model)
    for _ in range(3):
        output = model(tokens.to(device)).last_hidden_state
    assert_close(output.cpu(), original.double()(tokens).last_hidden_state)
    assert bool(ran_on_our_layer_norm(output)) == converted_first
    assert {*threading.enumerate()} <= threads

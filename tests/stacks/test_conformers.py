"""Hugging Face's Conformers pass no mask to their batch norms. Under `masked` they get one."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, random
from torch import nn

import syncnorm

transformers = pytest.importorskip("transformers", reason="needs the stacks extra")
pytestmark = pytest.mark.stacks

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "layerdrop": 0.0}
SIZES |= {"num_attention_heads": 2, "attn_implementation": "sdpa"}


def parakeet():
    config = transformers.ParakeetEncoderConfig(subsampling_conv_channels=4, **SIZES)
    return transformers.ParakeetEncoder(config), 80, 8


def wav2vec2_conformer():
    """Its depthwise convolutions read the nearest frames of padding, so each utterance has some."""
    sizes = SIZES | {"attn_implementation": "eager", "position_embeddings_type": "rotary"}
    config = transformers.Wav2Vec2ConformerConfig(conv_depthwise_kernel_size=7, **sizes)
    return transformers.Wav2Vec2ConformerModel(config).encoder, 16, 1


def valid_results(model, width, stride, frames, is_masked, device):
    lengths = torch.tensor([[64], [24], [40]], device=device)
    mask = (torch.arange(frames, device=device) < lengths).long()
    x = F.pad(random(3, 64, width, device=device, dtype=torch.float64), (0, 0, 0, frames - 64))
    inner = mask[:, ::stride]
    model.zero_grad()
    with syncnorm.masked(model, mask, inner) if is_masked else nullcontext():
        output = model(x * mask[..., None], attention_mask=mask).last_hidden_state[inner.bool()]
    (output * random(*output.shape, seed=1).to(output)).sum().backward()
    return output, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("make", [parakeet, wav2vec2_conformer])
@pytest.mark.parametrize("way", ["converted", "patched", "checkpointed"])
def test_more_padding_moves_nothing_valid(device, make, way, request):
    model, width, stride = make()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in [n for n, v in vars(module).items() if "dropout" in n and type(v) is float]:
            setattr(module, name, 0.0)
    if way == "patched":
        syncnorm.patch(), request.addfinalizer(syncnorm.unpatch)
    converter = nn.SyncBatchNorm if way == "patched" else syncnorm
    model = converter.convert_sync_batchnorm(model).to(device, torch.float64).train()
    if way == "checkpointed":
        for layer in model.layers:
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = lambda f, *args: torch.utils.checkpoint.checkpoint(
                f, *args, use_reentrant=False
            )
    short, long, unmasked = (
        valid_results(model, width, stride, frames, is_masked, device)
        for frames, is_masked in ((96, True), (160, True), (160, False))
    )
    for name, first, second in zip(("the output", "the gradients"), short, long, strict=True):
        assert_close(second, first, name, tolerance=1e-9)
    assert (unmasked[0] - short[0]).abs().max() > 1e-3

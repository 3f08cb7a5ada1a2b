"""Small models of both modules, each with its counterpart in torch's own ops."""

import copy

import torch
from torch import nn

import syncnorm


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU())
        self.norm = nn.BatchNorm2d(3)

    def forward(self, x):
        return torch.relu(self.norm(self.stem(x)) + x)


class Tail(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm = syncnorm.FusedDropoutResidualLayerNorm(
            (6, 8), p=0.25, input_bias=True, mode="downscale_in_infer", prenorm=True, **options
        )

    def forward(self, x):
        output, z = self.norm(x, x.cos())
        return output + z


def trained(model, device):
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return model.to(device).eval()


def make(kind, device):
    """The model, and a function that gives its result with torch's ops in float64."""
    if kind in ("converted", "fused"):
        plain = trained(Block(), device)
        model = syncnorm.convert_sync_batchnorm(copy.deepcopy(plain))
        return syncnorm.fuse_activations(model) if kind == "fused" else model, plain.double()
    model = trained(Tail(rms=kind == "rms norm"), device)
    normalise = nn.functional.rms_norm if kind == "rms norm" else nn.functional.layer_norm

    def exact(x):
        z = (x + model.norm.input_bias) * 0.75 + x.cos()
        return normalise(z, (6, 8), eps=1e-5) * model.norm.weight + model.norm.bias + z

    return model, exact

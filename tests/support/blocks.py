"""Small blocks for the tests of fusion."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 1)
        self.norm, self.other, self.third = (nn.BatchNorm1d(4) for _ in range(3))
        self.relu, self.leaky, self.same = nn.ReLU(True), nn.LeakyReLU(0.3), nn.Identity()
        self.shift, self.scale, self.extra = nn.Parameter(torch.ones(4, 1)), 2.0, None
        for layer in (self.norm, self.other, self.third):
            nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)

    def describe(self):
        return "a block"


class Residual(Block):
    def forward(self, x, gain=None):
        skip = x if self.extra is None else self.extra(x)
        out = self.norm(self.conv(x))
        out += skip
        return self.leaky(out) if gain is None else self.leaky(out) * gain


def block_of(forward, **members):
    return type("Block", (Block,), {"forward": forward, **members})()

"""Small nets in which a pool, an add or a fork stands beside a norm."""

import operator
from collections import Counter, namedtuple

import torch
import torch.nn.functional as F
from fusion import autograd_nodes
from torch import nn


class Net(nn.Module):
    def __init__(self, function, width=8):
        super().__init__()
        self.function, self.conv = function, nn.Conv2d(width, width, 1)
        self.norm, self.other, self.third = (nn.BatchNorm2d(width) for _ in range(3))
        self.relu, self.silu, self.pool = nn.ReLU(True), nn.SiLU(True), nn.MaxPool2d(3, 2, 1)
        for layer in (self.norm, self.other, self.third):
            nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def fused_nodes(output):
    """Counts the nodes of autograd's graph by the first word of their names."""
    return Counter(node.name().partition("Batch")[0] for node in autograd_nodes(output))


def everything(s, x):
    """No convolution comes before an add: in float64 on a GPU, it would change the layout."""
    x = s.pool(s.relu(s.norm(x)))
    y = x + s.silu(s.other(x * x))
    z = s.third(y * y)
    z += y
    return torch.cat([y, s.conv(F.relu(z))], 1)


def forked(*uses):
    def forward(s, x):
        y = F.silu(s.norm(x))
        return s.conv(y) * sum(use(s, y) for use in uses)

    return forward


def into_two_cats(s, x, residual, pad):
    """A fork after an add that follows the activation. SiLU has no kink to round across."""
    y = s.silu(s.norm(x)) + residual
    return torch.cat([pad, y], 1), torch.cat([y, pad, pad], 1)


def changed_before_the_add(s, x):
    skip = x * 2
    y = s.silu(s.norm(x))
    skip[:].mul_(3)
    return y + skip


def pooled(*arguments, activation=F.relu, **options):
    return lambda s, x: F.max_pool2d(activation(s.norm(x)), *arguments, **options)


Case = namedtuple("Case", "forward report forks", defaults=[0])
POOL, RELU, SILU = "fused: relu, max pool", "fused: relu", "fused: silu"
NETS = {
    "everything": Case(everything, POOL, 1),
    "pool": Case(pooled(3, 2, 1), POOL),
    "pool by names": Case(pooled(kernel_size=(2, 2), ceil_mode=True), POOL),
    "pool as a residual": Case(lambda s, x: (y := pooled(2)(s, x)) + s.other(y), POOL),
    "oblong pool": Case(pooled((3, 2), 2), RELU),
    "dilated pool": Case(pooled(2, dilation=2), RELU),
    "pool of stride 1": Case(pooled(3, 1), RELU),
    "pool after another activation": Case(pooled(2, activation=F.silu), SILU),
    "pool beside another use": Case(lambda s, x: s.pool(y := s.relu(s.norm(x))) * y.sum(), RELU),
    "pool after a sum": Case(lambda s, x: s.pool(s.relu(s.norm(x) + x)), "fused: add, relu"),
    "add after": Case(lambda s, x: x + s.silu(s.norm(x * x)), "fused: silu, add"),
    "add after, in place": Case(
        lambda s, x: operator.iadd(F.silu(s.norm(x)), x), "fused: silu, add"
    ),
    "add after a ReLU": Case(lambda s, x: s.relu(s.norm(x)) + x.flip(0), "fused: relu, add"),
    "add before and after": Case(lambda s, x: s.relu(s.norm(x) + x) + x, "fused: add, relu"),
    "add that broadcasts": Case(lambda s, x: s.silu(s.norm(x)) + x[:1], SILU),
    "term changed before the add": Case(changed_before_the_add, SILU),
    "fork": Case(forked(lambda s, y: y * y), SILU, 1),
    "fork in three": Case(forked(lambda s, y: s.other(y), lambda s, y: s.conv(y)), SILU, 1),
    "fork of a sum": Case(
        lambda s, x: s.conv(y := s.relu(s.norm(x) + x)) * y, "fused: add, relu", 1
    ),
    "fork into a cat": Case(
        lambda s, x: torch.cat([s.conv(y := F.gelu(s.norm(x))), y, x], 1), "fused: gelu", 1
    ),
    "fork into a view": Case(forked(lambda s, y: y[:]), SILU),
    "fork that may be the same tensor": Case(forked(lambda s, y: y.double()), SILU),
    "fork that leaves the block": Case(
        lambda s, x: {"logits": s.conv(y := F.silu(s.norm(x))) * y, "out": y}, SILU
    ),
    "fork that is written to": Case(lambda s, x: ((y := F.silu(s.norm(x))) + 1) * y.add_(x), SILU),
}

"""fuse_activations: what it fuses, what it leaves, and that the model stays the same model."""

import copy
import operator
import pickle
import random as python_random

import pytest
import torch
import torch.nn.functional as F
from fusion import assert_same_results, fuse, fused_calls
from oracle import assert_close, random
from torch import nn

import syncnorm

SETTINGS = {"scale": 2}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.other = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.BatchNorm1d(4)
        self.relu, self.leaky, self.same = nn.ReLU(True), nn.LeakyReLU(0.3), nn.Identity()
        self.shift, self.scale, self.extra = nn.Parameter(torch.ones(4, 1)), 2.0, None

    def describe(self):
        return "a block"


class Residual(Block):
    def forward(self, x, gain=None):
        out = self.norm(self.conv(x))
        skip = x if self.extra is None else self.extra(x)
        out += skip
        return self.leaky(out) if gain is None else self.leaky(out) * gain


def block_of(forward):
    return type("Block", (Block,), {"forward": forward})()


def statements(self, x):
    y = self.norm(x)
    y.add_(x)
    y.relu_()
    return y


def writes_to_an_alias(self, x):
    y = self.conv(x)
    alias = y
    y += x
    return self.relu(self.norm(y)) + alias


def stores_a_result(self, x):
    self.last = self.relu(self.norm(x))
    return self.last


def uses_no_grad(self, x):
    with torch.no_grad():
        scale = self.conv(x)
    return self.relu(self.norm(x)) * scale


def loops(self, x):
    for layer in (self.norm, self.other):
        x = F.silu(layer(x))
    return x


def helper(x):
    return x * SETTINGS["scale"]


FUSED = {
    "module": (lambda s, x: s.relu(s.norm(x)), 1),
    "function": (lambda s, x: F.leaky_relu(s.norm(x), 0.2), 1),
    "keyword": (lambda s, x: F.leaky_relu(s.norm(x), negative_slope=0.2, inplace=True), 1),
    "method": (lambda s, x: s.norm(x).relu_(), 1),
    "identity": (lambda s, x: s.leaky(s.same(s.norm(x))), 1),
    "add": (lambda s, x: torch.relu(x + s.norm(x)), 1),
    "two norms": (lambda s, x: F.silu(torch.add(s.norm(s.conv(x)), s.other(x))), 1),
    "statements": (statements, 1),
    "alias": (writes_to_an_alias, 1),
    "loop": (loops, 2),
}
LEFT = {
    "second use": lambda s, x: (y := s.norm(x)) + F.relu(y),
    "second use, after the add": lambda s, x: (y := s.norm(x) + x) * F.relu(y),
    "the add broadcasts": lambda s, x: F.relu(s.norm(x) + s.shift),
    "no supported activation": lambda s, x: F.gelu(s.norm(x)),
    "no supported activation, alpha": lambda s, x: F.relu(torch.add(s.norm(x), x, alpha=2)),
    "writes over its other operand": lambda s, x: F.relu(operator.iadd(s.conv(x), s.norm(x))),
    "might be changed": lambda s, x: F.relu(s.norm(y := x * 1) + s.same(y.detach()).exp().mul_(2)),
    "self.training": lambda s, x: F.dropout(s.relu(s.norm(x)), 0.0, s.training),
    "self.conv.training": lambda s, x: s.relu(s.norm(x)) * (1 + s.conv.training),
    "self.scale": lambda s, x: s.relu(s.norm(x)) * s.scale,
    "SETTINGS": lambda s, x: helper(s.relu(s.norm(x))),
    "python_random.random": lambda s, x: s.relu(s.norm(x)) * (python_random.random() < 2),
    "torch.is_grad_enabled": lambda s, x: s.relu(s.norm(x)) * torch.is_grad_enabled(),
    "torch.no_grad": uses_no_grad,
    "assigns to last": stores_a_result,
    "isinstance": lambda s, x: s.relu(s.norm(x)) * isinstance(x, torch.Tensor),
    "cannot be traced": lambda s, x: s.relu(s.norm(x)) if x.sum() < 1e9 else x,
}


@pytest.fixture
def x(device):
    return random(5, 4, 6, device=device, dtype=torch.float64)


@pytest.mark.parametrize("case", FUSED)
def test_fuses(x, case):
    forward, places = FUSED[case]
    original = block_of(forward).to(x)
    model, _ = fuse(original)
    assert fused_calls(copy.deepcopy(model), x) == places
    assert_same_results(model, original, x)


@pytest.mark.parametrize("case", LEFT)
def test_leaves_alone_and_says_why(x, case):
    original = block_of(LEFT[case]).to(x)
    model, log = fuse(original)
    assert log[0].startswith("left norm: ") and case.split(",")[0] in log[0]
    assert type(model) is type(original) and not hasattr(model, "last")
    assert_same_results(model, original, x)


@pytest.mark.parametrize("skip", [lambda x: x.mean(0), lambda x: x.float()], ids=["shape", "type"])
def test_add_that_turns_out_to_broadcast_runs_unfused(x, skip):
    original = block_of(lambda s, x: F.relu(s.norm(x) + skip(x))).to(x)
    model, _ = fuse(original)
    assert fused_calls(copy.deepcopy(model), x) == 0
    assert_same_results(model, original, x)


def test_untraceable_parent_does_not_stop_its_children(x):
    parent = block_of(lambda s, x: s.extra(x) if x.sum() < 1e9 else x)
    parent.extra = nn.Sequential(Residual(), nn.BatchNorm1d(4), nn.ReLU())
    assert fused_calls(fuse(parent.to(x))[0], x) == 2


@pytest.mark.parametrize("child", ["norm", "leaky"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_hooks_are_never_skipped(x, child, when):
    def hook(block):
        getattr(block, child).register_forward_hook(lambda module, args, output: output - 1)
        return block

    original = Residual().to(x)
    model = fuse(hook(original))[0] if when == "before" else hook(fuse(original)[0])
    assert_same_results(model, original if when == "before" else hook(original), x)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "extra", nn.Tanh()),
        lambda block: setattr(block, "extra", torch.tanh),
        lambda block: setattr(block, "leaky", nn.GELU()),
        lambda block: setattr(block.leaky, "negative_slope", 0.9),
        lambda block: setattr(block, "norm", nn.Identity()),
    ],
)
def test_later_changes_take_effect(x, change):
    original = Residual().to(x)
    model, _ = fuse(original)
    change(original), change(model)
    assert_same_results(model, original, x)


def test_other_ways_to_call_the_block(x):
    original = Residual().to(x)
    model, _ = fuse(original)
    assert_close(model(x, 3), original(x, 3))
    assert_close(model(x=x, gain=x), original(x, x))


def test_sequential_can_still_be_sliced_and_extended(x):
    original = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Tanh()).to(x)
    model, _ = fuse(original)
    assert_close(model[:1](x), original[:1](x))
    assert_same_results(model.append(nn.Sigmoid()), original.append(nn.Sigmoid()), x)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m)), syncnorm.fuse_activations],
)
def test_fused_model_is_the_same_model(x, clone):
    original = Residual().to(x)
    model = clone(fuse(original)[0])
    assert isinstance(model, Residual) and model.describe() == "a block" and model.scale == 2
    assert fused_calls(copy.deepcopy(model), x) == 1
    assert_same_results(model, original, x)
    assert type(syncnorm.revert_sync_batchnorm(model)) is Residual
    assert b"syncnorm" not in pickle.dumps(model)
    assert_close(model(x), original(x))


def test_unconverted_model_gets_a_warning():
    with pytest.warns(UserWarning, match="convert_sync_batchnorm first"):
        syncnorm.fuse_activations(Residual())

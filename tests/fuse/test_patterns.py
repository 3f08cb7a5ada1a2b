"""What the pass fuses, and what it leaves."""

import copy
import operator
import warnings

import pytest
import torch
import torch.nn.functional as F
from blocks import block_of
from fusion import assert_same_results, fuse, open_places
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracle import assert_close, channels_last, random
from torch import nn

import syncnorm
from syncnorm._batch_norm.call import Inputs, Options
from syncnorm._engine.route import graph_node
from syncnorm._fuse import nodes, patterns

pytestmark = pytest.mark.filterwarnings("ignore:fuse_activations fused nothing")

SPELLINGS = {
    "relu": [nn.ReLU(), nn.ReLU(True), F.relu, torch.relu, torch.relu_, lambda y: y.relu_()],
    "leaky_relu": [nn.LeakyReLU(0.3), lambda y: F.leaky_relu_(y, 0.2), F.leaky_relu],
    "relu6": [nn.ReLU6(True), F.relu6, nn.Hardtanh(0, 6), lambda y: F.hardtanh(y, 0, max_val=6.0)],
    "silu": [nn.SiLU(True), F.silu],
    "hardswish": [nn.Hardswish(True), F.hardswish],
    "gelu": [nn.GELU(), F.gelu],
    "gelu_tanh": [nn.GELU("tanh"), lambda y: F.gelu(y, approximate="tanh")],
    "mish": [nn.Mish(True), F.mish],
}


@pytest.mark.parametrize("activation", SPELLINGS)
def test_every_spelling_of_an_activation(x, activation):
    def forward(self, x):
        for index, spelling in enumerate(SPELLINGS[activation]):
            y = self.norms[index](self.conv(x))
            x = 3 * spelling(y + x if index % 2 else y)
        return x

    original = block_of(forward)
    original.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in SPELLINGS[activation])
    model = fuse(original.to(x))
    assert_same_results(model, original, x)
    expected = [f"fused: {'add, ' * (i % 2)}{activation}" for i in range(len(original.norms))]
    assert list(syncnorm.fusion_report(model).values()) == expected
    assert open_places(original, x) == len(expected) and open_places(model, x) == 0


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


def downsample(self, x):
    out = self.norm(self.conv(x))
    out += self.other(self.conv(x))
    return self.relu(out)


def three_branches(self, x):
    identity = self.norm(x)
    out = self.other(self.conv(x)) + self.third(x * x)
    out += identity
    return self.relu(out)


def changes_the_residual_first(self, x):
    skip = x * 2
    y = self.norm(x)
    skip.view(-1).mul_(3)
    return F.relu(y + skip)


def changes_the_residual_later(self, x):
    skip = x * 2
    y = F.silu(self.norm(x) + skip)
    return y + skip.mul_(3)


RELU, ADD, ADD_RELU = "fused: relu", "fused: add", "fused: add, relu"
CASES = {  # The forward, and a part of the report for each norm that it calls.
    "identity": (lambda s, x: s.relu(s.same(s.norm(x))), RELU),
    "idle dropout": (lambda s, x: s.relu(F.dropout(s.norm(x), 0.0)), RELU),
    "add alone": (lambda s, x: x + s.norm(x), ADD),
    "statements": (statements, ADD_RELU),
    "alias": (writes_to_an_alias, "fused: relu, add"),
    "later term": (lambda s, x: F.relu(s.norm(x) + x.flip(0)), ADD_RELU),
    "in place on a new tensor": (
        lambda s, x: F.relu(operator.iadd(s.conv(x), s.norm(x))),
        ADD_RELU,
    ),
    "downsample": (downsample, "not fused", ADD_RELU),
    "two norms": (lambda s, x: F.relu(torch.add(s.norm(x), s.other(x))), "later norm", ADD_RELU),
    "three branches": (three_branches, "not fused", ADD, ADD_RELU),
    "second use": (lambda s, x: (y := s.norm(x)) * F.relu(y), "second use"),
    "twice in one add": (lambda s, x: F.relu((y := s.norm(x)) + y), "second use"),
    "second use of the sum": (lambda s, x: (y := s.norm(x) + x) * F.relu(y), ADD),
    "broadcast": (lambda s, x: F.relu(s.norm(x) + s.shift), "broadcasts"),
    "constant": (lambda s, x: F.relu(s.norm(x) + 1), "broadcasts"),
    "other type": (lambda s, x: F.relu(x.float() + s.norm(x)), "changes the type"),
    "other layout": (lambda s, x: (x.mT.contiguous().mT + s.norm(x)).mT.view(-1), "layout"),
    "alpha": (lambda s, x: F.relu(torch.add(s.norm(x), x, alpha=2)), "add follows it"),
    "other limits": (lambda s, x: F.hardtanh(s.norm(x), 0, 5), "hardtanh follows it"),
    "parameter before the add": (lambda s, x: F.relu(s.norm(x) + s.conv(x)), "cannot wait"),
    "buffer before the add": (
        lambda s, x: s.norm(x) + x * s.norm.running_mean[:, None].clone(),
        "cannot wait",
    ),
    "writes over a shared term": (
        lambda s, x: (y := x * 2)[:] * y.add_(s.norm(x)).relu(),
        "writes over",
    ),
    "residual changed first": (changes_the_residual_first, "may be changed"),
    "residual changed later": (changes_the_residual_later, ADD),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.core
def test_pattern(x, case):
    forward, *expected = CASES[case]
    original = block_of(forward).to(x)
    model = fuse(original)
    assert_same_results(model, original, x, 1e-6 if case == "other type" else 1e-10)
    for line, part in zip(syncnorm.fusion_report(model).values(), expected, strict=True):
        assert line == part if part.startswith("fused") else part in line


def test_norm_without_a_backward_pass_gets_none_from_its_add(x):
    """That backward would all-reduce, and an unfused rank's would not."""
    original = block_of(lambda s, x: x + s.norm(x.detach())).to(x).requires_grad_(False)
    model = fuse(original)
    assert_same_results(model, original, x)
    assert "no backward" in syncnorm.fusion_report(model)["norm"]


def test_pattern_across_modules_and_with_changing_shapes(x):
    parent = block_of(lambda s, x: (y := s.extra(x)).add_(x).relu_() * y.shape[0])
    parent.extra = nn.Sequential(block_of(lambda s, x: s.norm(s.conv(x))))
    model = fuse(parent.to(x))
    for samples in (5, 4, 3):
        assert_same_results(model, parent, x[:samples, :, : samples + 1], modes=[True])
        assert syncnorm.fusion_report(model) == {"extra.0.norm": ADD_RELU}


STEPS = {
    "norm": lambda s, a, b: s.norm(a),
    "other norm": lambda s, a, b: s.other(a),
    "norm of a conv": lambda s, a, b: s.third(s.conv(a)),
    "chosen norm": lambda s, a, b: (s.norm if s.scale > 1 else s.other)(a),
    "add": lambda s, a, b: a + b,
    "add to": lambda s, a, b: b + a,
    "add in place": lambda s, a, b: operator.iadd(a, b),
    "add in place to": lambda s, a, b: b.add_(a),
    "relu": lambda s, a, b: F.relu(a),
    "relu in place": lambda s, a, b: s.relu(a),
    "leaky": lambda s, a, b: s.leaky(a),
    "silu": lambda s, a, b: F.silu(a),
    "scale in place": lambda s, a, b: (b.mul_(s.scale), a)[1],
    "view": lambda s, a, b: a[:],
    "branch": lambda s, a, b: b * s.scale if s.training else b,
}
NORMS, ADDS = ([name for name in STEPS if word in name] for word in ("norm", "add"))


def test_random_blocks_equal_their_unfused_selves(x):
    fused, compared = [], []
    operand = st.integers(0, 3)

    def step(names):
        return st.tuples(st.sampled_from(names), st.sampled_from([0, 0, 0, 1, 2]), operand)

    maybe = st.lists(step(list(STEPS)), max_size=1)
    chain = st.tuples(step(NORMS), maybe, st.lists(step(ADDS), max_size=2), maybe)

    @settings(max_examples=40, phases=[Phase.generate])
    @given(st.lists(chain, min_size=1, max_size=3), operand)
    def run(chains, last):
        program = [each for norm, *rest in chains for part in [[norm], *rest] for each in part]

        def forward(self, x):
            values = [x * 1, x.sin(), x * x, x + 1, x.cos()]
            for name, first, second in program:
                values.append(STEPS[name](self, values[-1 - first], values[-2 - second]))
            return values[-1].relu() + values[-3 - last] * x

        torch.manual_seed(0)
        original = block_of(forward).to(x)
        model = fuse(original)
        for scale, modes in [(2.0, [True, False]), (0.5, [True])]:
            model.scale = original.scale = scale
            try:  # Autograd refuses some programs, fused or not.
                trial = block_of(forward).to(x)
                trial.scale = scale
                for training in modes:
                    trial.train(training)(x.clone().requires_grad_() * 1).sum().backward()
            except RuntimeError:
                return
            assert_same_results(model, original, x, modes=modes)
        compared.append(program)
        fused.extend(v for v in syncnorm.fusion_report(model).values() if v.startswith("fused"))

    run()
    assert len(compared) >= 15 and len(fused) >= 10 and len(set(fused)) >= 3


def test_pass_is_linear_in_norms_that_wait_for_their_adds(monkeypatch):
    def calls_for(count):
        graph, calls = torch.fx.Graph(), []
        x = graph.placeholder("x")
        options = tuple(Options(True, True, 0.1, 1e-5, None, 0.01, False, False))
        arguments = tuple(Inputs(x)), options, None, None, "sync_batch_norm"
        norms = [graph.call_function(graph_node, arguments) for _ in range(count)]
        terms = [graph.call_function(torch.sin, (x,)) for _ in norms]
        graph.output(
            [graph.call_function(operator.add, pair) for pair in zip(norms, terms, strict=True)]
        )
        for node in graph.nodes:
            node.meta |= {"example_value": torch.empty(2, 2), nodes.LAYER: None}
        is_norm = nodes.is_norm
        with monkeypatch.context() as patch:
            patch.setattr(nodes, "is_norm", lambda node: calls.append(1) or is_norm(node))
            patterns.fuse(graph)
        return len(calls)

    assert calls_for(2000) < 11 * calls_for(200)


class Upsampled(nn.Module):
    """As in HRNet. On a GPU, autocast gives the other term another type than Dynamo predicts."""

    def __init__(self, add):
        super().__init__()
        self.conv, self.norm, self.add = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), add

    def forward(self, y):
        y = self.conv(y)
        other = nn.functional.interpolate(y[..., ::2, ::2], scale_factor=2)
        return self.add(other, self.norm(y)).relu()


@pytest.mark.parametrize("add", [operator.add, lambda a, b: b + a, lambda a, b: b.add_(a)])
@pytest.mark.parametrize("change", [None, torch.Tensor.double, channels_last])
def test_add_is_checked_on_the_real_tensors(device, add, change):
    """`change` is made to what the kernel gives, and so is not seen by Dynamo."""

    def upsample(x, size, *_):
        return change(x.repeat_interleave(2, 2).repeat_interleave(2, 3))

    plain, x = Upsampled(add).to(device), random(3, 4, 6, 6, device=device)
    model = syncnorm.fuse_activations(syncnorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if change is not None:
            library.impl("upsample_nearest2d", upsample, device.upper())
        with torch.autocast(device, torch.float16, enabled=change is None), torch.no_grad():
            output, expected = model(x), plain(x)
    assert (output.dtype, output.stride()) == (expected.dtype, expected.stride())
    assert_close(output, expected.double(), dtype=torch.float16)


def test_torch_that_is_newer_than_any_tested_runs_unfused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.99.0"))
    plain, x = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()), random(3, 4)
    for way in (lambda m: m, lambda m: torch.compile(m, backend="eager")):
        model = syncnorm.fuse_activations(syncnorm.convert_sync_batchnorm(copy.deepcopy(plain)))
        with pytest.warns(UserWarning, match="2.99.0 is newer"):
            assert_close(way(model)(x), copy.deepcopy(plain).double()(x.double()))
        assert syncnorm.fusion_report(model)["0"].startswith("not fused")

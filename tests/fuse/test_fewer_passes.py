"""Forks, pools, adds after the activation, and gradients that are slices of a `cat`'s."""

import itertools

import pytest
import torch
from fusion import assert_same_results, fuse, main_output
from neighbours import NETS, Net, fused_nodes, into_two_cats
from oracle import FLOATS, assert_close, channels_last, random
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm


@pytest.fixture
def images(device):
    return channels_last(random(3, 8, 7, 6, dtype=torch.float64, device=device))


def twins(name, x):
    original = Net(NETS[name].forward).to(x)
    return fuse(original, everywhere=True), original


@pytest.mark.parametrize("name", NETS)
@pytest.mark.core
def test_pattern(images, name):
    model, original = twins(name, images)
    assert_same_results(model, original, images)
    assert syncnorm.fusion_report(model)["norm"] == NETS[name].report
    assert fused_nodes(main_output(model(images.requires_grad_())))["Forked"] == NETS[name].forks


@pytest.mark.parametrize("name", ["everything", "fork of a sum", "fork into a cat"])
def test_double_backward(images, name):
    results = []
    for net in twins(name, images):
        x = images.clone().requires_grad_()
        (first,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
        results.append([first, *torch.autograd.grad(first.square().sum(), [x, net.norm.weight])])
    for ours, exact in zip(*results, strict=True):
        assert_close(ours, exact, tolerance=1e-9)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoint(images, is_reentrant):
    model, original = twins("everything", images)
    x, exact = (images.clone().requires_grad_() for _ in range(2))
    checkpoint(model, x, use_reentrant=is_reentrant).sin().sum().backward()
    original(exact).sin().sum().backward()
    assert_close(x.grad, exact.grad, tolerance=1e-10)
    assert_close(model.norm.running_var, original.norm.running_var)


@pytest.mark.parametrize(("backend", "is_dynamic"), [("inductor", False), ("aot_eager", True)])
@pytest.mark.core
def test_compiled(images, backend, is_dynamic):
    torch.compiler.reset()
    model, original = twins("everything", images)
    model.compile(backend=backend, dynamic=is_dynamic, fullgraph=True)
    assert_same_results(model, original, images, modes=[True])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same_results(
            model, original, images[:2, :, 1:].clone() if is_dynamic else images, modes=[True]
        )
    assert "syncnorm::forked_batch_norm_backward" in {event.name for event in profile.events()}
    assert syncnorm.fusion_report(model)["norm"] == NETS["everything"].report


@pytest.mark.parametrize("part", ["pool", "relu", "silu", "other"])
@pytest.mark.filterwarnings("ignore:Net cannot be captured", "ignore:fuse_activations fused")
def test_hook_on_an_absorbed_module_sees_the_whole_gradient(images, part):
    found = []
    for net in twins("everything", images):
        net(images)
        outputs = []
        net.get_submodule(part).register_forward_hook(lambda *call, o=outputs: o.append(call[2]))
        loss = net(images).sin().sum()
        found.append([*outputs, *torch.autograd.grad(loss, outputs)])
    for ours, exact in zip(*found, strict=True):
        assert_close(ours, exact, tolerance=1e-10)


def test_branch_that_gets_no_gradient(images):
    original = Net(lambda s, x: (s.conv(y := s.relu(s.norm(x))), y * y)).to(images)
    model = fuse(original)
    for used in range(2):
        x, exact = (images.clone().requires_grad_() for _ in range(2))
        output = model(x)[used]
        assert fused_nodes(output)["Forked"] == 1
        output.sin().sum().backward(), original(exact)[used].sin().sum().backward()
        assert_close(x.grad, exact.grad, tolerance=1e-10)


POOLS = [
    (3, 2, 1, False),
    (3, 2, 0, True),
    (2, 2, 0, False),
    (2, 2, 1, True),
    (2, 3, 0, True),
    (3, 3, 1, True),
]


# The kernels differ by type, so a GPU takes each pool in each.
POOL_CASES = [
    *(("cpu", *each) for each in zip(POOLS, itertools.cycle(FLOATS))),
    *(pytest.param("cuda", *e, marks=pytest.mark.cuda) for e in itertools.product(POOLS, FLOATS)),
]


def pooling_twins(pool, dtype, device, training):
    """A fused model for input of this type, and a plain one in float64. Weights have both signs."""
    plain = nn.Sequential(
        nn.BatchNorm2d(16, 1e-30), nn.ReLU(), nn.MaxPool2d(*pool[:3], 1, False, pool[3])
    )
    plain[0].weight.data[::3], plain[0].bias.data[::2] = -2, -0.5
    model = fuse(plain.to(device).train(training)).to(torch.promote_types(dtype, torch.float32))
    return model, plain.double()


def pooled_results(net, x):
    output = net(x := x.detach().requires_grad_())
    grad = random(*output.shape, device=x.device, std=3).round().to(x.dtype)
    return output, *torch.autograd.grad(output, [x, *net.parameters()], grad)


@pytest.mark.parametrize(("device", "pool", "dtype"), POOL_CASES, ids=str)
def test_pool_breaks_ties_and_passes_nan_as_torchs(device, pool, dtype):
    """In eval mode and on small integers, every type is exact, and each NaN stays where it is."""
    model, plain = pooling_twins(pool, dtype, device, training=False)
    sizes = (2, 9, 8), (1, 3, 3), (3, 4, 11), (0, 5, 5)
    for size, odd in itertools.product(sizes, (-2, torch.nan, -torch.nan, -torch.inf)):
        x = channels_last(random(size[0], 16, *size[1:], device=device).round().to(dtype))
        x[x == -2] = odd
        ours, exact = pooled_results(model, x), pooled_results(plain, x.double())
        # The parameters' gradients are sums, and so larger.
        for *pair, atol in zip(ours, exact, (1e-14, 1e-14, 1e-12, 1e-12), strict=True):
            torch.testing.assert_close(*pair, rtol=0, atol=atol, equal_nan=True, check_dtype=False)
        assert not size[0] or ours[0].stride() == exact[0].stride()
        assert not size[0] or syncnorm.fusion_report(model) == {"0": "fused: relu, max pool"}


@pytest.mark.parametrize(("device", "pool", "dtype"), POOL_CASES, ids=str)
def test_pool_in_training(device, pool, dtype):
    """On integers, rounding makes no new ties. On a GPU, several blocks share the last size."""
    model, plain = pooling_twins(pool, dtype, device, training=True)
    for size in [(2, 9, 8), (3, 4, 11)] + [(9, 101, 90)] * (device == "cuda"):
        x = channels_last(random(size[0], 16, *size[1:], device=device).round().to(dtype))
        for pair in zip(pooled_results(model, x), pooled_results(plain, x.double()), strict=True):
            assert_close(*pair, dtype=dtype)
        assert syncnorm.fusion_report(model) == {"0": "fused: relu, max pool"}


def test_pool_compares_values_as_they_are_rounded(device):
    plain = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)).to(device).eval()
    nn.init.constant_(plain[0].bias, 512)  # Beside which bfloat16 cannot tell 0 from 1.
    x = torch.tensor([[0.0, 1], [1, 0]], dtype=torch.bfloat16, device=device).expand(1, 8, 2, 2)
    x = channels_last(x).requires_grad_()
    fuse(plain)(x).sum().backward()
    assert x.grad[0, :, 0, 0].all() and x.grad.count_nonzero() == 8


@pytest.mark.parametrize(
    "change", [torch.Tensor.contiguous, lambda x: x[:, :, :2], lambda x: x[..., ::2]]
)
def test_pool_is_left_to_torch_for_other_tensors(images, change):
    model, original = twins("pool", images)
    assert_same_results(model, original, change(images), modes=[True])
    output, expected = model(change(images)), original(change(images))
    assert output.stride() == expected.stride()
    assert syncnorm.fusion_report(model)["norm"] == "fused: relu"


SHAPES = [(300, 8), (5, 16, 3, 3), (3, 8, 24, 24), (3, 8, 19, 21), (1, 8, 4, 6), (4, 5, 3, 3)]


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["first", "last"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_each_walk_in_each_type(device, dtype, layout, poisoned_memory):
    for shape, extra in zip(SHAPES, [8, 16, 8, 8, 3, 8], strict=True):
        original = Net(into_two_cats)
        original.norm = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(shape[1])
        model, results = fuse(original.to(device)), []
        sizes = shape, shape, (shape[0], extra, *shape[2:])
        given = [
            layout(random(*s, dtype=dtype, device=device, seed=i)) for i, s in enumerate(sizes)
        ]
        for net, wide in (model, dtype), (original.double(), torch.float64):
            leaves = [each.to(wide, copy=True).requires_grad_() for each in given]
            poisoned_memory()
            outputs = net(*leaves)
            grads = [layout(random(*y.shape, dtype=dtype, seed=5).to(y)) for y in outputs]
            wanted = *leaves[:2], *net.norm.parameters()
            results.append([*outputs, *torch.autograd.grad(outputs, wanted, grads)])
        for ours, exact in zip(*results, strict=True):
            assert_close(ours, exact, str(shape), dtype=dtype)
        assert syncnorm.fusion_report(model) == {"norm": "fused: silu, add"}

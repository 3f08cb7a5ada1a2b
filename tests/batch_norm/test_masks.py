"""Padded batches. `check` puts NaN wherever the mask is False, in every tensor."""

import oracle
import pytest
import torch
from batch_norm_case import check, compare, expect, make_layer, parameter_type, random_mask
from oracle import FLOATS, assert_close, channels_last, random
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.functional import sync_batch_norm

LAYOUTS = pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["nchw", "nhwc"])
SHAPES = [
    (300, 5),
    (9, 1001),
    (6, 64, 100),
    (4, 16, 1000),
    (5, 3, 333),
    (3, 1, 9, 9),
    (2, 9, 4, 5, 6),
]


@LAYOUTS
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_matches_batch_norm_of_the_valid_positions(device, dtype, layout, training):
    for shape in SHAPES:
        x = layout(random(*shape, dtype=dtype, device=device, mean=1, std=2))
        layer = make_layer(shape[1], device, parameter_type(dtype)).train(training)
        output = check(layer, [x], masks=[random_mask(x, threshold=-0.5)])
        assert output.stride() == oracle.output_strides(x)


@pytest.mark.parametrize("activation", [None, "leaky_relu", "gelu"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_activations_and_residuals(device, activation, has_residual):
    for shape in SHAPES[2:5]:
        x, residual = random(2, *shape, device=device)
        how = {"residuals": [residual] if has_residual else None, "activation": activation}
        check(make_layer(shape[1], device), [x], masks=[random_mask(x)], **how)


def test_in_place(device):
    x, layer = random(4, 6, 90, device=device), make_layer(6, device, inplace=True)
    check(layer, [x], masks=[random_mask(x)], activation="leaky_relu")


@LAYOUTS
def test_long_padding_in_front_costs_no_digits(device, layout):
    x = layout(random(8, 8, 40_000, device=device, mean=1000))
    mask = torch.arange(40_000, device=device) >= 5000 * torch.arange(8, device=device)[:, None]
    layer = syncnorm.SyncBatchNorm(8, momentum=1.0, device=device)
    check(layer, [x], masks=[mask])


@pytest.mark.parametrize("valid", [0, 1])
def test_no_valid_position_or_one(device, valid):
    layer, before = make_layer(4, device), make_layer(4, device)
    x = random(3, 4, 50, device=device).requires_grad_()
    output = layer(x, mask=torch.arange(150, device=device).view(3, 50) < valid)
    output.sum().backward()
    assert_close(output.sum((0, 2)), layer.bias * valid)
    assert x.grad.abs().max() < 1e-3 and (layer.bias.grad == valid).all()
    assert torch.equal(layer.running_var, before.running_var)
    assert torch.equal(layer.running_mean, before.running_mean) == (not valid)


MASK_VIEWS = {
    "odd offset": lambda m: torch.cat([m[0, :1], m.flatten()])[1:].view(m.shape),
    "transposed": lambda m: m.T.contiguous().T,
    "expanded": lambda m: m[:1].expand_as(m),
    "with gaps": lambda m: torch.stack([m, ~m], -1)[..., 0],
}


@LAYOUTS
@pytest.mark.parametrize("view", MASK_VIEWS)
def test_masks_that_are_views(device, layout, view):
    x = layout(random(5, 8, 512, device=device, dtype=torch.bfloat16))
    for _ in range(2):
        check(make_layer(8, device), [x], masks=[MASK_VIEWS[view](random_mask(x))])


def test_offloading_and_checkpointing(device):
    layer, x = make_layer(6, device), channels_last(random(4, 6, 5, 7, device=device))
    x = x.transpose(2, 3)

    def offloaded(x, **how):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
            return layer(x, **how)

    for call in (offloaded, lambda x, **how: checkpoint(layer, x, use_reentrant=False, **how)):
        check(layer, [x], residuals=[x], masks=[random_mask(x)], call=call)
    assert layer.num_batches_tracked == 2


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_double_backward(device, activation):
    layer = make_layer(3, device, torch.float64)
    x, residual = random(2, 4, 3, 5, dtype=torch.float64, device=device)
    mask, leaves = random_mask(x), [x.requires_grad_(), residual.requires_grad_()]

    def call(x, residual):
        x, residual = (torch.where(mask[:, None], t, torch.nan) for t in (x, residual))
        return layer(x, residual=residual, activation=activation, mask=mask)

    exact, grads = expect(layer, [x], None, [residual], activation, masks=[mask])
    found = torch.autograd.grad(call(*leaves), leaves, grads[0], create_graph=True)
    assert_close(found[0], exact.grad_input[0])
    assert_close(found[1], exact.grad_residual[0])
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@pytest.mark.core
def test_compiled_as_one_graph_for_all_masks_and_lengths(device):
    torch.compiler.reset()
    layer = make_layer(6, device)
    call = torch.compile(layer, fullgraph=True, dynamic=True)
    for shape, stance in [((4, 6, 50), "default"), ((3, 6, 71), "fail_on_recompile")]:
        x = random(*shape, device=device)
        with torch.compiler.set_stance(stance):
            check(layer, [x], residuals=[x], masks=[random_mask(x)], call=call)


@pytest.mark.cuda
def test_replay_follows_the_mask():
    layer, graph = make_layer(16, "cuda"), torch.cuda.CUDAGraph()
    x = random(8, 16, 2000, device="cuda").requires_grad_()
    mask, other = random_mask(x), random_mask(x, 1, 1.0)
    check(make_layer(16, "cuda"), [x], masks=[mask])
    exact, grads = expect(layer, [x], masks=[other])
    with torch.cuda.graph(graph):
        output = layer(x, mask=mask)
        output.backward(grads[0])
    mask.copy_(other)
    graph.replay()
    compare(layer, exact, 0, x, output)


class Block(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first, self.second = make_layer(6, device), make_layer(6, device)

    def forward(self, x, mask):
        return (self.second(self.first(x, mask=mask).relu(), mask=mask) + x).relu()


def block_oracle(x, mask, training):
    def norm(x):
        layer = make_layer(6, x.device).train(training)
        return expect(layer, [x], masks=[mask])[0].output[0].detach()

    return (norm(norm(x.double()).relu()) + x).relu()


TOOLS = {
    "fused": lambda block, *_: syncnorm.fuse_activations(block),
    "fx": lambda block, *_: fx.symbolic_trace(block),
    "export": lambda block, *call: torch.export.export(block, call).module(),
}


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.core
def test_tools_keep_the_mask_and_what_is_added_after_it(device, tool, training):
    x, block = random(4, 6, 20, device=device), Block(device).train(training)
    model, mask = TOOLS[tool](block, x, random_mask(x, 1)), random_mask(x)
    exact, _ = expect(block.first, [x], masks=[mask])
    assert_close(model(x, mask), block_oracle(x, mask, training))
    assert_close(model.first.running_var, exact.running_var)
    if tool == "fused":
        report = syncnorm.fusion_report(block)
        assert report["first"] == "fused: relu" and "mask" in report["second"]


def test_function_under_a_transform(device):
    x = random(4, 6, 20, device=device)
    mask, grad = random_mask(x), random(4, 6, 20, device=device, seed=1)
    exact = oracle.batch_norm([x], [grad], masks=[mask])
    call = lambda x: sync_batch_norm(x, None, None, training=True, mask=mask)  # noqa: E731
    output, backward = torch.func.vjp(call, x.where(mask[:, None], torch.nan))
    assert_close(output, exact.output[0])
    assert_close(backward(grad)[0], exact.grad_input[0])

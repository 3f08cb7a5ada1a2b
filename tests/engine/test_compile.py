"""torch.compile on one rank."""

import pytest
import torch
import torch.distributed as dist
from batch_norm_case import check, make_layer
from layer_norm_case import check as check_layer_norm
from layer_norm_case import make as layer_norm_tensors
from oracle import assert_close, channels_last, random
from small_models import make as make_model
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.functional import dropout_residual_layer_norm


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def eager_random_numbers():
    """Inductor draws seeds in its own way, and the oracle must know the mask."""
    with torch._inductor.config.patch(fallback_random=True):
        yield


@pytest.mark.parametrize(
    ("options", "activation", "has_residual", "training"),
    [
        ({}, None, True, True),
        ({}, "relu", True, True),
        ({"affine": False}, "silu", True, True),
        ({"inplace": True}, "leaky_relu", False, True),
        ({"track_running_stats": False}, None, False, True),
        ({}, "relu", True, False),
    ],
    ids=str,
)
@pytest.mark.core
def test_batch_norm_is_one_graph_for_all_shapes(
    device, options, activation, has_residual, training
):
    layer = make_layer(6, device, **options).train(training)
    call = torch.compile(layer, fullgraph=True, dynamic=True)
    for shape, stance in [((4, 6, 5, 7), "default"), ((3, 6, 20, 19), "fail_on_recompile")]:
        x, residual = (random(*shape, device=device, seed=seed) for seed in range(2))
        residuals = [residual] if has_residual else None
        with torch.compiler.set_stance(stance):
            check(layer, [x], residuals=residuals, activation=activation, call=call)
    assert layer.num_batches_tracked in (None, 2 * training)


def test_layouts_and_cumulative_average(device):
    layer, theirs = (
        syncnorm.SyncBatchNorm(6, momentum=None).to(device),
        nn.BatchNorm2d(6, momentum=None),
    )
    call = torch.compile(lambda x: layer(x[:, 1:7]) * 2, fullgraph=True)
    for seed in range(3):
        x = channels_last(random(4, 8, 5, 5, device=device, seed=seed))
        assert_close(call(x), theirs.to(device).double()(x[:, 1:7].double()) * 2)
    assert_close(layer.running_var, theirs.running_var)


def test_like_blocks_share_one_graph(device):
    counter = CompileCounterWithBackend("aot_eager")
    blocks = nn.Sequential(*(nn.Sequential(nn.BatchNorm1d(6), nn.ReLU()) for _ in range(12)))
    syncnorm.fuse_activations(syncnorm.convert_sync_batchnorm(blocks)).to(device)
    run = torch.compile(lambda block, x: block(x), fullgraph=True, backend=counter)
    x = random(9, 6, device=device)
    for block in [*blocks, *blocks]:
        run(block, x)
    assert counter.frame_count == 1
    assert all(block[0].num_batches_tracked == 2 for block in blocks)


def test_layer_compiled_before_there_is_a_group_synchronises_once_there_is():
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    run = torch.compile(syncnorm.SyncBatchNorm(6), fullgraph=True, backend=backend)
    run(random(9, 6))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        run(random(9, 6))
    finally:
        dist.destroy_process_group()
    assert ["all_reduce" in graph.code for graph in graphs] == [False, True]


def test_fused_residual_block_is_one_graph(device):
    model, exact = make_model("fused", device)
    x = random(4, 3, 6, 8, device=device)
    compiled = torch.compile(model.train(), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), exact.train()(x.double()))


@pytest.mark.parametrize("order", ["compile(checkpoint)", "checkpoint(compile)"])
def test_checkpointing_updates_running_statistics_once(device, order):
    layer = make_layer(6, device)
    if order == "compile(checkpoint)":
        run = torch.compile(
            lambda x: checkpoint(lambda x: layer(x * 2 / 2) * 2 / 2, x, use_reentrant=False),
            fullgraph=True,
        )
    else:
        inner = torch.compile(layer, fullgraph=True)
        run = lambda x: checkpoint(inner, x, use_reentrant=False)  # noqa: E731
    check(layer, [random(4, 6, 5, device=device)], call=lambda x, residual: run(x))
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize(
    ("options", "without"),
    [
        ({"p": 0.2, "use": "both"}, []),
        ({}, []),
        ({"rms": True}, ["residual", "input_bias", "bias"]),
    ],
    ids=str,
)
@pytest.mark.core
def test_layer_norm_is_one_graph_for_all_row_counts(device, options, without, eager_random_numbers):
    call = torch.compile(dropout_residual_layer_norm, fullgraph=True, dynamic=True)
    for rows, stance in [(5, "default"), (11, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            check_layer_norm(
                layer_norm_tensors((rows, 96), device, without=without), call=call, **options
            )


def test_two_dropouts_of_one_input_get_different_masks(device):
    layer = syncnorm.FusedDropoutResidualLayerNorm(96, p=0.5, prenorm=True, device=device)
    both = torch.compile(lambda x: (layer(x)[1], layer(x)[1]), fullgraph=True)
    x = torch.ones(64, 96, device=device)
    first, second, third, _ = *both(x), *both(x)
    assert (
        0.4 < (first != second).float().mean() < 0.6 and 0.4 < (first != third).float().mean() < 0.6
    )


def test_checkpointed_dropout_repeats_its_mask(device, eager_random_numbers):
    def call(input, residual, **rest):
        return checkpoint(
            dropout_residual_layer_norm, input * 1, residual, use_reentrant=False, **rest
        )

    check_layer_norm(
        layer_norm_tensors((5, 96), device), call=torch.compile(call, fullgraph=True), p=0.5
    )


@pytest.mark.core
def test_modes_and_profilers_see_the_ops_of_a_compiled_step(device, one_rank_group):
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **(kwargs or {}))

    layer, x = make_layer(6, device, process_group=one_rank_group), random(9, 6, device=device)
    compiled = torch.compile(layer, fullgraph=True)
    for _ in range(3):
        check(layer, [x], call=compiled)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss = compiled(x.requires_grad_()).sum()
    with Record():
        loss.backward()
    assert "syncnorm::sync_batch_norm_forward_updating" in [
        event.name for event in profile.events()
    ]
    assert "syncnorm::sync_batch_norm_backward" in seen


@pytest.mark.core
def test_opcheck(device, one_rank_group):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "syncnorm":
                calls.append((op, [a.detach().clone() if torch.is_tensor(a) else a for a in args]))
            return op(*args, **(kwargs or {}))

    x = random(3, 6, 40, device=device).requires_grad_()
    layer = make_layer(6, device)
    tail = syncnorm.FusedDropoutResidualLayerNorm(40, p=0.1, input_bias=True, device=device)
    with Record():
        y = layer(x, residual=x, activation="relu")
        tail(layer.eval()(channels_last(y)), x).square().sum().backward()
        make_layer(6, device, track_running_stats=False)(x)
        make_layer(6, device, process_group=one_rank_group)(x).sum().backward()
        torch.ops.syncnorm.after(layer.weight.grad, x.double())
    assert len({op for op, _ in calls}) == 6
    for op, args in calls:
        torch.library.opcheck(op, tuple(args))

"""A layer stays what it was: its strides, what it accepts, and statistics that stay finite."""

import copy
import itertools

import pytest
import torch
from oracle import assert_close, random
from torch import fx, nn
from torch.profiler import profile

import syncnorm

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 5), (3, 4, 5, 2), (3, 4, 2, 5, 2)])
@pytest.mark.parametrize("compiled", [False, True])
def test_output_is_channels_last_for_such_input_and_else_contiguous(device, shape, compiled):
    torch.compiler.reset()
    layer, dims = syncnorm.SyncBatchNorm(4, device=device), len(shape)
    run = torch.compile(layer, backend="aot_eager", dynamic=False) if compiled else layer
    last, orders = (0, *range(2, dims), 1), [*itertools.permutations(range(dims))]
    for order in [last, *orders[:: len(orders) // 3 + 1 if compiled else 1]] * 2:
        x = torch.empty_permuted(shape, order, device=device).copy_(random(*shape)).requires_grad_()
        output, wide = run(x), x.detach().double().requires_grad_()
        exact = nn.functional.batch_norm(wide, None, None, training=True)
        expected = CHANNELS_LAST.get(dims) if order == last else None
        assert output.is_contiguous(memory_format=expected or torch.contiguous_format), order
        assert_close(output, exact)
        output.sin().sum().backward(), exact.sin().sum().backward()
        assert_close(x.grad, wide.grad)


def test_layer_without_tensors_takes_any_width(device):
    plain, x = nn.BatchNorm2d(8, affine=False, track_running_stats=False), random(3, 5, 2, 2)
    assert_close(syncnorm.convert_sync_batchnorm(plain)(x.to(device)).cpu(), plain(x.double()))


def by_grad_transform(layer, x):
    state = {name: each.detach() for name, each in layer.state_dict().items()}
    call = lambda x, state: torch.func.functional_call(layer, state, (x,)).sum()  # noqa: E731
    torch.func.grad(call)(x, state)


ROUTES = {
    "eager": lambda layer, x: layer(x),
    "compiled": lambda layer, x: torch.compile(layer, backend="aot_eager")(x),
    "torch.func": by_grad_transform,
    "fx": lambda layer, x: fx.symbolic_trace(nn.Sequential(layer))(x),
    "masked": lambda layer, x: layer(x, mask=torch.ones_like(x[:, 0]).bool()),
}


@pytest.mark.filterwarnings("ignore:syncnorm's kernels cannot")
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.core
def test_batch_that_is_not_finite_is_left_out_by_default(device, route, momentum):
    torch.compiler.reset()
    plain = nn.BatchNorm1d(700, momentum=momentum, device=device)
    layer, plain = syncnorm.convert_sync_batchnorm(copy.deepcopy(plain)), plain.double()
    for step in range(3):
        x = random(5, 700, device=device, seed=step, mean=step)
        before = copy.deepcopy(plain.state_dict())
        if step == 1:
            x[2, 600] = torch.inf
        ROUTES[route](layer, x), plain(x.double())
        if step == 1 and momentum is None:
            plain.load_state_dict(before)
        elif step == 1:
            for name in ("running_mean", "running_var"):
                getattr(plain, name)[600] = before[name][600]
    for name, exact in plain.state_dict().items():
        assert_close(layer.state_dict()[name].float(), exact.double(), name)


def test_exported_training_pass_leaves_out_what_is_not_finite():
    layer, x = syncnorm.SyncBatchNorm(2), random(5, 2, mean=3)
    exported = torch.export.export(layer, (x,)).module()
    x[0, 0] = torch.nan
    exported(x)
    assert exported.running_mean.tolist() == [0, pytest.approx(0.1 * float(x[:, 1].mean()))]


@pytest.mark.parametrize("way", [lambda m: m, syncnorm.fuse_activations, torch.compile])
def test_profiler_shows_the_layers_name(one_rank_group, device, way):
    torch.compiler.reset()
    net = nn.Sequential(nn.Identity(), nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())).to(device)
    model, x = (
        way(syncnorm.convert_sync_batchnorm(net, one_rank_group)),
        random(3, 4, device=device),
    )
    model(x)
    with profile() as profiled:
        model(x)
    assert "syncnorm: 1.0" in {event.name for event in profiled.events()}


def test_eps_in_the_place_of_p_is_refused():
    with pytest.raises(ValueError, match=r"p=1e-06 looks like an eps"):
        syncnorm.FusedDropoutResidualLayerNorm(768, 1e-6)

"""The layer in training loops, on one rank."""

import copy
import io

import oracle
import pytest
import torch
from batch_norm_case import check, compare, expect, make_layer
from oracle import assert_close, random
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import update_bn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.functional import sync_batch_norm

pytestmark = pytest.mark.core


@pytest.fixture
def x(device):
    return random(6, 8, 9, 9, device=device, mean=1).requires_grad_()


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    "options",
    [
        {"affine": False},
        {"bias": False},
        {"track_running_stats": False},
        {"eps": 0.5, "momentum": 0.7},
    ],
    ids=str,
)
def test_options_are_torchs(device, x, options, training):
    check(make_layer(8, device, **options).train(training), [x])


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("frozen", [["weight"], ["bias"], ["weight", "bias"], ["input"]], ids=str)
def test_frozen_tensors_get_no_gradient(device, x, frozen, training):
    layer = make_layer(8, device).train(training)
    parameters = [getattr(layer, name).requires_grad_(False) for name in frozen if name != "input"]
    check(layer, [x], needs_grad="input" not in frozen)
    assert all(parameter.grad is None for parameter in parameters)


def test_two_forwards_then_one_backward(device, x):
    layer = make_layer(8, device)
    other = random(3, 8, 5, device=device, seed=5, std=4).requires_grad_()
    (first, first_grads), (second, second_grads) = expect(layer, [x]), expect(layer, [other])
    torch.autograd.backward([layer(x), layer(other)], first_grads + second_grads)
    assert_close(x.grad, first.grad_input[0])
    assert_close(other.grad, second.grad_input[0])
    assert_close(layer.weight.grad, first.grad_weight[0] + second.grad_weight[0])


def test_output_may_be_changed_in_place(device, x):
    layer = make_layer(8, device)
    residual = random(*x.shape, device=device, seed=2)
    exact, grads = expect(layer, [x], residuals=[residual], activation="relu")
    output = layer(x)
    output += residual
    output.relu_().backward(grads[0])
    compare(layer, exact, 0, x, output)


def test_eval_backward_ignores_a_later_training_forward(device, x):
    layer = make_layer(8, device).eval()
    exact, grads = expect(layer, [x])
    output = layer(x)
    layer.train()(10 * x.detach())
    output.backward(grads[0])
    assert_close(x.grad, exact.grad_input[0])
    assert_close(layer.weight.grad, exact.grad_weight[0])


def test_update_bn_gives_the_cumulative_average(device):
    batches = [random(5, 8, 3, 3, device=device, seed=seed, mean=seed) for seed in range(4)]
    ours, theirs = make_layer(8, device), nn.BatchNorm2d(8, device=device, dtype=torch.float64)
    update_bn(batches, ours)
    update_bn([batch.double() for batch in batches], theirs)
    assert_close(ours.running_mean, theirs.running_mean)
    assert_close(ours.running_var, theirs.running_var)
    assert ours.num_batches_tracked == 4 and ours.momentum == 0.1


def test_attributes_changed_later_take_effect(device, x):
    layer = make_layer(8, device)
    layer(x)
    layer.eps, layer.momentum = 0.25, 0.9
    check(layer, [x])
    layer.track_running_stats = False
    before = copy.deepcopy(layer.state_dict())
    layer(3 * x)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_momentum_as_a_tensor_that_changes(device, x):
    layer, momentum = make_layer(8, device), torch.tensor(0.25)
    for _ in range(2):
        layer.momentum = float(momentum)
        exact, _ = expect(layer, [x])
        layer.momentum = momentum
        layer(x)
        assert_close(layer.running_var, exact.running_var)
        momentum += 0.5


def test_counter_that_has_become_a_float(device, x):
    ours, theirs = (
        cls(8, momentum=None).to(device).type(torch.float64)
        for cls in (syncnorm.SyncBatchNorm, nn.BatchNorm2d)
    )
    for scale in (1, 2, 3):
        ours(x.double() * scale), theirs(x.double() * scale)
    assert ours.num_batches_tracked.dtype == torch.float64 and ours.num_batches_tracked == 3
    assert_close(ours.running_var, theirs.running_var)


def test_pruned_weight_is_used(device, x):
    layer = prune.l1_unstructured(make_layer(8, device), "weight", 3)
    assert_close(layer(x), oracle.batch_norm([x], [x], layer.weight, layer.bias).output[0])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_updates_running_statistics_once(device, x, reentrant):
    layer = make_layer(8, device)

    def call(x, residual, activation):
        return checkpoint(
            lambda x, r: layer(x, residual=r, activation=activation),
            *(x, residual),
            use_reentrant=reentrant,
        )

    check(
        layer,
        [x],
        residuals=[random(*x.shape, device=device, seed=1)],
        activation="relu",
        call=call,
    )
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_wrapper_that_tracks_only_in_the_second_pass(device, x, compiled):
    layer = make_layer(8, device)
    forward = torch.compile(layer) if compiled else layer

    def run(x):
        layer.track_running_stats = torch.is_grad_enabled()
        output = forward(x)
        layer.track_running_stats = True
        return output

    for step, function in enumerate([run, run, forward, run], 1):
        check(layer, [x], call=lambda x, f=function, **_: checkpoint(f, x, use_reentrant=True))
        assert layer.num_batches_tracked == step


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_double_backward(device, activation, has_residual, training):
    shapes = [(3, 2, 3), (2,), (2,)] + [(3, 2, 3)] * has_residual
    inputs = [
        random(*shape, dtype=torch.float64, device=device, seed=seed).requires_grad_()
        for seed, shape in enumerate(shapes)
    ]
    mean, var = torch.tensor([[0.5, -1], [2, 0.7]], dtype=torch.float64, device=device)

    def function(x, weight, bias, residual=None):
        arguments = x, mean.clone(), var.clone(), weight, bias, training
        return sync_batch_norm(*arguments, residual=residual, activation=activation)

    grad = random(3, 2, 3, dtype=torch.float64, device=device, seed=9)
    exact = oracle.batch_norm(
        inputs[:1], [grad], *inputs[1:3], (mean, var), residuals=inputs[3:],
        activation=activation, training=training,
    )  # fmt: skip
    found = torch.autograd.grad(function(*inputs), inputs, grad, create_graph=True)
    wanted = exact.grad_input, exact.grad_weight, exact.grad_bias, exact.grad_residual
    for result, (value,) in zip(found, wanted, strict=False):
        assert_close(result, value)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_inference_mode(device, x):
    layer = make_layer(8, device)
    for training in (True, False):
        exact, _ = expect(layer.train(training), [x])
        with torch.inference_mode():
            assert_close(layer(x), exact.output[0])
        assert_close(layer.running_var, exact.running_var)
    check(layer.train(), [x])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_whole_layer_in_16_bits(device, x, dtype):
    check(make_layer(8, device).to(dtype), [x.to(dtype)])


def test_construction_on_the_meta_device(device, x):
    with torch.device("meta"):
        layer = syncnorm.SyncBatchNorm(8, bias=False)
        assert layer(torch.empty(2, 8, 3)).shape == (2, 8, 3)
    layer.to_empty(device=device).reset_parameters()
    assert (layer.weight == 1).all() and layer.num_batches_tracked == 0
    check(layer, [x])


def test_deterministic_algorithms(device, x):
    torch.use_deterministic_algorithms(True)
    try:
        check(make_layer(8, device), [x], residuals=[x * 2], activation="relu")
    finally:
        torch.use_deterministic_algorithms(False)


def test_grad_scaler_skips_an_overflow_and_trains_on(device, x):
    norm = syncnorm.SyncBatchNorm(8, skip_nonfinite=True)
    tail = syncnorm.FusedDropoutResidualLayerNorm(9, p=0.1)
    model = nn.Sequential(nn.Conv2d(8, 8, 1), norm, tail).to(device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler(device, 256)
    losses = []
    for step in range(8):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            output = model(x * (1e6 if step == 1 else 1))
        assert output.dtype == torch.float16
        losses.append(output.float().square().mean())
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 128 and losses[-1] < losses[0] / 2
    assert all(value.isfinite().all() for value in model.state_dict().values())


def test_tensor_subclass_is_kept(device, x):
    class Tagged(torch.Tensor):
        pass

    layer = make_layer(8, device)
    exact, _ = expect(layer, [x])
    output = layer(x.as_subclass(Tagged))
    assert isinstance(output, Tagged)
    assert_close(output, exact.output[0])


@pytest.mark.parametrize("peer", [nn.SyncBatchNorm, nn.BatchNorm2d])
@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_state_dicts_load_strictly_both_ways(peer, options):
    for source, target in [(syncnorm.SyncBatchNorm, peer), (peer, syncnorm.SyncBatchNorm)]:
        saved, layer = (
            make_layer(4, "cpu", cls=source, **options).state_dict(),
            target(4, **options),
        )
        layer.load_state_dict(saved, strict=True)
        torch.testing.assert_close(layer.state_dict(), saved, rtol=0, atol=0)
        assert layer.state_dict()._metadata == saved._metadata


def test_copies_share_an_explicit_group(device, x, one_rank_group):
    layer = make_layer(8, device, process_group=one_rank_group)
    with syncnorm.local(layer):
        twin = copy.deepcopy(layer)
    assert twin.process_group is copy.copy(layer).process_group is one_rank_group
    assert twin.weight is not layer.weight and vars(twin).keys() == vars(layer).keys()
    file = io.BytesIO()
    torch.save(layer, file)
    check(torch.load(io.BytesIO(file.getvalue()), weights_only=False), [x])

"""`activation=`, `residual=` and `inplace=True`, on one rank."""

import warnings

import oracle
import pytest
import torch
from batch_norm_case import check, make_layer, parameter_type
from oracle import FLOATS, assert_close, channels_last, random
from saved_memory import saved_bytes
from torch import nn

import syncnorm


def inputs(dtype, device, seed=0):
    """Small planes, large ones, ragged large ones, and channels-last with an odd C."""
    shapes = [(6, 8, 7, 7), (3, 3, 16, 24), (3, 5, 19, 21), (4, 13, 9, 11)]
    *planar, last = (random(*s, dtype=dtype, device=device, seed=seed, mean=0.5) for s in shapes)
    return *planar, channels_last(last)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("has_residual", [False, True], ids=["", "residual"])
@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_matches_oracle(device, dtype, activation, has_residual, training, poisoned_memory):
    for x, residual in zip(inputs(dtype, device), inputs(dtype, device, seed=1), strict=True):
        layer = make_layer(x.shape[1], device, parameter_type(dtype)).train(training)
        residuals = [residual] if has_residual else None
        poisoned_memory()
        check(layer, [x], residuals=residuals, activation=activation, negative_slope=0.2)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_from_end_to_end_of_their_range(device, dtype, activation):
    layer = make_layer(4, device, parameter_type(dtype)).eval()
    for limit in (8, 200):
        x = torch.linspace(-limit, limit, 4000, device=device).to(dtype).view(-1, 4)
        check(layer, [x], activation=activation)
        check(layer, [x / 2], residuals=[x / 2], activation=activation)


@pytest.mark.parametrize("activation", oracle.KINKS)
def test_gradient_right_at_a_kink_is_torchs(device, activation):
    layer = syncnorm.SyncBatchNorm(1, eps=0, device=device).eval()
    x = torch.tensor([[-3.0], [0], [3], [6]], device=device, requires_grad=True)
    (exact,) = torch.autograd.grad(oracle.ACTIVATIONS[activation](x.double(), 0.01).sum(), x)
    for residual in (None, torch.zeros_like(x)):
        output = layer(x, residual=residual, activation=activation)
        assert_close(torch.autograd.grad(output.sum(), x)[0], exact)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_residual_may_have_another_layout(device, activation):
    x, residual = random(2, 4, 6, 5, 5, device=device)
    for other in (channels_last(residual), residual[:1].expand_as(x)):
        check(make_layer(6, device), [x], residuals=[other], activation=activation)


def test_backward_opens_relu_exactly_where_forward_did(device):
    # Inputs within rounding of the kink.
    layer = make_layer(8, device).eval()
    kink = layer.running_mean - layer.bias * (layer.running_var + layer.eps).sqrt() / layer.weight
    x = (kink + random(5000, 8, device=device, std=1e-7)).detach().requires_grad_()
    output = layer(x, activation="relu")
    output.sum().backward()
    assert 0.1 < (output > 0).float().mean() < 0.9
    assert torch.equal(output > 0, x.grad != 0)


def test_residual_and_relu_keep_a_bit_per_element(device):
    x, residual = channels_last(random(16, 16, 16, 16, dtype=torch.bfloat16, device=device)).chunk(
        2
    )
    layer = make_layer(16, device)
    kept = saved_bytes(lambda: layer(x.clone(), residual=residual, activation="relu"))
    assert x.nbytes < kept <= x.nbytes + x.numel() // 8 + 1024


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("activation", [None, "leaky_relu"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_inplace_matches_oracle(device, dtype, activation, training):
    for x in inputs(dtype, device):
        layer = make_layer(x.shape[1], device, parameter_type(dtype), inplace=True).train(training)
        assert (layer.weight < 0).any()
        check(layer, [x], activation=activation, negative_slope=0.1)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x[:, :, ::2]])
def test_inplace_overwrites_its_input(device, view):
    leaf = random(5, 3, 7, device=device).requires_grad_()
    layer = make_layer(3, device, inplace=True)
    grad = random(*view(leaf).shape, device=device, seed=1)
    exact = oracle.batch_norm([view(leaf)], [grad], layer.weight, layer.bias)
    x = view(leaf.clone())
    output = layer(x)
    assert output.data_ptr() == x.data_ptr()
    assert_close(x, exact.output[0])
    output.backward(grad)
    assert_close(view(leaf.grad), exact.grad_input[0])


def test_changing_an_inplace_output_is_caught(device):
    output = make_layer(3, device, inplace=True)(random(5, 3, device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.relu_().sum().backward()


def test_inplace_has_no_double_backward(device):
    layer = make_layer(3, device, inplace=True)
    with pytest.raises(RuntimeError, match="use inplace=False"):
        torch.autograd.grad(
            layer(random(5, 3, device=device)).sum(), layer.weight, create_graph=True
        )


@pytest.mark.parametrize("weight", [0.0, 1e-12])
def test_inplace_tells_of_a_weight_that_it_cannot_invert(device, weight):
    layer = make_layer(4, device, inplace=True)
    x = random(9, 4, 5, device=device).requires_grad_()

    def step():
        output = layer(x.clone(), activation="leaky_relu")
        output.cpu().square().sum().backward()

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        step()
    layer.weight.data[2] = weight
    with pytest.warns(RuntimeWarning, match="channel 2"):
        step()
    assert all(t.grad.isfinite().all() for t in (x, layer.weight, layer.bias))


def test_inplace_weight_near_the_rounding_of_its_bias_still_trains(device):
    layer = make_layer(3, device, inplace=True)
    nn.init.constant_(layer.weight, 0.9 * torch.finfo(torch.bfloat16).eps * 1.5)
    nn.init.constant_(layer.bias, 1.5)
    x = random(20_000, 3, device=device, dtype=torch.bfloat16)
    exact = oracle.batch_norm([x], [x], layer.weight, layer.bias)
    with pytest.warns(RuntimeWarning, match="too small beside its bias"):
        layer(x.clone()).cpu().backward(x.cpu())
    # The output's rounding errors are a fifth of a deviation each, and average out.
    assert_close(layer.weight.grad, exact.grad_weight[0], dtype=x.dtype)


def test_inplace_halves_the_activations_kept(device):
    convs = [nn.Conv2d(16, 16, 3, padding=1, device=device) for _ in range(8)]
    x = random(8, 16, 32, 32, device=device)

    def run(norm, call):
        value = x
        for conv in convs:
            value = call(norm, conv(value))
        return value

    stock, ours = (
        nn.BatchNorm2d(16, device=device),
        syncnorm.SyncBatchNorm(16, inplace=True).to(device),
    )
    plain = saved_bytes(lambda: run(stock, lambda norm, x: nn.LeakyReLU(inplace=True)(norm(x))))
    assert (
        saved_bytes(lambda: run(ours, lambda norm, x: norm(x, activation="leaky_relu")))
        < 0.6 * plain
    )


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_gradient_at_a_nan_is_torchs(device, activation):
    layer = make_layer(4, device).eval()
    x = torch.full((3, 4), torch.nan, device=device)
    residual, exact = torch.zeros_like(x, requires_grad=True), x.double().requires_grad_()
    layer(x, residual=residual, activation=activation).sum().backward()
    oracle.ACTIVATIONS[activation](exact, 0.01).sum().backward()
    assert_close(residual.grad, exact.grad)

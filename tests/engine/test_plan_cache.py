"""A call that skips its checks gets the results of its own tensors, not of an earlier call's."""

import gc
import weakref

import oracle
import pytest
import torch
from batch_norm_case import check, make_layer
from layer_norm_case import check as check_layer_norm
from layer_norm_case import make as layer_norm_tensors
from oracle import assert_close, channels_last, random

import syncnorm
from syncnorm._engine import plan, route
from syncnorm._torch import tensors as kinds
from syncnorm.functional import dropout_residual_layer_norm

pytestmark = pytest.mark.core


@pytest.fixture(params=["torch's guard", "stand-in"], autouse=True)
def checked(request, monkeypatch):
    """Empties the cache, and lists the calls that are checked."""
    if request.param == "stand-in":
        monkeypatch.setattr(kinds, "_TensorGuards", bool)
    monkeypatch.setattr(route, "check_call", counting(route.check_call, calls := []))
    plan.cache.clear()
    yield calls
    plan.cache.clear()


def counting(function, calls):
    return lambda *args: calls.append(args) or function(*args)


def test_layers_of_one_shape_are_checked_once(device, checked):
    for seed in range(6):
        layer = make_layer(6, device).requires_grad_(seed % 2 == 0)
        check(layer, [random(4, 6, 5, 5, device=device, seed=seed)])
    assert len(checked) == 1


def test_new_sizes_are_not_checked_again(device, checked):
    for size in range(2, 8):
        check(make_layer(6, device), [random(size, 6, 9 - size, device=device)])
    assert len(checked) == 1


def test_plan_that_leaves_the_cache_is_freed_without_the_collector(device, checked):
    x = random(4, 6, device=device).requires_grad_()
    dropout_residual_layer_norm(make_layer(6, device)(x)).sum().backward()
    plans = {each for found in plan.cache.values() for each in found}
    parts = [weakref.ref(part) for each in plans for part in each.parts.values()]
    gc.disable()
    try:
        plan.cache.clear(), plans.clear(), checked.clear()
        assert len(parts) == 4 and not any(part() for part in parts)
    finally:
        gc.enable()


def test_new_size_does_not_let_bad_input_through(device):
    layer = make_layer(6, device)
    layer(x := random(4, 6, device=device), residual=x)
    with pytest.raises(ValueError, match="residual has shape"):
        layer(random(5, 6, device=device), residual=x)
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(x[:1], residual=x[:1])
    for _ in range(2):  # The second time, a good call of that size has come between.
        layer.running_mean.requires_grad_()
        with pytest.raises(ValueError, match="must not require a gradient"):
            layer(x[:3], residual=x[:3])
        layer.running_mean.requires_grad_(False)
        layer(x[:3], residual=x[:3])
    assert layer.num_batches_tracked == 3


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_new_size_is_traced_and_transformed_like_any(device):
    layer, x = make_layer(6, device).eval(), random(9, 6, device=device)
    state = layer.running_mean, layer.running_var, layer.weight, layer.bias
    exact = torch.nn.functional.batch_norm(x.double(), *(each.double() for each in state))
    layer(x[:2])
    if hasattr(torch.jit, "trace"):
        assert_close(torch.jit.trace(layer, x[:3], check_trace=False)(x), exact)
    part, ones = x[:4], torch.ones(6, device=device)
    assert_close(torch.func.grad(lambda each: (each * layer(part)).sum())(ones), exact[:4].sum(0))


def test_layer_norms_of_one_shape_are_checked_once_frozen_and_once_trainable(device, checked):
    for seed in range(6):
        layer = syncnorm.FusedDropoutResidualLayerNorm(6, device=device)
        x = random(4, 6, device=device, seed=seed)
        output = layer.requires_grad_(seed % 2 == 0)(x)
        assert_close(output, oracle.layer_norm(x.double(), *[None] * 4)[0])
    assert len(checked) == 2


def test_plan_that_ran_without_gradients_does_not_serve_a_call_that_needs_them(device):
    tensors = layer_norm_tensors((6, 96), device)
    dropout_residual_layer_norm(**tensors)
    with torch.no_grad():
        dropout_residual_layer_norm(**{n: t.clone().requires_grad_() for n, t in tensors.items()})
    check_layer_norm(tensors)


def test_batch_norm_on_one_shape_with_other_strides_and_types(device):
    x = random(4, 6, 5, 10, device=device, dtype=torch.bfloat16)
    for input in [x[..., :5].clone(), channels_last(x[..., :5]), x[..., ::2]] * 2:
        for dtype in (torch.float32, torch.bfloat16, torch.float32):
            check(make_layer(6, device, dtype), [input])
    for residual in (x.clone(), channels_last(x), x.clone()):
        check(make_layer(6, device), [x], residuals=[residual], activation="relu")


def test_layer_norm_on_one_shape_with_other_strides_and_needs(device):
    square, other = random(2, 9, 9, device=device)
    for x, needs_grad in [(square, False), (square, True), (square.T, True), (square, True)]:
        leaves = x.detach().requires_grad_(needs_grad), oracle.wide(x)
        output = dropout_residual_layer_norm(leaves[0], other)
        exact, _ = oracle.layer_norm(leaves[1], other.double(), None, None, None)
        assert_close(output, exact)
        if needs_grad:
            output.backward(other), exact.backward(other.double())
            assert_close(leaves[0].grad, leaves[1].grad)


def test_layer_norm_on_one_shape_with_other_alignments_and_results_used(device):
    for offset, use in [(0, "both"), (1, "both"), (0, "z"), (1, "z"), (0, "both")]:
        tensors = layer_norm_tensors((6, 96), device)
        tensors["input"] = random(6 * 96 + offset, device=device)[offset:].view(6, 96)
        grad = random(6 * 96 + offset, device=device, seed=7)[offset:].view(6, 96)
        check_layer_norm(tensors, grad=grad, use=use, p=0.1)


def test_what_autocast_allows_is_refused_outside_it(device):
    x, residual = random(3, 11, device=device), random(3, 11, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        dropout_residual_layer_norm(x, residual)
    with pytest.raises(TypeError, match="residual has dtype"):
        dropout_residual_layer_norm(x, residual)

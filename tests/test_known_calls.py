"""A call that skips its checks gets the results of its own tensors, not of an earlier call's."""

import oracle
import pytest
import torch
from batch_norm_case import check, make_layer
from oracle import assert_close, channels_last, random
from test_layer_norm import check as check_layer_norm
from test_layer_norm import make as layer_norm_tensors

from syncnorm import _known_calls, _torch_private
from syncnorm._batch_norm import functional
from syncnorm.functional import dropout_residual_layer_norm


@pytest.fixture(params=["torch's guard", "fallback"], autouse=True)
def guard(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(_torch_private, "_TensorGuards", _torch_private._describe)
    monkeypatch.setattr(functional, "_known_calls", _known_calls.KnownCalls())


def test_only_the_first_of_like_calls_is_checked(device, monkeypatch):
    checked = []
    monkeypatch.setattr(functional, "check_arguments", lambda *call: checked.append(call))
    for seed in range(3):
        check(make_layer(6, device), [random(4, 6, 5, 5, device=device, seed=seed)])
    assert len(checked) == 1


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

"""Compares a model whose layer norms are converted with the original."""

import copy

import pytest
import torch
from fusion import main_output
from oracle import TOLERANCES, assert_close, random


def is_converted(layer):
    return repr(layer).startswith("syncnorm.LayerNorm[")


def ran_on_our_layer_norm(output):
    """How many times, by autograd's graph."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum(node.name() == "LayerNormFunctionBackward" for node in seen)


def randomised(model):
    """Weights of 1 and biases of 0 would hide too much."""
    for seed, parameter in enumerate(model.parameters()):
        if parameter.dim() == 1 or "Norm" in type(model).__name__:
            parameter.data += random(*parameter.shape, seed=seed, std=0.3).to(parameter)
    return model


def assert_like_original(model, original, x, tolerance=None, **more):
    """Values as the original's in float64. Errors, types and strides as its own."""
    try:
        own = main_output(original(x, **more))
    except RuntimeError:
        with pytest.raises(RuntimeError):
            model(x, **more)
        return None

    def run(model, x):
        x = x.detach().requires_grad_(x.is_floating_point())
        output = main_output(model(x, **more))
        grad = random(*output.shape, dtype=own.dtype, device=x.device, seed=5).to(output.dtype)
        leaves = [t for t in (x, *model.parameters()) if t.requires_grad]
        return output, *torch.autograd.grad(output, leaves, grad, materialize_grads=True)

    found = run(model, x)
    with torch.autocast(x.device.type, enabled=False):
        wanted = run(copy.deepcopy(original).double(), x.double() if x.is_floating_point() else x)
    output = found[0]
    assert ran_on_our_layer_norm(output)
    assert (output.dtype, output.stride()) == (own.dtype, own.stride())
    tolerance = tolerance or max(TOLERANCES[each.dtype] for each in found)
    largest = max(float(each.abs().max()) for each in wanted[1:])
    assert_close(output, wanted[0], "output", tolerance=tolerance)
    for index, pair in enumerate(zip(found[1:], wanted[1:], strict=True)):
        assert_close(*pair, f"gradient {index}", scale=largest, tolerance=tolerance)
    return output

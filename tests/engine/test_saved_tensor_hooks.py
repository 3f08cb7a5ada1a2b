"""Hooks between forward and backward may return saved tensors and gradients in any layout."""

import contextlib

import batch_norm_case
import layer_norm_case
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import channels_last, random
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from syncnorm.functional import dropout_residual_layer_norm

pytestmark = pytest.mark.core


def scrambler(choose):
    def scramble(tensor):
        """The same values, with a random order of dimensions, gaps and offset."""
        order = choose.sample(range(tensor.dim()), tensor.dim())
        strides, step = [0] * tensor.dim(), choose.choice([1, 1, 2])
        for dim in order:
            strides[dim] = step
            step *= tensor.shape[dim] + choose.choice([0, 0, 0, 1])
        offset = choose.choice([0, 0, 1])
        memory = tensor.new_zeros(offset + step)
        return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)

    return scramble


def hooked(function, scramble, is_watched):
    """A dispatch mode takes the route of the custom ops."""

    def call(*args, **kwargs):
        mode = FlopCounterMode(display=False) if is_watched else contextlib.nullcontext()
        with saved_tensors_hooks(torch.detach, scramble), mode:
            results = function(*args, **kwargs)
        for result in results if isinstance(results, tuple) else [results]:
            result.register_hook(lambda grad: None if grad is None else scramble(grad))
        return results

    return call


@settings(max_examples=60)
@given(
    choose=st.randoms(use_true_random=True),
    shape=st.sampled_from([(9, 5), (4, 8, 6), (4, 6, 6, 6), (3, 3, 19, 21), (2, 4, 3, 5, 2)]),
    feature=st.sampled_from([None, "relu", "silu", "in place"]),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_batch_norm_under_random_hooks(device, choose, shape, feature, flags):
    (training, has_residual, is_watched), inplace = flags, feature == "in place"
    scramble = scrambler(choose)
    layer = batch_norm_case.make_layer(shape[1], device, inplace=inplace).train(training)
    x, residual = map(scramble, random(2, *shape, device=device))
    batch_norm_case.check(
        layer,
        [x],
        residuals=[residual] if has_residual and not inplace else None,
        activation="leaky_relu" if inplace else feature,
        negative_slope=0.2,
        call=hooked(layer, scramble, is_watched),
    )


@settings(max_examples=30)
@given(
    choose=st.randoms(use_true_random=True),
    shape=st.sampled_from([(8, 8), (2, 3, 24), (5, 7)]),
    without=st.sampled_from([(), ("residual", "input_bias")]),
    p=st.sampled_from([0.0, 0.3]),
    use=st.sampled_from(["output", "z", "both"]),
    is_watched=st.booleans(),
)
def test_layer_norm_under_random_hooks(device, choose, shape, without, p, use, is_watched):
    call = hooked(dropout_residual_layer_norm, scrambler(choose), is_watched)
    layer_norm_case.check(
        layer_norm_case.make(shape, device, without=without), p=p, use=use, call=call
    )


def inside(context, function):
    def call(*args, **kwargs):
        with context:
            return function(*args, **kwargs)

    return call


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_pinned_offloading(device, activation):
    offload = save_on_cpu(pin_memory=True)
    x, residual = map(channels_last, random(2, 4, 8, 9, 9, device=device))
    layer = batch_norm_case.make_layer(8, device)
    call = inside(offload, layer)
    batch_norm_case.check(layer, [x], residuals=[residual], activation=activation, call=call)
    call = inside(offload, dropout_residual_layer_norm)
    layer_norm_case.check(layer_norm_case.make((6, 96), device), p=0.2, call=call)


def test_hook_that_rounds_spares_the_statistics_and_the_seed(device):
    """The tensors are bfloat16 already, so only values of our own could be harmed."""
    rounding = saved_tensors_hooks(
        lambda t: (t.bfloat16(), t.dtype), lambda kept: kept[0].to(kept[1])
    )
    x = random(64, 4, 30, device=device, dtype=torch.bfloat16, mean=40)
    layer = batch_norm_case.make_layer(4, device, torch.bfloat16)
    batch_norm_case.check(
        layer, [x], residuals=[x - 40], activation="relu", call=inside(rounding, layer)
    )
    x = random(64, 96, device=device, dtype=torch.bfloat16).requires_grad_()
    output, mask = inside(rounding, dropout_residual_layer_norm)(x, p=0.5, return_mask=True)
    output.backward(oracle.random(64, 96, device=device, dtype=torch.bfloat16, seed=1))
    assert not x.grad[~mask].any() and (x.grad[mask] != 0).float().mean() > 0.99

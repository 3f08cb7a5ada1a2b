"""A converted layer follows all that its forward reads, and nothing else."""

import copy
import random as python_random

import generated_norms
import pytest
import torch
import torch.nn.functional as F
from conversion import assert_like_original, ran_on_our_layer_norm, randomised
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracle import assert_close, random
from torch import nn

import syncnorm
from syncnorm._convert import converted_layer_norm as converted

pytestmark = pytest.mark.core


def test_generated_norms_equal_their_twins(device, one_rank_group):
    has_run, count = [], 300 if device == "cpu" else 40  # A GPU compiles kernels for each.

    @settings(max_examples=count, phases=[Phase.generate])
    @given(st.integers(0, 2**32))
    def run(seed):
        has_run.append(generated_norms.check(python_random.Random(seed), device))

    run()
    assert sum(has_run) >= count / 3


class PrivateRMSNorm(nn.Module):
    def __init__(self, eps, offset=0):
        super().__init__()
        self.weight, self._eps, self._offset = nn.Parameter(torch.ones(8)), eps, offset

    def forward(self, x):
        eps = self._eps or torch.finfo(x.dtype).eps
        return x * (x.square().mean(-1, True) + eps).rsqrt() * (self._offset + self.weight)


def test_layers_of_one_class_keep_their_private_attributes(device):
    original = nn.Sequential(PrivateRMSNorm(1e-6), PrivateRMSNorm(1.0), PrivateRMSNorm(1.0, 1))
    original = randomised(original).to(device)
    model = syncnorm.convert_layer_norm(copy.deepcopy(original))
    assert (
        ran_on_our_layer_norm(assert_like_original(model, original, random(3, 8, device=device)))
        == 3
    )


def test_eps_that_depends_on_the_inputs_type(device):
    layer = syncnorm.convert_layer_norm(PrivateRMSNorm(None).to(device))
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        x = random(3, 8, dtype=dtype, device=device, std=0.01)
        output = layer.to(dtype)(x)
        assert_close(output, F.rms_norm(x.double(), (8,), eps=torch.finfo(dtype).eps))
        assert ran_on_our_layer_norm(output)


def test_forward_is_read_once_whatever_else_changes(device, monkeypatch):
    layer, searches = syncnorm.convert_layer_norm(PrivateRMSNorm(0.1).to(device)), []
    recognise = converted.recognise
    monkeypatch.setattr(converted, "recognise", lambda *a: searches.append(1) or recognise(*a))
    for step in range(1, 20):
        layer.step, layer._eps = step, float("0.1")
        assert ran_on_our_layer_norm(layer(random(step, 8, device=device)))
    assert len(searches) == 1


def test_eps_that_changes_at_each_step_leaks_nothing(device):
    layer, x = (
        syncnorm.convert_layer_norm(nn.LayerNorm(8, device=device)),
        random(3, 8, device=device),
    )
    for step in range(1, 30):
        layer.eps = step / 10
        assert_close(layer(x), F.layer_norm(x.double(), (8,), eps=step / 10))
    assert sum(map(len, vars(layer)[converted.MEMO].accepted.values())) == 8


@pytest.mark.filterwarnings("ignore:syncnorm's kernels cannot take")
def test_subclass_of_tensor_sees_the_layers_own_ops(device):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result if function is F.layer_norm else result

    original, x = nn.LayerNorm(8, device=device), random(3, 8, device=device).as_subclass(Doubling)
    assert torch.equal(syncnorm.convert_layer_norm(copy.deepcopy(original))(x), original(x))


def test_reason_is_given():
    class CountingLayerNorm(nn.LayerNorm):
        def forward(self, x):
            self.calls = 1
            return super().forward(x)

    with pytest.warns(UserWarning, match="not converted, as its forward sets calls"):
        syncnorm.convert_layer_norm(CountingLayerNorm(8))

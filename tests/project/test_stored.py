"""Files from each released format open whole."""

import io

import pytest
import torch
from conversion import ran_on_our_layer_norm
from fusion import assert_same_results
from oracle import assert_close
from torch import nn
from torchrun import TESTS

import syncnorm
from syncnorm import revert_sync_batchnorm
from syncnorm._distributed.binding import known_name
from syncnorm._old_paths import PATHS

pytestmark = pytest.mark.core


def test_model_pickled_by_the_first_release_opens_whole():
    stored = torch.load(TESTS / "stored/model-0.1.0.pt", weights_only=False)
    model = stored["model"]
    assert model[1].skip_nonfinite and model[3].inplace and model[4].p == 0.25
    assert isinstance(model[4], syncnorm.FusedDropoutResidualLayerNorm)
    assert_close(model(stored["input"]), stored["output"])
    assert syncnorm.fusion_report(model)["1"].startswith("fused")
    assert type(revert_sync_batchnorm(model)[3]) is nn.BatchNorm2d


def test_model_pickled_in_the_second_format_opens_whole(device):
    path = TESTS / "stored/model-format-2.pt"
    stored = torch.load(path, device, weights_only=False)
    model, plain = stored["model"], stored["plain"]
    assert_same_results(model, plain, stored["input"])
    assert syncnorm.fusion_report(model) == {"1": "fused: relu"}
    assert ran_on_our_layer_norm(model[3](stored["input"]))


def test_model_pickled_in_the_third_format_opens_whole(device):
    path = TESTS / "stored/model-format-3.pt"
    stored = torch.load(path, device, weights_only=False)
    model, plain = stored["model"], stored["plain"]
    assert_same_results(model, plain, stored["input"])
    assert syncnorm.fusion_report(model)["5"] == "fused: silu" and known_name(model[5]) == "5"
    assert isinstance(model[5], nn.BatchNorm1d) and not isinstance(model[5], nn.BatchNorm2d)
    assert type(revert_sync_batchnorm(model)[3]) is nn.BatchNorm2d


@pytest.mark.stacks
@pytest.mark.parametrize("format", [1, 2, 3])
def test_model_that_fx_has_traced_opens_whole(device, format):
    """The first format could only be traced in eval mode, and then holds torch's own ops."""
    pytest.importorskip("timm", reason="needs the stacks extra")
    path = TESTS / f"stored/traced-format-{format}.pt"
    assert (b"syncnorm._batch_norm.module" in path.read_bytes()) == (format > 1)
    stored = torch.load(path, device, weights_only=False)
    model, plain, x = stored["model"], stored["plain"], stored["input"]
    if format > 1:
        assert_close(model.train()(x), plain.train()(x))
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-12, atol=0)
    assert_close(model.eval()(x), plain.eval()(x))
    torch.save(model, again := io.BytesIO())
    assert_close(torch.load(io.BytesIO(again.getvalue()), weights_only=False)(x), plain(x))


def test_each_path_that_a_pickle_would_name_today_is_in_the_table():
    for value in PATHS.values():
        path = f"{value.__module__}.{value.__name__}".removeprefix("syncnorm.")
        assert path in PATHS or value is PATHS["_fuse.block.restore"]

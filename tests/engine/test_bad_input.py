"""Bad input gets an error that names the cause, before anything is changed or sent."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
from batch_norm_case import make_layer
from oracle import random

import syncnorm
from syncnorm._cuda import cupy_parts
from syncnorm._distributed import debug
from syncnorm.functional import dropout_residual_layer_norm, sync_batch_norm


def case(message, *, x=lambda x: x, call=lambda x: {}, **attributes):
    return pytest.param(message, x, call, attributes, id=message)


@pytest.mark.parametrize(
    ("message", "change", "call", "attributes"),
    [
        case("weight has shape .*4.*3.*channels", x=lambda x: x[:, :3]),
        case("running_mean has shape", x=lambda x: x[:, :3], weight=None, bias=None),
        case("input has no channels", x=lambda x: x[:, :0]),
        case("got 1D input", x=lambda x: x[0, :, 0]),
        case("input has dtype torch.int64", x=lambda x: x.long()),
        case("input must be a tensor", x=lambda x: x.tolist()),
        case("input must be a dense", x=lambda x: x.to_sparse()),
        case("not a sparse or nested", x=lambda x: torch.nested.as_nested_tensor(x)),
        case("must not require a gradient", running_mean=torch.zeros(4, requires_grad=True)),
        case("eps must be .* not list", eps=[1e-5]),
        case("weight is on device", x=lambda x: x.to("meta")),
        case("running_var has dtype torch.float64", running_var=torch.ones(4).double()),
        case("both be tensors", running_var=None),
        case("num_batches_tracked must be", num_batches_tracked=torch.zeros(2)),
        case("needs num_batches_tracked", num_batches_tracked=None, momentum=None),
        case("more than 1 value per channel", x=lambda x: x[:1, :, :1]),
        case("eps must be .* got 0", eps=0),
        case("eps must be .* got nan", eps=float("nan")),
        case("eps must be .* not str", eps="1e-5"),
        case("momentum must be .* got 1.5", momentum=1.5),
        case("process_group must be", process_group="nccl"),
        case("activation must be .* 'tanh'", call=lambda x: {"activation": "tanh"}),
        case("negative_slope must be", call=lambda x: {"negative_slope": None}),
        case("residual has shape", call=lambda x: {"residual": x[:1]}),
        case("residual has dtype", call=lambda x: {"residual": x.half()}),
        case("residual must be a tensor", call=lambda x: {"residual": 1.0}),
        case("mask must be a tensor", call=lambda x: {"mask": [5, 2, 3]}),
        case("mask has dtype torch.float32; it must be", call=lambda x: {"mask": x[:, 0]}),
        case("mask has shape .*3, 1, 5.*3, 5", call=lambda x: {"mask": x[:, :1] > 0}),
        case("mask is on device meta", call=lambda x: {"mask": (x[:, 0] > 0).to("meta")}),
        case(
            "cannot invert activation='relu'", call=lambda x: {"activation": "relu"}, inplace=True
        ),
        case(
            "cannot invert activation='silu'", call=lambda x: {"activation": "silu"}, inplace=True
        ),
        case(
            "negative_slope=0",
            call=lambda x: {"activation": "leaky_relu", "negative_slope": 0},
            inplace=True,
        ),
        case("allows no residual", call=lambda x: {"residual": x}, inplace=True),
        case("it is a leaf", x=lambda x: x.requires_grad_()[:], inplace=True),
        case("it is expanded", x=lambda x: x[:1].expand(3, 4, 5), inplace=True),
    ],
)
def test_batch_norm(device, one_rank_group, monkeypatch, message, change, call, attributes):
    collectives = []
    layer = make_layer(4, device, process_group=one_rank_group)
    x = random(3, 4, 5, device=device)
    # Good calls must not let a bad one through.
    layer(x), layer(x, residual=x.clone()), layer(x, mask=x[:, 0] > -9)
    watcher = mock.Mock(meet=lambda *where: collectives.append(where))
    monkeypatch.setattr(debug, "watcher", watcher)
    for name, value in attributes.items():
        setattr(layer, name, value.to(device) if torch.is_tensor(value) else value)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        layer(change(x), **call(x))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert not collectives


def test_eval_needs_running_statistics():
    with pytest.raises(ValueError, match="needed when training=False"):
        sync_batch_norm(torch.ones(3, 4), None, None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input", torch.ones(3, 8, dtype=torch.int32)),
        ("input", torch.ones(3, 0)),
        ("input", torch.tensor(1.0)),
        ("residual", torch.ones(1, 8)),
        ("residual", torch.ones(3, 8).half()),
        ("weight", torch.ones(7)),
        ("weight", torch.ones(8).double()),
        ("bias", torch.ones(1, 8)),
        ("input_bias", torch.ones(8, device="meta")),
        ("p", -0.1),
        ("p", 1.1),
        ("p", float("nan")),
        ("eps", -1.0),
        ("mode", "upscale"),
        ("out_dtype", torch.int32),
        ("out_dtype", torch.float64),
        ("row_scale", 0.5),
        ("row_scale", torch.ones(3)),
        ("row_scale", torch.ones(3, 8)),
        ("row_scale", torch.ones(1, 3, 1)),
        ("row_scale", torch.ones(3, 1, dtype=torch.int64)),
        ("row_scale", torch.ones(3, 1, device="meta")),
    ],
)
def test_layer_norm(device, name, value):
    if torch.is_tensor(value) and not value.is_meta:
        value = value.to(device)
    shapes = {"input": (3, 8), "residual": (3, 8), "weight": 8, "bias": 8, "input_bias": 8}
    good = {key: torch.ones(shape, device=device) for key, shape in shapes.items()}
    dropout_residual_layer_norm(**good)
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        dropout_residual_layer_norm(**good | {name: value})


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("num_features", lambda: syncnorm.SyncBatchNorm(0)),
        ("eps", lambda: syncnorm.SyncBatchNorm(4, eps=-1)),
        ("momentum", lambda: syncnorm.SyncBatchNorm(4, momentum=2)),
        ("normalized_shape", lambda: syncnorm.FusedDropoutResidualLayerNorm((4, 0))),
        ("normalized_shape", lambda: syncnorm.FusedDropoutResidualLayerNorm(4)(torch.ones(4, 5))),
        ("p must", lambda: syncnorm.FusedDropoutResidualLayerNorm(4, p=2)),
        ("timeout", lambda: syncnorm.debug(torch.nn.ReLU(), timeout=0).__enter__()),
    ],
)
def test_modules(message, make):
    with pytest.raises(ValueError, match=message):
        make()


def test_without_cupy_the_cpu_works_and_cuda_says_what_to_install():
    script = """
import sys
sys.modules["cupy"] = None
import torch, syncnorm
print(syncnorm.SyncBatchNorm(3)(torch.randn(4, 3)).shape)
if torch.cuda.is_available():
    syncnorm.SyncBatchNorm(3).cuda()(torch.randn(4, 3).cuda())
else:
    syncnorm._cuda.cupy_parts.load()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "[4, 3]" in result.stdout
    assert "pip install 'cupy-cuda1" in result.stderr.splitlines()[-1]


def test_rocm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    with pytest.raises(RuntimeError, match="ROCm"):
        cupy_parts.load.__wrapped__()

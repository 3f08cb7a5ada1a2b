"""Each class with "Norm" in its name in transformers and timm is left alone, or stays the same.

`pytest -s -n0` prints the counts.
"""

import contextlib
import copy
import importlib
import itertools
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conversion import is_converted, ran_on_our_layer_norm
from oracle import assert_close, random
from torch import nn

import syncnorm

pytestmark = [pytest.mark.stacks, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WIDTH = 32
SHAPES = (7, WIDTH), (2, 5, WIDTH), (2, WIDTH, 5), (2, 3, 5, WIDTH), (2, WIDTH, 3, 5)
CONFIG = SimpleNamespace(
    **dict.fromkeys(["hidden_size", "d_model"], WIDTH),
    **dict.fromkeys(["rms_norm_eps", "layer_norm_eps", "norm_eps", "layer_norm_epsilon"], 1e-5),
)
ARGUMENTS = (WIDTH,), (WIDTH, 1e-6), (CONFIG,), (), (CONFIG, WIDTH), (4, WIDTH), (WIDTH, WIDTH)
MUST_CONVERT = {
    "transformers": "LlamaRMSNorm GemmaRMSNorm Qwen3RMSNorm T5LayerNorm ConvNextLayerNorm",
    "timm": "LayerNorm LayerNorm2d RmsNorm",
}


def norm_classes(package):
    root = Path(package.__file__).parent
    for file in sorted(root.rglob("*.py")):
        names = re.findall(r"^class (\w*Norm\w*)\(", file.read_text(), re.MULTILINE)
        if names and not file.name.startswith("modular_"):  # Those generate the other files.
            with contextlib.suppress(ImportError):
                path = ".".join((package.__name__, *file.relative_to(root).with_suffix("").parts))
                classes = (getattr(importlib.import_module(path), name, object) for name in names)
                yield from (cls for cls in classes if issubclass(cls, nn.Module))


def build(cls):
    for arguments in ARGUMENTS:
        with contextlib.suppress(Exception):
            return cls(*arguments)


def results(layer, x, dtype):
    x = x.clone().requires_grad_()
    output = layer(x)
    grad = random(*output.shape, dtype=dtype, device=x.device, seed=5).to(output)
    return output, *torch.autograd.grad(output, [x, *layer.parameters()], grad, allow_unused=True)


def has_run_like_original(layer, original, x):
    try:
        own = results(original, x, x.dtype)
    except Exception as error:
        with pytest.raises(type(error)):
            results(layer, x, x.dtype)
        return False
    found = results(layer, x, x.dtype)
    if not ran_on_our_layer_norm(found[0]):
        torch.testing.assert_close(found, own, rtol=0, atol=0)
        return False
    try:
        exact = results(copy.deepcopy(original).double(), x.double(), x.dtype)
    except RuntimeError:  # Its forward insists on float32.
        exact = results(copy.deepcopy(original).float(), x.float(), x.dtype)
    for ours, theirs, wanted in zip(found, own, exact, strict=True):
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        if ours is not None:
            assert_close(ours, wanted, type(original).__name__, dtype=x.dtype)
    return True


@pytest.mark.parametrize("library", MUST_CONVERT)
def test_every_norm_is_left_alone_or_matches_its_original(device, library):
    counts, converted = Counter(), set()
    for cls in norm_classes(pytest.importorskip(library, reason=f"needs {library}")):
        if (original := build(cls)) is None:
            counts["not built"] += 1
            continue
        for seed, parameter in enumerate(original.to(device).parameters()):
            parameter.data = random(*parameter.shape, seed=seed, mean=0.5, std=0.3).to(parameter)
        layer = syncnorm.convert_layer_norm(copy.deepcopy(original))
        counts["converted" if is_converted(layer) else "left"] += 1
        calls = itertools.product((torch.float32, torch.bfloat16), SHAPES, (1, 1e-3))
        for dtype, shape, size in calls if is_converted(layer) else ():
            x = random(*shape, dtype=dtype, device=device, mean=size, std=size)
            if has_run_like_original(layer.to(dtype), original.to(dtype), x):
                converted.add(cls.__name__)
    print(library, dict(counts))
    assert converted >= {*MUST_CONVERT[library].split()}

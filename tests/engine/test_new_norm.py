"""A norm that only describes itself gets planning, checks, autograd and torch.compile."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toy_norm
from oracle import assert_close, random
from toy_norm import unit_norm

from syncnorm._engine import route

pytestmark = pytest.mark.core


def check(call, x, needs=(True, True)):
    weight, grad = random(x.shape[-1], seed=1), random(*x.shape, seed=2)
    ours = [t.detach().requires_grad_(n) for t, n in zip((x, weight), needs, strict=True)]
    wide = [t.detach().double().requires_grad_() for t in ours]
    output, exact = call(*ours), F.normalize(wide[0], dim=-1) * wide[1]
    output.backward(grad), exact.backward(grad.double())
    assert_close(output, exact)
    for mine, theirs in zip(ours, wide, strict=True):
        if mine.requires_grad:
            assert_close(mine.grad, theirs.grad)
    return output


def test_it_is_short_and_the_engine_names_no_norm():
    assert len(Path(toy_norm.__file__).read_text().splitlines()) < 100
    files = [each for each in Path(route.__file__).parent.rglob("*.*") if each.suffix != ".pyc"]
    named = re.compile("unit_?norm|batch_?norm|layer_?norm|running_mean", re.IGNORECASE)
    assert len(files) > 10 and not [each for each in files if named.search(each.read_text())]


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
def test_gradients_for_any_strides(needs):
    for x in (random(3, 4, 5), random(5, 6).T, random(6, 10)[:, ::2]):
        assert check(unit_norm, x, needs).grad_fn.name() == "UnitNormFunctionBackward"


def test_new_sizes_skip_the_checks(monkeypatch):
    check(unit_norm, random(2, 7))
    monkeypatch.setattr(route, "check_call", pytest.fail)
    for rows in range(3, 9):
        check(unit_norm, random(rows, 7))


def test_bad_input_is_named():
    x, weight = random(3, 5), random(5)
    unit_norm(x, weight)
    for arguments, error, message in [
        ((x, weight[:4]), ValueError, "weight has shape .* a value for each column"),
        ((x, weight.double()), TypeError, "weight has dtype"),
        ((x.long(), weight), TypeError, "input has dtype"),
        ((x[0], weight), ValueError, "at least 2"),
        ((x, weight, -1), ValueError, "eps"),
    ]:
        with pytest.raises(error, match=message):
            unit_norm(*arguments)


def test_it_compiles_to_one_graph_for_all_sizes():
    compiled = torch.compile(unit_norm, fullgraph=True, dynamic=True)
    check(compiled, random(4, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, random(9, 5))


def test_transforms_take_its_formula():
    check(torch.vmap(unit_norm, (0, None)), random(3, 4, 5))

"""On a GPU, the small blocks of a model that falls into many are fused only where that pays."""

import copy
import pickle

import pytest
import torch
from fusion import assert_same_results, fuse, open_places
from torch import nn

import syncnorm
from syncnorm._fuse import capture, scope

pytestmark = pytest.mark.filterwarnings("ignore:fuse_activations fused nothing")


@pytest.fixture(autouse=True)
def as_on_a_gpu(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(capture, "_is_on_gpu", lambda _: True)


class Unit(nn.Module):
    def __init__(self, norms):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(norms))

    def forward(self, x):
        for norm in self.norms:
            x = norm(x).relu()
        return x


class Hybrid(nn.Module):
    """Its layer norm keeps it from being captured as a whole."""

    def __init__(self, *norms):
        super().__init__()
        self.units, self.mixer = nn.ModuleList(map(Unit, norms)), nn.LayerNorm(6)

    def forward(self, x):
        for unit in self.units:
            x = self.mixer(unit(x=x) if len(unit.norms) == 2 else unit(x))
        return x


class Noisy(nn.Sequential):
    """It changes itself, and so is refused."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize(
    ("norms", "left"), [((1, 2, 3, 4), 6), ((1, 1, 1), 0), ((1, 3, 4, 4), 0)], ids=str
)
def test_only_many_small_blocks_are_left_alone(x, norms, left):
    original = Hybrid(*norms).to(x)
    model = fuse(original)
    assert_same_results(model, original, x, modes=[True])
    assert open_places(model, x.requires_grad_()) == left
    assert sum("everywhere=True" in line for line in syncnorm.fusion_report(model).values()) == left


def test_large_input_is_fused_also_in_copies(x, monkeypatch):
    monkeypatch.setattr(scope, "_ELEMENTS_THAT_PAY", 2 * x.numel())
    model = fuse(Hybrid(1, 1, 1, 2).to(x))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert open_places(each, x) == 3
    assert [open_places(model, each) for each in (x[:4], torch.cat([x, x]), x[:4])] == [5, 0, 5]
    assert all("everywhere=True" in line for line in syncnorm.fusion_report(model).values())


def test_blocks_inside_a_refused_one_follow_its_input(x, monkeypatch):
    monkeypatch.setattr(scope, "_ELEMENTS_THAT_PAY", 2 * x.numel())
    original = Hybrid(1, 1, 1, 1)
    original.extra = Noisy(Unit(1))
    model = fuse(original.to(x))
    assert [open_places(model.extra, each) for each in (x, torch.cat([x, x]), x)] == [1, 0, 1]
    assert model.extra.calls == 3


def test_everywhere_and_the_users_own_compile_fuse_them_all(x):
    original = Hybrid(1, 1, 1, 1).to(x)
    assert open_places(fuse(original, everywhere=True), x) == 0
    assert open_places(torch.compile(fuse(original), backend="eager"), x) == 0


def test_block_that_is_refused_falls_into_small_ones(x):
    original = Noisy(*map(Unit, [1] * 4)).to(x)
    assert open_places(fuse(nn.Sequential(*original)), x) == 0
    with pytest.warns(UserWarning, match="Noisy cannot be captured"):
        assert open_places(fuse(original), x) == 4


def test_sequentials_that_are_looped_over_fall_into_small_blocks(x):
    class Stages(Hybrid):
        def forward(self, x):
            for stage in self.units:
                for part in stage if self.loops else [stage]:
                    x = part(x)
            return x

    original = Stages()
    original.units.extend(nn.Sequential(Unit(2), Unit(2)) for _ in range(2))
    for original.loops, left in ((True, 8), (False, 0)):
        assert open_places(fuse(original.to(x)), x) == left


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_cuda_graph_is_told_of_them(x):
    model = fuse(Hybrid(1, 1, 1, 1).to(x))
    model(x)
    with (
        pytest.warns(UserWarning, match="everywhere=True"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model(x)

"""convert_sync_batchnorm and revert_sync_batchnorm."""

import copy
import gc
import pickle

import pytest
import torch
from oracle import assert_close, random
from torch import nn
from torch.nn.utils.parametrize import remove_parametrizations

from syncnorm import SyncBatchNorm, convert_sync_batchnorm, revert_sync_batchnorm

pytestmark = pytest.mark.core

PLAIN = [
    (nn.BatchNorm1d, (5, 4)),
    (nn.BatchNorm2d, (5, 4, 3, 3)),
    (nn.BatchNorm3d, (5, 4, 3, 3, 2)),
]


@pytest.mark.parametrize("convert", [convert_sync_batchnorm, SyncBatchNorm.convert_sync_batchnorm])
@pytest.mark.parametrize(("cls", "shape"), PLAIN)
def test_round_trip_keeps_the_very_same_state(convert, cls, shape):
    old = cls(4, eps=0.1, momentum=None).eval()
    old.weight.requires_grad_(False)
    old.note = "kept"
    reference, model = copy.deepcopy(old).double(), nn.Sequential(old, old)
    for change, expected in [(convert, SyncBatchNorm), (revert_sync_batchnorm, cls)]:
        assert change(model) is model
        new = model[0]
        assert isinstance(new, expected) and model[1] is new
        assert [each for each, _ in PLAIN if isinstance(new, each)] == [cls]
        assert (type(new) is cls) == (change is revert_sync_batchnorm)
        assert all(
            new.state_dict(keep_vars=True)[k] is v
            for k, v in old.state_dict(keep_vars=True).items()
        )
        assert (new.training, new.weight.requires_grad, new.momentum, new.note) == (
            False,
            False,
            None,
            "kept",
        )
        assert_close(new(random(*shape)), reference(random(*shape).double()))
    assert b"syncnorm" not in pickle.dumps(model)


def test_hooks_and_their_handles_survive():
    model, calls = nn.Sequential(nn.BatchNorm1d(4)), []
    handle = model[0].register_forward_hook(lambda module, *_: calls.append(module))
    model[0].register_load_state_dict_pre_hook(lambda module, *_: calls.append(module))
    convert_sync_batchnorm(model)
    gc.collect()
    model(random(3, 4))
    model.load_state_dict(model.state_dict())
    handle.remove()
    model(random(3, 4))
    assert calls == [model[0]] * 2


def test_group_is_kept_unless_one_is_passed(device, one_rank_group):
    layer = convert_sync_batchnorm(nn.SyncBatchNorm(4, process_group=one_rank_group))
    assert layer.process_group is one_rank_group and layer.skip_nonfinite
    assert convert_sync_batchnorm(layer) is layer and layer.process_group is one_rank_group
    other = torch.distributed.new_group()
    assert convert_sync_batchnorm(layer, other, skip_nonfinite=False).process_group is other
    assert not convert_sync_batchnorm(layer).skip_nonfinite


def test_lazy_layers_must_be_initialised_first():
    model = nn.Sequential(nn.BatchNorm2d(4), nn.LazyBatchNorm2d())
    with pytest.raises(ValueError, match=r"layer '1' .* not yet initialised"):
        convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d
    model(random(2, 4, 3, 3))
    assert type(convert_sync_batchnorm(model)[1]) is SyncBatchNorm and model[1].num_features == 4


def test_built_layer_is_a_2d_one_and_a_converted_one_is_what_it_was():
    assert isinstance(SyncBatchNorm(4), nn.BatchNorm2d)
    for clone in (lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))):
        layer = clone(convert_sync_batchnorm(nn.SyncBatchNorm(4)))
        assert isinstance(layer, nn.SyncBatchNorm) and isinstance(layer, SyncBatchNorm)
        assert not isinstance(layer, tuple(cls for cls, _ in PLAIN))
    assert not isinstance(convert_sync_batchnorm(nn.InstanceNorm2d(4)), SyncBatchNorm)


def test_torchs_converter_afterwards_gets_one_line(capsys):
    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4)))
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert capsys.readouterr().err.count("no longer run on syncnorm") == 1


def test_parametrisation_can_be_removed_after_conversion_or_be_reverted_with():
    for undo in (revert_sync_batchnorm, lambda m: remove_parametrizations(m[0], "weight")):
        model = nn.Sequential(nn.BatchNorm1d(4))
        nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Softplus())
        before, exact = type(model[0]), copy.deepcopy(model).double()(random(3, 4).double())
        assert isinstance(convert_sync_batchnorm(model)[0], SyncBatchNorm)
        assert_close(copy.deepcopy(model)(random(3, 4)), exact)
        undo(model)
        assert_close(model(random(3, 4)), exact)
        assert (type(model[0]) is before) != isinstance(model[0], SyncBatchNorm)


@pytest.mark.parametrize(
    "make", [SyncBatchNorm, lambda n: convert_sync_batchnorm(nn.SyncBatchNorm(n))]
)
@pytest.mark.parametrize(("cls", "shape"), PLAIN)
def test_last_input_decides_what_other_layers_revert_to(make, cls, shape):
    layer = make(4)
    with pytest.raises(ValueError, match="has had no input"):
        revert_sync_batchnorm(layer)
    layer(random(*shape))
    assert type(revert_sync_batchnorm(layer)) is cls


class Frozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class FrozenSync(nn.SyncBatchNorm):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("cls", [Frozen, FrozenSync])
def test_subclass_keeps_its_behaviour(cls, clone):
    model, x = (
        clone(convert_sync_batchnorm(nn.Sequential(cls(4)))).train(),
        random(5, 4, 3, 2, mean=3),
    )
    assert isinstance(model[0], cls) and isinstance(model[0], SyncBatchNorm)
    assert_close(model(x), x.double() / (1 + 1e-5) ** 0.5)
    assert f"syncnorm.SyncBatchNorm[{cls.__name__}](4" in repr(model)
    assert type(revert_sync_batchnorm(model)[0]) is cls


def test_printed_model_shows_which_layers_are_ours():
    model = nn.Sequential(SyncBatchNorm(4), nn.SyncBatchNorm(4))
    assert "(0): syncnorm.SyncBatchNorm(4" in repr(model) and "(1): SyncBatchNorm(4" in repr(model)


HOLDERS = {
    "compiled": lambda layer: torch.compile(layer, backend="eager"),
    "list": lambda layer: [layer],
    "dict": lambda layer: {0: layer},
    "method": lambda layer: layer.__call__,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_layer_that_is_also_held_in_another_way_runs_as_ours(holder):
    model, x = nn.Sequential(nn.BatchNorm1d(4)), random(3, 4)
    model.held = HOLDERS[holder](model[0])
    for change, is_ours in [
        (lambda m: m, False),
        (convert_sync_batchnorm, True),
        (revert_sync_batchnorm, False),
    ]:
        held = change(model).held
        output = (held if callable(held) else held[0])(x)
        assert ("SyncBatchNormFunction" in output.grad_fn.name()) == is_ours


def test_parametrised_layer_is_not_reverted_and_nothing_changes():
    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4)))
    nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Softplus())
    before = list(model)
    with pytest.raises(ValueError, match=r"layer '1'.* parametrisation"):
        revert_sync_batchnorm(model)
    assert list(model) == before and model(random(3, 4)).isfinite().all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: convert_sync_batchnorm(nn.BatchNorm1d(4), 2),
        lambda: SyncBatchNorm(4, process_group=2),
    ],
)
def test_group_size_in_place_of_a_group_fails_at_once(make):
    with pytest.raises(TypeError, match=r"dist\.new_subgroups"):
        make()


@pytest.mark.parametrize(
    "name", ["skip_nonfinite", "_origin", "_own", "_last_dims", "_last_run", "_fusion"]
)
@pytest.mark.parametrize("value", [3, torch.ones(4), nn.Identity()], ids=type)
@pytest.mark.parametrize("cls", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_layer_whose_attribute_would_be_overwritten_is_refused(name, value, cls):
    model = nn.Sequential(nn.BatchNorm1d(4), cls(4))
    setattr(model[1], name, value)
    with pytest.raises(ValueError, match=f"'1'.* has an attribute '{name}'"):
        convert_sync_batchnorm(model)
    assert [*map(type, model)] == [nn.BatchNorm1d, cls] and getattr(model[1], name) is value


@pytest.mark.parametrize("cls", [nn.BatchNorm1d, nn.SyncBatchNorm])
@pytest.mark.parametrize("make", [nn.BatchNorm1d, SyncBatchNorm])
def test_layer_whose_class_was_set_back_is_converted_again(cls, make):
    model, x = convert_sync_batchnorm(nn.Sequential(make(4))), random(5, 4)
    model(x)
    model[0].__class__ = cls
    assert isinstance(convert_sync_batchnorm(model)[0], SyncBatchNorm)
    assert_close(model(x), nn.BatchNorm1d(4).double()(x.double()))

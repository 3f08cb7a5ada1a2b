"""A fused model is the same model, whatever its Python does and whatever is done to it later."""

import copy
import gc
import io
import pickle
import random as python_random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from blocks import Residual, block_of
from fusion import assert_same_results, fuse, open_places
from oracle import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def act(self, x):
    return self.relu(self.norm(x))


@torch.no_grad()
def without_gradients(self, x):
    return act(self, x)


def leaves_autocast(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        full = torch.autocast(x.device.type, enabled=False)(torch.matmul)(x.float(), x.float().mT)
    return act(self, x) * full.mean()


def changes_a_size(self, x):
    start = x.shape[2] - 4
    end = start
    end += 2
    return act(self, x)[..., start:end]


def stores_a_result(self, x):
    self.last = self.norm(x)
    return F.relu(self.last) + 0 * x


def tries_a_shape(self, x):
    y = act(self, x)
    try:
        return y + x[:, :3]
    except RuntimeError:
        return y


def tries_a_value(self, x):
    y = act(self, x)
    try:
        return y * torch.linalg.cholesky(-torch.eye(2, device=x.device)).sum()
    except RuntimeError:
        return y


def hooks_a_gradient(self, x):
    y = self.norm(x)
    y.register_hook(lambda grad: 2 * grad)
    return F.relu(y)


PYTHON = {
    "no_grad on a helper": lambda s, x: without_gradients(s, x) * x,
    "autocast switched off": leaves_autocast,
    "type": lambda s, x: (y := act(s, x)) * (2 if y.dtype is torch.float64 else 3),
    "random factor": lambda s, x: act(s, x) * python_random.random(),
    "random branch": lambda s, x: act(s, x) if python_random.random() < 0.5 else x,
    "numpy's generator": lambda s, x: act(s, x) * numpy.random.rand(),
    "dropout": lambda s, x: F.dropout(act(s, x), 0.5, s.training),
    "size changed in place": changes_a_size,
    "result stored": stores_a_result,
    "branch on data": lambda s, x: act(s, x) if x.sum() < 1e9 else x,
    "item": lambda s, x: act(s, x) * x.max().item(),
    "caught error of a shape": tries_a_shape,
    "caught error of a value": tries_a_value,
    "hook on a gradient": hooks_a_gradient,
    "custom function": lambda s, x: Cube.apply(act(s, x)),
}


@pytest.mark.filterwarnings("ignore:.*fusion_report")
@pytest.mark.parametrize("case", PYTHON)
@pytest.mark.core
def test_ordinary_python(x, case):
    original = block_of(PYTHON[case]).to(x)
    model = fuse(original)
    for samples in (5, 4):
        assert_same_results(model, original, x[:samples], modes=[True])
    if case == "result stored":
        assert_close(model.last, original.last)


def hook(child):
    return lambda block: getattr(block, child).register_forward_hook(lambda _, __, out: out - 1)


CHANGES = {
    "attribute": lambda block: setattr(block, "scale", 0.5),
    "new attribute": lambda block: setattr(block, "mask", block.shift.detach() * 3),
    "new child": lambda block: setattr(block, "extra", nn.Tanh()),
    "other activation": lambda block: setattr(block, "leaky", nn.GELU()),
    "class of a child": lambda block: setattr(block.leaky, "__class__", nn.Tanh),
    "slope": lambda block: setattr(block.leaky, "negative_slope", 0.9),
    "no norm": lambda block: setattr(block, "norm", nn.Identity()),
    "momentum": lambda block: setattr(block.norm, "momentum", 0.7),
    "new weight": lambda block: setattr(block.norm, "weight", nn.Parameter(block.other.bias * 1)),
    "hook on the norm": hook("norm"),
    "hook on the activation": hook("leaky"),
    "hook on the block": lambda block: block.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda block: block.norm.register_full_backward_hook(
        lambda _, g, __: (2 * g[0],)
    ),
    "forward of a child": lambda block: setattr(block.leaky, "forward", torch.tanh),
    "forward of the block": lambda block: setattr(block, "forward", torch.tanh),
}


@pytest.mark.filterwarnings("ignore:.*fusion_report")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.core
def test_later_changes_take_effect(x, change):
    def forward(self, x):
        skip, mask = x if self.extra is None else self.extra(x), getattr(self, "mask", None)
        y = self.leaky(self.chosen(x) + skip)
        return y if mask is None else y * mask

    chosen = property(lambda self: self.norm if self.scale > 1 else self.other)
    original = block_of(forward, chosen=chosen).to(x)
    model = fuse(original)
    assert_same_results(model, original, x, modes=[True])
    assert syncnorm.fusion_report(model) == {"norm": "fused: add, leaky_relu"}
    CHANGES[change](original), CHANGES[change](model)
    assert_same_results(model, original, x, modes=[True])


@pytest.mark.parametrize(
    "member",
    [
        (nn.LeakyReLU, "forward", lambda _, x: x.tanh()),
        (nn.Conv1d, "_conv_forward", lambda _, x, *__: x),
    ],
    ids=["forward", "helper"],
)
def test_method_of_a_childs_class_that_is_replaced_later(x, monkeypatch, member):
    original = Residual().to(x)
    model = fuse(original)
    assert_same_results(model, original, x, modes=[True])
    monkeypatch.setattr(*member)
    assert_same_results(model, original, x, modes=[True])


def test_global_hook_added_later_is_not_skipped(x):
    original = Residual().to(x)
    model = fuse(original)
    assert_same_results(model, original, x, modes=[True])
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 2):
        assert_same_results(model, original, x, modes=[True])


def test_other_ways_to_call_the_block(x):
    original = Residual().to(x)
    model = fuse(original)
    assert_close(model(x, 3), original(x, 3))
    assert_close(model(x=x, gain=x), original(x, x))
    assert_close(model.forward(x), original(x))
    weights = {"norm.weight": x[0, :, 0]}
    assert_close(*(torch.func.functional_call(each, weights, (x,)) for each in (model, original)))


def test_sequential_can_still_be_sliced_and_extended(x):
    original = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Tanh()).to(x)
    model = fuse(original)
    assert_close(model[:1](x), original[:1](x))
    assert_same_results(model.append(nn.Sigmoid()), original.append(nn.Sigmoid()), x)


def with_weights_only(model):
    file = io.BytesIO()
    torch.save(model, file)
    with torch.serialization.safe_globals([nn.BatchNorm1d, *{type(m) for m in model.modules()}]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        with_weights_only,
        syncnorm.fuse_activations,
    ],
)
@pytest.mark.core
def test_copy_is_fused_and_has_its_own_weights(x, clone):
    original = Residual().to(x)
    source = fuse(original)
    source(x), original(x)
    model = clone(source)
    assert type(model) is Residual and model.describe() == "a block" and model.scale == 2
    for each in (model, original):
        nn.init.constant_(each.conv.weight, 0.3), nn.init.constant_(each.norm.bias, 0.2)
    assert_same_results(model, original, x, modes=[True])
    assert open_places(model, x) == 0 and open_places(original, x) == 1
    syncnorm.revert_sync_batchnorm(model)
    assert b"syncnorm" not in pickle.dumps(model)
    assert_same_results(model, original, x)


@pytest.mark.parametrize("clone", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_shallow_copy_runs_as_itself(x, clone):
    original = block_of(lambda s, x: act(s, x) * s.scale).to(x)
    model = fuse(original)
    twin = clone(model)
    twin.scale = original.scale = 5
    assert_close(twin(x), original(x))


def test_graph_module_is_fused_and_can_be_copied_and_pickled(x):
    original = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()).to(x)
    model = fuse(torch.fx.symbolic_trace(original))
    assert_same_results(pickle.loads(pickle.dumps(model)), copy.deepcopy(original), x)
    assert open_places(copy.deepcopy(model), x) == 0


def test_unpickling_and_running_on_threads_leaves_torch_alone(x):
    original = Residual().to(x)
    content, exact = pickle.dumps(fuse(original)), original(x)
    names = "__call__", "__getattr__", "__getattribute__"
    before = [getattr(nn.Module, name) for name in names], torch._dynamo.config.save_config()
    with ThreadPoolExecutor(3) as pool:
        for output in pool.map(lambda _: pickle.loads(content)(x), range(6)):
            assert_close(output, exact)
    assert before == (
        [getattr(nn.Module, name) for name in names],
        torch._dynamo.config.save_config(),
    )


def test_tenth_model_of_a_class_is_fused_and_then_freed(x):
    for _ in range(10):
        model = fuse(Residual().to(x))
        assert open_places(model, x) == 0
    weight = weakref.ref(model.conv.weight)
    del model
    gc.collect()
    assert weight() is None


def caught(run):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in said if "fusion_report" in str(each.message)]


def test_block_that_cannot_be_captured_says_so_once_and_its_children_are_fused(x):
    original = nn.Sequential(
        *(block_of(lambda s, x: s.extra(act(s, x)) if x.sum() < 1e9 else x) for _ in range(2))
    )
    for block in original:
        block.extra = Residual()
    model = fuse(original.to(x))
    (message,) = caught(lambda: assert_same_results(model, original, x))
    report = syncnorm.fusion_report(model)
    assert "cannot be captured" in message and "Block cannot be captured" in report["1.norm"]
    assert report["1.extra.norm"] == "fused: add, leaky_relu"


def test_block_that_keeps_changing_runs_unfused_and_says_so_once(x):
    original = block_of(lambda s, x: act(s, x) * s.scale).to(x)
    model = fuse(original)

    def run():
        for step in range(12):
            model.scale = original.scale = 1.5 + step
            assert_same_results(model, original, x, modes=[True])

    (message,) = caught(run)
    assert "keeps changing" in message and "keeps changing" in syncnorm.fusion_report(model)["norm"]


def test_first_step_that_fuses_nothing_gets_one_warning(x):
    model = fuse(block_of(lambda s, x: s.norm(x).tanh()).to(x))
    assert syncnorm.fusion_report(model) == {}
    (message,) = caught(lambda: (model(x), model(x)))
    assert "fused nothing" in message and not caught(lambda: fuse(Residual().to(x))(x))


def test_bad_input_gets_the_unfused_error_and_does_not_stop_fusion(x):
    model = fuse(block_of(act).to(x))
    with pytest.raises(ValueError, match="weight has shape"):
        model(x[:, :3])
    assert model.norm.num_batches_tracked == 0 and open_places(model, x) == 0


def test_error_inside_the_graph_is_raised_and_nothing_runs_twice():
    model = fuse(block_of(lambda s, x: torch.linalg.cholesky(-act(s, x))))
    with pytest.raises(torch.linalg.LinAlgError):
        model(torch.randn(3, 4, 4))
    assert model.norm.num_batches_tracked == 1


@pytest.mark.filterwarnings("ignore:.*fusion_report")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.core
def test_checkpointed_child_runs_again_and_is_fused_if_reentrant(x, reentrant):
    original = block_of(lambda s, x: checkpoint(s.extra, x, use_reentrant=reentrant))
    original.extra = Residual()
    model, passes = fuse(original.to(x)), []
    model.extra.register_forward_pre_hook(lambda *_: passes.append(1))
    original.forward = original.extra.forward
    assert_same_results(model, original, x, modes=[True])
    line = syncnorm.fusion_report(model)["extra.norm"]
    assert len(passes) == 2 and (line.startswith("fused") if reentrant else "checkpoint" in line)


@pytest.mark.filterwarnings("ignore:.*fusion_report")
def test_double_backward_through_a_custom_function_and_a_fused_child(x):
    original = block_of(lambda s, x: Cube.apply(s.extra(x)))
    original.extra = Residual()
    results = []
    for each in (fuse(original.to(x)), original):
        leaf = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(each(leaf).sum(), leaf, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), leaf)[0])
    assert_close(*results, tolerance=1e-10)


def test_part_without_norms_is_not_captured(x):
    seen = []
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(6, 2, 8, 0.0), 1, enable_nested_tensor=False
    )
    encoder.register_forward_hook(lambda *_: seen.append(torch.compiler.is_dynamo_compiling()))
    original = nn.Sequential(Residual(), encoder).to(x)
    model = fuse(original)
    assert open_places(model, x) == 0 and seen == [False]


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("how", ["torch.compile", "Module.compile"])
@pytest.mark.core
def test_users_own_compilation_gets_the_same_pass(x, backend, how):
    torch.compiler.reset()
    original = nn.Sequential(Residual(), Residual()).to(x)
    model = fuse(original)
    model[1].register_forward_hook(lambda *_: None)
    if how == "Module.compile":
        model.compile(backend=backend, fullgraph=True)
    else:
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        model = nn.Sequential()
        model._modules, model.forward = compiled._modules["_orig_mod"]._modules, compiled.forward
    assert_same_results(model, original, x, modes=[True])
    assert set(syncnorm.fusion_report(model).values()) == {"fused: add, leaky_relu"}


def test_compiled_model_with_a_graph_break(x):
    torch.compiler.reset()
    original = block_of(lambda s, x: s.extra(x) if x.sum() < 1e9 else x)
    original.extra = Residual()
    model = fuse(original.to(x))
    assert_close(torch.compile(model, backend="aot_eager")(x), original(x))
    assert syncnorm.fusion_report(model) == {"extra.norm": "fused: add, leaky_relu"}


def test_unconverted_model_gets_a_warning():
    with pytest.warns(UserWarning, match="convert_sync_batchnorm first"):
        syncnorm.fuse_activations(Residual())


@pytest.mark.parametrize("way", ["fused", "compiled", "patched and compiled"])
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.core
def test_later_stay_in_local_starts_no_collective(device, one_rank_group, way, request):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()).to(device)
    if "patched" in way:
        syncnorm.patch(), request.addfinalizer(syncnorm.unpatch)
    converter = nn.SyncBatchNorm if "patched" in way else syncnorm
    net = converter.convert_sync_batchnorm(net, one_rank_group)
    model = (
        syncnorm.fuse_activations(net) if way == "fused" else torch.compile(net, backend="eager")
    )
    x, counts = torch.randn(3, 4), []
    with mock.patch.object(torch.distributed, "all_reduce") as all_reduce:
        for stay in (nullcontext(), syncnorm.local(net), nullcontext()):
            with stay:
                model(x)
            counts.append(all_reduce.call_count)
    assert counts == [1, 1, 2]

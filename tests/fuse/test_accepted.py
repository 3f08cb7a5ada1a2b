"""Where Dynamo's graph or its capture would differ from the Python, the Python runs."""

import random as python_random
import threading
import warnings

import generated_blocks
import pytest
import torch
import torch.nn.functional as F
import twins
from blocks import Residual, block_of
from fusion import assert_same_results, checkpointed_gradient, fuse, global_hook, open_places
from oracle import assert_close
from torch import nn
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import syncnorm

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:.*fusion_report")]


def act(self, x):
    return F.relu(self.norm(x))


def line(model):
    return syncnorm.fusion_report(model)["norm"]


@pytest.mark.parametrize("statement", generated_blocks.AWKWARD, ids=lambda text: text[:40])
def test_awkward_statement_runs_as_it_is_written(device, one_rank_group, statement):
    body = twins.indented(["y = F.relu(self.norm(y))", statement])
    steps = [("pass", "block(x)", 4)] * 2 + [("block.ids.fill_(9)", "block(x / 0)", 4)]
    steps = steps[: 3 if device == "cpu" else 2]  # On a GPU, a bad index ends the context.
    assert not generated_blocks.compare(generated_blocks.SOURCE.format(body=body), steps, device)


def test_norm_does_not_move_past_a_hidden_write(x):
    def forward(self, x):
        table = x.flatten(1) * 2
        y = self.norm(table.view_as(x))
        return y + F.embedding(torch.arange(5, device=x.device), table, max_norm=1).view_as(x)

    original = block_of(forward).to(x)
    model = fuse(original)
    with torch.no_grad():
        assert_close(model(x), original(x))
    assert "cannot wait" in line(model)


def test_norm_does_not_move_past_an_op_that_fails():
    original = block_of(lambda s, x, index: s.norm(x) + x[index])
    model, x = fuse(original), torch.randn(2, 4, 3)
    for each in (model, original):
        with pytest.raises(IndexError):
            each(x, torch.tensor([0, 7]))
    assert_close(model.norm.running_mean, original.norm.running_mean)


def test_add_reads_the_running_mean_after_its_update(x):
    def forward(self, x):
        mean = self.norm.running_mean[:, None].expand_as(x)
        return self.norm(x) + mean

    original = block_of(forward).to(x)
    assert_same_results(fuse(original), original, x)


class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


class ReluIsTanh(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        return args[0].tanh() if function is F.relu else function(*args, **(kwargs or {}))


@pytest.mark.parametrize("watched_pass", ["first", "second"])
@pytest.mark.parametrize("watch", [global_hook, Dispatching])
def test_watcher_around_one_pass_of_a_checkpoint(x, watch, watched_pass):
    original = Residual().to(x)
    model = fuse(original)
    assert_same_results(model, original, x, modes=[True])
    assert_close(*(checkpointed_gradient(m, x, watched_pass, watch) for m in (model, original)))


def test_function_mode_and_tensor_subclass_see_the_activation(x):
    class Bent(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is F.relu:
                return args[0].tanh()
            return super().__torch_function__(function, types, args, kwargs)

    original = block_of(act).to(x)
    model = fuse(original)
    assert_same_results(model, original, x, modes=[True])
    with ReluIsTanh():
        assert_close(model(x), original(x))
    assert_close(
        *(each(x.as_subclass(Bent)).as_subclass(torch.Tensor) for each in (model, original))
    )


def test_calls_through_super_are_fused(x):
    class Config:
        def __getattribute__(self, name):
            return super().__getattribute__(name)

    class Layer(Residual):
        def __call__(self, x):
            return super().__call__(x)

        def forward(self, x):
            return super().forward(x) * self.config.gain

    original = nn.Sequential(Layer()).to(x)
    original[0].config, Config.gain = Config(), 2
    model = fuse(original)
    for Config.gain in (2, 3):
        assert_same_results(model, original, x, modes=[True])
    assert syncnorm.fusion_report(model) == {"0.norm": "fused: add, leaky_relu"}


def test_default_device_is_no_obstacle(x):
    model = fuse(block_of(act).to(x))
    with torch.device(x.device):
        assert open_places(model, x) == 0


def test_function_of_torch_that_is_replaced_later(x, monkeypatch):
    original = block_of(act).to(x)
    model = fuse(original)
    assert_same_results(model, original, x, modes=[True])
    monkeypatch.setattr(F, "relu", lambda y: y.tanh())
    assert_same_results(model, original, x, modes=[True])


@pytest.mark.parametrize(
    ("statement", "change"),
    [
        ("z = z * abs(-2)", "abs = lambda _: 7"),
        ("z = z * getattr(other, 'gain', 2)", "other.gain = 7"),
        ("z = z * local.gain", "local.gain = 7"),
        ("z = z * helper.gain", "helper.gain = 7"),
    ],
)
def test_names_that_change_later(device, statement, change):
    start = (
        "import threading; other, local = types.ModuleType('other'), threading.local(); "
        "local.gain = helper.gain = 2"
    )
    source = generated_blocks.SOURCE.format(
        body=twins.indented(["y = self.norm(y) + z", statement])
    )
    assert generated_blocks.compare(
        source, [(start, "block(x)", 4), (change, "block(x)", 4)], device
    )


def test_type_that_autocast_picks_is_read_again(x):
    original = block_of(lambda s, x: act(s, x) * (1 + (s.conv(x).dtype == torch.float16)))
    original, x = original.to(x.device), x.float()
    model = fuse(original)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(x.device.type, dtype):
            assert_close(model(x), original(x))


def test_another_threads_random_numbers_do_not_repeat(x):
    model, drawn, done = fuse(Residual().to(x)), [], threading.Event()

    def draw():
        while not done.wait(0.002):
            numbers = (
                torch.rand((), dtype=torch.float64, device=d) for d in {"cpu", x.device.type}
            )
            drawn.append((python_random.random(), *map(float, numbers)))

    thread = threading.Thread(target=draw)
    thread.start()
    model(x), done.wait(0.05), done.set(), thread.join()
    assert line(model).startswith("fused") and len(drawn) > 10
    assert all(len(set(numbers)) == len(drawn) for numbers in zip(*drawn, strict=True))


@pytest.mark.parametrize(
    "stance",
    [{"force_backend": "eager"}, {"stance": "force_eager"}, {"stance": "fail_on_recompile"}],
    ids=str,
)
def test_stance_runs_the_block_once_and_leaves_no_trace(stance):
    model = fuse(block_of(lambda s, x: act(s, x)[x.new_ones(1).long() * s.row]))
    model.row, x = 9, torch.randn(3, 4, 4)
    with torch.compiler.set_stance(**stance):
        with pytest.raises(IndexError):
            model(x)
        assert model.norm.num_batches_tracked == 1
        model.row = 0
        model(x)
    model(x)
    assert line(model) == "fused: relu"


def test_resets_of_the_compiler_leave_it_fused(x):
    model = fuse(block_of(act).to(x))
    for _ in range(10):
        torch.compiler.reset()
        assert open_places(model, x) == 0


def test_block_is_fused_once_a_recording_hook_has_gone(x):
    model, seen = fuse(block_of(lambda s, x: s.relu(s.norm(s.conv(x)))).to(x)), []
    with model.conv.register_forward_hook(lambda *_: seen.append(1)):
        model(x), model(x)
    assert seen == [1, 1] and "changes a Python object" in line(model)
    assert open_places(model, x) == 0


def test_lazy_layer_draws_its_weights_as_it_would_unfused(x):
    results = []
    for prepare in (fuse, lambda model: model):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.LazyConv1d(4, 1), nn.BatchNorm1d(4), nn.ReLU()).to(x))
        results.append((model(x), torch.rand(3), open_places(model, x)))
    assert_close(results[0][0], results[1][0])
    assert torch.equal(results[0][1], results[1][1]) and results[0][2] == 0


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_parametrised_convolution_is_fused_or_named(x, name):
    original = Residual().to(x)
    getattr(parametrizations, name)(original.conv)
    model = fuse(original)
    assert_same_results(model, original, x, modes=[True])
    assert line(model).startswith("fused") if name == "weight_norm" else name in line(model)


def test_wrapper_without_gradients_gets_no_warning_if_its_norms_are_fused(x):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.online, self.target = (
                nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()) for _ in range(2)
            )

        def forward(self, x):
            with torch.no_grad():
                target = self.target(x)
            return self.online(x) - target

    model = fuse(Wrapper().to(x))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fusion_report")
        model(x)
    assert set(syncnorm.fusion_report(model).values()) == {"fused: relu"}


def test_module_that_shares_a_blocks_attributes_runs_its_own_forward(x):
    model = fuse(block_of(act).to(x))
    wrapper = object.__new__(type("Wrapper", (type(model),), {"forward": lambda _, x: -x}))
    wrapper.__dict__ = model.__dict__
    assert_close(wrapper(x), -x)

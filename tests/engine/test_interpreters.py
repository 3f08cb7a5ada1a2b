"""The C++ interpreter does what Python's does: on a GPU, or on a driver that records launches."""

import contextlib
import ctypes
import gc
import random as python_random
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import call_sequences
import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracle import random
from recording_driver import NO_CONTEXT, TICKET, RecordingExchange, interpreter, recording
from torch.utils.checkpoint import checkpoint
from torchrun import environment

import syncnorm
from syncnorm._batch_norm import first_pass
from syncnorm._distributed import routing
from syncnorm._distributed.job import job_of
from syncnorm._engine import plan, route
from syncnorm._engine.native import loader
from syncnorm._torch.custom_ops import encode

pytestmark = pytest.mark.core

BOTH, OPS = ("python", "native"), torch.ops.syncnorm


@contextlib.contextmanager
def exchanging(driver, is_direct=True):
    exchange = RecordingExchange(driver, is_direct)
    with contextlib.ExitStack() as undo:
        for module in (route, routing):
            for name in {"begin", "exchange_of", "known_exchange"} & {*vars(module)}:
                undo.enter_context(mock.patch.object(module, name, lambda *_: exchange))
        yield exchange


def is_native(output):
    return not isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction)


def recorded(name, seed, group):
    """The launches, and the first byte of each result, which is all that those kernels write."""
    results = []

    def keep(value):
        if torch.is_tensor(value):
            first = value.numel() and ctypes.string_at(value.data_ptr(), 1)
            value = value.shape, value.dtype, value.stride(), first
        results.append(value)

    with recording(name) as driver, exchanging(driver, seed % 2):

        def switch_stream(index):
            driver.is_capturing = index == 2
            return mock.patch.object(driver, "current_stream", 100 * index)

        call_sequences.run(python_random.Random(seed), "cpu", group, keep, switch_stream)
        return [summary for *_, summary in driver.launches], results


def on_gpu(name, seed, group):
    results, streams = [], [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]

    def keep(value):
        if torch.is_tensor(value):
            value = value.detach().resolve_neg().cpu().reshape(-1).contiguous()
            value = value.view(torch.uint8).tolist() if value.numel() else []
        results.append(value)

    def switch_stream(index):
        torch.cuda.synchronize()
        return torch.cuda.stream(streams[index])

    with interpreter(name):
        call_sequences.run(python_random.Random(seed), "cuda", group, keep, switch_stream)
    return results, results


def test_random_sequences_of_calls_give_the_same_bits(device, one_rank_group):
    work, run = [], recorded if device == "cpu" else on_gpu

    @settings(max_examples=60 if device == "cpu" else 3, phases=[Phase.generate])
    @given(st.integers(0, 2**32))
    def compare(seed):
        in_python, in_native = (run(name, seed, one_rank_group) for name in BOTH)
        for wanted, found in zip(in_python, in_native, strict=True):
            for index, pair in enumerate(zip(wanted, found, strict=True)):
                assert pair[0] == pair[1], f"entry {index}"
        work.append(len(in_python[0]))

    compare()
    assert sum(work) > 20 * len(work)


@pytest.mark.parametrize("name", BOTH)
def test_double_backward_has_a_kernel_read_the_open_bits(name):
    x = random(4, 8).requires_grad_()
    with recording(name) as driver:
        output = syncnorm.SyncBatchNorm(8)(x, residual=x, activation="relu")
        torch.autograd.grad(output.sum(), x, create_graph=True)
    assert "backward_stats_columns" in [entry for entry, *_ in driver.launches]


@pytest.fixture
def driver():
    with recording("native") as driver:
        yield driver


def layers(device="cpu"):
    tail = syncnorm.FusedDropoutResidualLayerNorm(8, p=0.1, device=device)
    return syncnorm.SyncBatchNorm(8, device=device), tail


def test_new_sizes_skip_the_checks_and_hundreds_stay_known(driver, monkeypatch):
    norm, tail = layers()
    tail(norm(random(2, 8)))
    monkeypatch.setattr(route, "check_call", pytest.fail)
    for _ in range(2):
        for rows in range(3, 900):
            hidden = norm(torch.zeros(rows, 8))
            assert is_native(hidden) and is_native(tail(hidden))
        monkeypatch.setattr(route, "plan_of", pytest.fail)


def test_shortcut_serves_only_calls_at_the_same_place_in_autograds_work(driver, monkeypatch):
    norm, x = syncnorm.SyncBatchNorm(8), random(4, 8).requires_grad_()
    for mode in [torch.enable_grad] * 2 + [torch.no_grad] * 2:
        with mode():
            norm(x)
    with mock.patch.object(route, "_new_call", pytest.fail):
        assert is_native(norm(x)) and norm(x).requires_grad
    noted = mock.Mock(wraps=first_pass.counted_once)
    monkeypatch.setattr(first_pass, "counted_once", noted)
    driver.launches.clear()
    checkpoint(norm, x, use_reentrant=True).sum().backward()
    counts = [f["num_batches_tracked"] for name, f, _ in driver.launches if "local_stats" in name]
    assert noted.call_count == 2 and counts == [norm.num_batches_tracked.data_ptr(), 0]


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("collides", [False, True])
def test_compiled_ops_take_shortcuts_to_the_same_launches(one_rank_group, device, collides):
    logs = []
    for name in BOTH:
        with recording(name) as driver, exchanging(driver), contextlib.ExitStack() as undo:
            if collides and name == "native":
                undo.enter_context(mock.patch.object(loader.process.module, "fingerprint", len))
            norm = syncnorm.SyncBatchNorm(8, process_group=one_rank_group)
            state = norm.weight, norm.bias, None, None, *norm.buffers()
            options = True, True, 0.1, 1e-5, "relu", 0.01, False, False
            types = (*(t if t is None else t.dtype for t in (norm.weight, *state)),)
            works = (None, ()), ((True, True, True, False), (True,))
            forward, backward = (
                (
                    None,
                    None,
                    one_rank_group.group_name,
                    0,
                    None,
                    encode((types, options, True, *work)),
                )
                for work in works
            )
            for turn in range(2):
                if turn:
                    undo.enter_context(mock.patch.object(plan, "plan_of", pytest.fail))
                for x in [random(4, 8), random(4, 8, seed=1), random(5, 8), random(8, 4).T][
                    : 4 - turn
                ]:
                    with torch.no_grad():
                        y, *_, sums = OPS.sync_batch_norm_forward_updating(x, *state, *forward)
                        saved = x, None, norm.weight, norm.bias, *[None] * 4
                        OPS.sync_batch_norm_backward(y, *saved, sums, *backward)
            logs.append([summary for *_, summary in driver.launches])
    assert logs[0] == logs[1] and len(logs[0]) == 7 * 6


def test_new_size_that_is_bad_input_is_still_refused(driver):
    norm, tail = layers()
    norm(random(2, 8), residual=random(2, 8)), norm(random(2, 8)), tail(random(2, 8), random(2, 8))
    driver.launches.clear()
    for call in (
        lambda: norm(random(1, 8)),
        lambda: norm(random(3, 8), residual=random(2, 8)),
        lambda: norm(random(3, 9)),
        lambda: tail(random(3, 8), random(2, 8)),
    ):
        with pytest.raises(ValueError):
            call()
    assert not driver.launches


@pytest.mark.filterwarnings("ignore:syncnorm's kernels cannot")
def test_converted_layer_notices_changes_after_like_calls(driver):
    layer, x = syncnorm.convert_layer_norm(torch.nn.LayerNorm(8)), random(4, 8)

    def eps_of_launch(x):
        layer(x)
        return driver.launches.pop()[1]["eps"] if driver.launches else None

    for change, input, eps in [
        (lambda: None, x, 1e-5),
        (lambda: setattr(layer, "eps", 0.5), x, 0.5),
        (lambda: None, x.double(), None),
        (lambda: setattr(layer, "normalized_shape", (4, 8)), x, None),
    ]:
        layer.normalized_shape = (8,)
        for _ in range(3):
            eps_of_launch(x)
        assert vars(layer)["_syncnorm_memo"].shortcut
        change()
        with pytest.raises(RuntimeError) if eps is None else contextlib.nullcontext():
            assert eps_of_launch(input) == eps


def test_shrunk_storage_fails_the_guard(driver):
    norm, x = layers()[0], random(4, 8)
    norm(x)
    x.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="no memory behind it"):
        norm(x)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("device", ["cpu"])
def test_failures_are_raised_and_leave_no_ticket_open(name, device, one_rank_group):
    norm = syncnorm.SyncBatchNorm(8, process_group=one_rank_group)
    with recording(name) as driver, exchanging(driver) as exchange:
        driver.failures += [NO_CONTEXT]
        output = norm(random(4, 8))
        driver.failures += [0, 700]
        with pytest.raises(RuntimeError, match="CUDA error 700"):
            norm(random(4, 8))
        exchange.status = 3
        with pytest.raises(RuntimeError, match="NCCL error 3"):
            output.sum().backward()
        assert [entry.rpartition("_")[0] or entry for entry, *_ in driver.launches] == [
            *("local_stats", "all", "affine"),
            *("local_stats", "all", "abandoned"),
            *("backward_stats", "all", "abandoned"),
        ]


@pytest.mark.parametrize("device", ["cpu"])
def test_ticket_is_asked_of_python_whenever_that_has_more_to_do(driver, device, one_rank_group):
    norm, x = syncnorm.SyncBatchNorm(8, process_group=one_rank_group), random(4, 8).requires_grad_()

    def tickets():
        driver.launches.clear()
        norm(x).sum().backward()
        return {fields["slot"] for _, fields, _ in driver.launches if fields}

    with exchanging(driver) as exchange:
        assert tickets() == {TICKET}
        exchange.slots[0] = 64
        assert tickets() == {64}
        with mock.patch.object(driver, "current_stream", 5):
            assert tickets() == {TICKET}
            exchange.slots[5] = 128
            assert tickets() == {128}
            with mock.patch.object(driver, "is_capturing", True):
                assert tickets() == {TICKET}
        exchange.word.value = 1 << 40  # A kernel has found a mismatch.
        assert tickets() == {TICKET}
        exchange.word.value, exchange.communicator.side_effect = 0, RuntimeError("aborted")
        with pytest.raises(RuntimeError, match="aborted"):
            tickets()
        assert not driver.launches


def test_interpreter_may_arrive_between_the_passes_of_a_checkpoint(driver):
    model, x = torch.nn.Sequential(*layers()), random(4, 8).requires_grad_()
    with mock.patch.object(loader.process, "module", None):
        output = checkpoint(model, x, use_reentrant=False)
    output.sum().backward()
    assert not is_native(output) and is_native(model(x)) and x.grad.shape == x.shape


def test_node_keeps_its_plan_and_frees_its_tensors(driver):
    x = random(4, 8).requires_grad_() * 1
    output, held = torch.nn.Sequential(*layers())(x), weakref.ref(x.untyped_storage())
    plan.cache.clear()
    del x
    gc.collect()
    assert held() is not None
    output.sum().backward()
    assert held() is None and driver.launches[-1][0].startswith("backward_data")
    with pytest.raises(RuntimeError, match="a second time"):
        output.sum().backward()


def test_change_to_a_saved_tensor_is_refused(driver):
    for layer in layers():
        x = random(4, 8).requires_grad_() * 1
        output = layer.eval()(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_compiled_autograd(device):
    results, compiler = [], torch.compile(backend="eager")
    for is_compiled in (False, True):
        torch.manual_seed(0), torch.compiler.reset()
        with recording("native") if device == "cpu" else interpreter("native"):
            model = torch.nn.Sequential(*layers(device))
            for rows in (4, 4, 5):
                x = random(rows, 8, device=device).requires_grad_()
                output = model(x)
                enable = torch._dynamo.compiled_autograd._enable
                with enable(compiler) if is_compiled else contextlib.nullcontext():
                    output.backward(random(rows, 8, device=device, seed=1))
                first = x.grad.flatten().view(torch.uint8)
                results.append(first.tolist() if device == "cuda" else int(first[0]))
    assert results[:3] == results[3:]


def test_long_chain_is_freed_without_a_backward():
    script = """
import torch, syncnorm
from recording_driver import recording
with recording("native") as driver:
    x = torch.zeros(0, 8, requires_grad=True)
    tail = syncnorm.FusedDropoutResidualLayerNorm(8)
    for _ in range(200_000):
        x = tail(x)  # Without rows it launches nothing, and so is quick.
    assert x.grad_fn.name() == "LayerNormFunctionBackward" and not driver.launches
    del x
"""
    subprocess.run([sys.executable, "-c", script], env=environment("cpu"), check=True)


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="older torch")
@pytest.mark.parametrize("name", BOTH)
def test_node_creation_hook_sees_each_node(name):
    seen = []
    with recording(name), torch.autograd.graph.node_creation_hook(lambda n: seen.append(n.name())):
        for _ in range(2):
            torch.nn.Sequential(*layers())(random(4, 8))
    ours = [each for each in seen if "Function" in each]
    assert ours == ["SyncBatchNormFunctionBackward", "LayerNormFunctionBackward"] * 2


@pytest.mark.parametrize("name", BOTH)
def test_plan_is_found_whichever_gpu_is_current(name, monkeypatch):
    with recording(name):
        (model := torch.nn.Sequential(*layers()))(x := random(4, 8))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        monkeypatch.setattr(route, "_new_call", pytest.fail)
        assert model(x).requires_grad


def test_steady_call_in_python_passes_through_few_files():
    """With a stand-in for the driver, and for the NCCL exchange, which are three more."""
    files, norm, x = set(), syncnorm.SyncBatchNorm(8), random(4, 8).requires_grad_()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with recording("python") as driver:
            norm.process_group = dist.group.WORLD
            job_of(dist.group.WORLD).exchanges[False, -1] = RecordingExchange(driver, False)
            for _ in range(2):
                norm(x).backward(x.detach())
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            norm(x).backward(x.detach())
    finally:
        sys.setprofile(None), dist.destroy_process_group()
    ours = {
        Path(name).stem for name in files if Path(syncnorm.__file__).parent in Path(name).parents
    }
    assert ours == {"forward", "binding", "route", "routing", "gate", "autograd", "interpreter"}

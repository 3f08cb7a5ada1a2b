"""What only a GPU can show: streams, threads, graphs, huge tensors, and which kernels run."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
import torch.nn.functional as F
from batch_norm_case import check, compare, expect, make_layer
from oracle import assert_close, channels_last, random
from recording_driver import interpreter
from torch import nn
from torch.profiler import ProfilerActivity, profile

import syncnorm
from syncnorm.functional import dropout_residual_layer_norm

pytestmark = pytest.mark.cuda


def kernels_of(run):
    run()
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        run()
        torch.cuda.synchronize()
    return [e.name for e in recorded.events() if e.device_type == torch.autograd.DeviceType.CUDA]


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planes", "columns"])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_two_launches_a_direction_and_nothing_else(layout, activation):
    x, residual, grad = (
        layout(t).requires_grad_() for t in random(3, 8, 32, 40, 40, device="cuda")
    )
    layer = make_layer(32, "cuda", momentum=None)
    leaves = [x, residual, *layer.parameters()]
    names = kernels_of(
        lambda: torch.autograd.grad(
            layer(x, residual=residual, activation=activation), leaves, grad
        )
    )
    walk = "planes" if layout is torch.clone else "columns"
    steps = "local_stats", "affine", "backward_stats", "backward_data"
    assert names == [f"syncnorm_{step}_{walk}" for step in steps]


def test_layer_norm_under_no_grad_allocates_only_its_output():
    layer = syncnorm.FusedDropoutResidualLayerNorm(1024, p=0.1, device="cuda")
    x = random(512, 1024, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        layer(x, x)
    assert torch.cuda.max_memory_allocated() - before <= x.nbytes + 512  # And the seed.


def test_work_goes_to_the_current_stream():
    layer, source = make_layer(16, "cuda"), random(8, 16, 30, 30, device="cuda")
    exact, grads = expect(layer, [source])
    check(make_layer(16, "cuda"), [source])
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A launch on any other stream would see the zeros.
        output = layer(x.copy_(source).requires_grad_())
        output.backward(grads[0])
        compare(layer, exact, 0, x, output)


STREAMS = {
    "own": lambda: torch.cuda.Stream(),
    "shared": lambda: None,
    "per-thread": lambda: torch.cuda.ExternalStream(2),
}


@pytest.mark.parametrize("needs_grad", [True, False])
@pytest.mark.parametrize("streams", STREAMS)
def test_threads_do_not_disturb_each_other(streams, needs_grad):
    inputs = [channels_last(random(16, 64, 20, 20, device="cuda", mean=n)) for n in range(4)]
    layers = [make_layer(64, "cuda") for _ in inputs]
    exact = [expect(layer, [x])[0].output[0] for layer, x in zip(layers, inputs, strict=True)]
    start = threading.Barrier(len(inputs))
    torch.cuda.synchronize()

    def work(layer, x):
        start.wait()
        with torch.cuda.stream(STREAMS[streams]()), torch.set_grad_enabled(needs_grad):
            return [layer(x) for _ in range(50)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(work, layers, inputs))
    torch.cuda.synchronize()
    for outputs, wanted in zip(results, exact, strict=True):
        assert_close(torch.stack(outputs), wanted.expand(50, *wanted.shape))


def test_first_use_of_a_kernel_on_a_new_thread():
    """Each second call needs another entry of a program that this thread has loaded."""
    x = random(4, 16, 32, 32, device="cuda", dtype=torch.float64)
    layer = make_layer(16, "cuda", torch.float64, eps=0.123).eval()
    rows = random(3, 12288, device="cuda").requires_grad_()
    exact, _ = expect(layer, [x], activation="mish")
    other = channels_last(x)
    syncnorm._engine.plan.cache.clear()
    layer(x, activation="mish"), dropout_residual_layer_norm(rows)
    syncnorm._batch_norm.cuda.launches._kernel.cache_clear()
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(layer, other, activation="mish").result(), exact.output[0])
    narrower = rows[:, :12280].contiguous()
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(dropout_residual_layer_norm, narrower).result()
    assert_close(output, oracle.layer_norm(narrower.double(), *[None] * 4)[0])


def test_graphs_that_are_freed_give_their_memory_back(monkeypatch):
    from syncnorm._cuda import workspace

    layer, x = make_layer(64, "cuda"), random(40_000, 64, device="cuda")
    exact, pieces, new_piece = expect(layer, [x])[0], [], workspace.Workspace._new_piece
    layer(x)
    monkeypatch.setattr(
        workspace.Workspace, "_new_piece", lambda w: pieces.append(w) or new_piece(w)
    )
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        for _ in range(600):  # A piece serves 256 graphs at a time.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            output = layer(layer(x) * 0 + x)
            graph.capture_end()
            graph.replay()
            assert_close(output, exact.output[0])
            del graph
    assert len(pieces) <= 1
    torch.cuda.empty_cache()


def test_tensor_on_another_device_than_the_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = random(8, 16, 30, device="cuda:1")
    with torch.cuda.device(0):
        check(make_layer(16, "cuda:1"), [x])
        assert_close(dropout_residual_layer_norm(x), oracle.layer_norm(x.double(), *[None] * 4)[0])


def test_python_makes_the_inputs_device_current(monkeypatch):
    """The path of the test above, as far as one GPU can take it. C++ has torch's own guard."""
    entered, enter = [], torch.cuda.device.__enter__
    layer, x = make_layer(16, "cuda").eval(), random(8, 16, 30, device="cuda")
    exact, _ = expect(layer, [x])
    with interpreter("python"), monkeypatch.context() as patch:
        layer(x)
        patch.setattr(torch.cuda, "current_device", lambda: 1)
        patch.setattr(torch.cuda.device, "__enter__", lambda s: (entered.append(s.idx), enter(s)))
        output = layer(x)
    assert entered == [0]
    assert_close(output, exact.output[0])


def test_graphs_from_one_stream_replay_side_by_side():
    inputs = [random(40_000, 64, device="cuda", mean=n) for n in range(2)]
    graphs, outputs, layers = [], [], [make_layer(64, "cuda", momentum=None) for _ in inputs]
    for layer, x in zip(layers, inputs, strict=True):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            outputs.append(layer(x))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(100):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for layer, x, output in zip(layers, inputs, outputs, strict=True):
        exact = oracle.batch_norm([x], [x], layer.weight, layer.bias, momentum=1.0)
        assert_close(output, exact.output[0])
        assert_close(layer.running_var, exact.running_var)
        assert layer.num_batches_tracked == 100


@pytest.mark.parametrize("how", ["make_graphed_callables", "reduce-overhead"])
def test_replays_update_statistics_and_draw_new_masks(how):
    norm = syncnorm.SyncBatchNorm(64)
    model = nn.Sequential(
        norm, syncnorm.FusedDropoutResidualLayerNorm(64, p=0.5, prenorm=True)
    ).cuda()
    x = random(4000, 64, device="cuda").requires_grad_()
    if how == "reduce-overhead":
        model = torch.compile(model, fullgraph=True, mode=how)
    else:
        model = torch.cuda.make_graphed_callables(model, (x,))
    masks, before = [], int(norm.num_batches_tracked)
    for _ in range(5):
        x.grad = None
        model.zero_grad()
        output, z = model(x)
        masks.append(z != 0)
        (output * x.detach()).sum().backward()
        leaf = oracle.wide(x)
        normalised = torch.batch_norm(leaf, None, None, None, None, True, 0.0, 1e-5, False)
        (
            oracle.layer_norm(normalised, *[None] * 4, masks[-1], 2.0)[0] * x.detach()
        ).sum().backward()
        assert_close(x.grad, leaf.grad)
    assert norm.num_batches_tracked == before + 5
    assert 0.45 < (masks[-1] != masks[-2]).float().mean() < 0.55
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.fixture
def much_memory():
    """It is given back afterwards, as other processes' tests share the GPU."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of GPU memory")
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(8, 5, 10_007), (5000, 72), (64, 64, 49)], ids=str)
@pytest.mark.xdist_group("much memory")
def test_batch_norm_beyond_2_to_the_31_elements(much_memory, shape):
    """Copies of one batch have its statistics, so the oracle needs only that one."""
    part, residual = random(2, *shape, device="cuda", dtype=torch.bfloat16)
    layer, copies = make_layer(shape[1], "cuda"), 2**31 // part.numel() + 2
    exact, grads = expect(layer, [part], residuals=[residual], activation="relu")
    x, residual, grad = (t.repeat(copies, *[1] * (t.dim() - 1)) for t in (part, residual, grads[0]))
    output = layer(x.requires_grad_(), residual=residual, activation="relu")
    output.backward(grad)
    for rows in (slice(len(part)), slice(-len(part), None)):
        assert_close(output[rows], exact.output[0])
        assert_close(x.grad[rows], exact.grad_input[0])
    assert_close(layer.weight.grad, exact.grad_weight[0] * copies, dtype=torch.bfloat16)


@pytest.mark.xdist_group("much memory")
def test_layer_norm_beyond_2_to_the_31_elements(much_memory):
    part, grad = random(2, 64, 1024, device="cuda", dtype=torch.bfloat16)
    weight, copies = random(1024, device="cuda").requires_grad_(), 2**31 // part.numel() + 2
    x = part.repeat(copies, 1).requires_grad_()
    output = dropout_residual_layer_norm(x, None, weight)
    output.backward(grad.repeat(copies, 1))
    leaves = oracle.wide(part), oracle.wide(weight)
    exact, _ = oracle.layer_norm(leaves[0], None, leaves[1], None, None)
    exact.backward(grad.double())
    assert_close(output[-64:], exact)
    assert_close(x.grad[-64:], leaves[0].grad)
    assert_close(weight.grad, leaves[1].grad * copies, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "shape",
    [(64, 256, 28, 28), (2, 32, 16, 64, 64), (16, 65, 100, 100), (64, 2048, 7, 7), (8192, 1001)],
    ids=str,
)
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["nchw", "nhwc"])
def test_tensors_that_fill_the_gpu(shape, layout):
    x, residual, grad = (layout(t) for t in torch.randn(3, *shape, device="cuda") + 0.5)
    check(make_layer(shape[1], "cuda"), [x], grads=[grad], residuals=[residual], activation="relu")


@pytest.mark.parametrize("rows", [64, 40_000])
def test_kernels_that_start_early_wait_for_their_input(rows):
    """Back to back, with nothing between them, and on memory that the ones before have used."""
    norms = [make_layer(64, "cuda", torch.float64, track_running_stats=False) for _ in range(6)]
    x, grad = random(2, rows, 64, device="cuda", dtype=torch.float64)

    def chain(batch_norm, layer_norm):
        output = leaf = x.clone().requires_grad_()
        for norm in norms:
            output = layer_norm(batch_norm(norm, output))
        return output.detach(), *torch.autograd.grad(output, leaf, grad)

    def ours():
        return chain(nn.Module.__call__, dropout_residual_layer_norm)

    def check_results(results):
        exact = chain(
            lambda norm, t: F.batch_norm(t, None, None, norm.weight, norm.bias, True),
            lambda t: F.layer_norm(t, (64,)),
        )
        for result, wanted in zip(results, exact, strict=True):
            assert_close(result, wanted)

    ours()
    x.normal_()
    torch.cuda._sleep(10**8)  # The host gets ahead.
    check_results(ours())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = ours()
    for _ in range(3):
        x.normal_()
        graph.replay()
        check_results(results)

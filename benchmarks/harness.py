"""What the benchmarks share: the job, the clocks, the checks and the report."""

import argparse
import gc
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm as StockFunction

# No timing may depend on when a build ends. syncnorm reads this as it is imported, after this.
os.environ.setdefault("SYNCNORM_NATIVE", "1")

Call = Callable[[], Any]

# The largest relative error, in norm, that a result may have before it is timed.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}
_WARM_UP = 3  # Rounds.
STEPS_BEFORE_CAPTURE = 11  # DDP records timings, which cannot be captured, in its first ten.
_FRAMES_IN_A_CHUNK = 120  # Of `host_seconds`, in CPython's 16 KiB.


class Stock(nn.SyncBatchNorm):
    """torch's synchronising path, which the module itself skips when there is one rank."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        state = self.weight, self.bias, self.running_mean, self.running_var, self.eps, self.momentum
        return StockFunction.apply(input, *state, dist.group.WORLD, dist.get_world_size())


def make_stock(layer: nn.Module) -> None:
    """In place. timm's layers keep the activation that they own."""
    layer.__class__ = _StockWithActivation if hasattr(layer, "act") else Stock


class _StockWithActivation(Stock):
    act: nn.Module
    drop: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(input)))


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--json", type=Path, help="write the results and versions here")
    result.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    result.add_argument(
        "--jobs", type=int, default=0, help="processes that compile the peers first"
    )
    result.add_argument("--compile-part", type=int, help=argparse.SUPPRESS)
    return result


def start(options: argparse.Namespace, cases: Sequence[Any] = (), compile_case: Any = None) -> None:
    """Joins the job. With --jobs, other processes fill torch.compile's cache before."""
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU")
    is_helper = options.compile_part is not None
    if (
        cases
        and options.jobs
        and not is_helper
        and not options.no_compile
        and "RANK" not in os.environ
    ):
        # The helpers share the GPU, so their choices of configuration must not be kept.
        variables = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, *sys.argv, "--compile-part"]
        helpers = [subprocess.Popen([*command, str(i)], env=variables) for i in range(options.jobs)]
        if any([helper.wait() for helper in helpers]):
            sys.exit("a process that compiled the peers has failed")
    join()
    if is_helper:
        for case in cases[options.compile_part :: options.jobs]:
            compile_case(case)
        dist.destroy_process_group()
        sys.exit(0)
    say(describe_machine())
    say(f"{processor()}, SYNCNORM_NATIVE={os.environ['SYNCNORM_NATIVE']}")


def join() -> None:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if "RANK" in os.environ:
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(dist.get_rank())
    from torch._inductor import config

    config.autotune_local_cache = False


def describe_machine() -> str:
    ranks = dist.get_world_size()
    note = "one rank: communication is excluded" if ranks == 1 else f"{ranks} ranks"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {note}"


def processor() -> str:
    """A virtual machine may give a vague name, so the family and the model come with it."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {name.strip(): value for name, _, value in (line.partition(": ") for line in lines)}
    name, family, model = (facts.get(key, "?") for key in ("model name", "cpu family", "model"))
    return f"{name} (family {family}, model {model})"


def finish(options: argparse.Namespace, results: dict[str, Any]) -> None:
    if options.json and dist.get_rank() == 0:
        names = ("torch", "triton", "cupy")
        setup = {
            "gpu": torch.cuda.get_device_name(),
            "cpu": processor(),
            "native": os.environ["SYNCNORM_NATIVE"],
            "ranks": dist.get_world_size(),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "nccl": torch.cuda.nccl.version(),
            **{d.name: d.version for d in metadata.distributions() if d.name.startswith(names)},
        }
        options.json.write_text(json.dumps({"setup": setup, **results}, indent=1))
    gc.collect()  # A graph that holds a collective must go before its group.
    dist.destroy_process_group()


def say(line: str = "") -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def row(label: str, cells: Sequence[Any], width: int = 40) -> None:
    texts = [f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    say(f"{label:{width}}" + "".join(f"{text:>15}" for text in texts))


def check(
    name: str, results: Sequence[Tensor], exact: Sequence[Tensor], dtype: torch.dtype
) -> None:
    for index, (result, wanted) in enumerate(zip(results, exact, strict=True)):
        error = float(((result - wanted).norm() / wanted.norm()).detach())
        if not error <= _TOLERANCES[dtype]:
            wrong(f"{name}: result {index} is off by {error:.1e}")


def wrong(message: str) -> None:
    """A wrong result of ours ends the run. One of torch's own batch norms is only reported: in 16
    bits and NCHW, their sums over millions of elements can overflow or drift."""
    if not message.startswith(("stock", "local")):
        raise ArithmeticError(message)
    say(f"WRONG: {message}")


def copies(tensor_bytes: int) -> int:
    """How many sets of inputs to rotate, so that none is still in L2 when its turn comes."""
    l2 = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(32, max(2, -(-2 * l2 // tensor_bytes)))


def gpu_time(calls: Sequence[Call], replays: int = 9) -> float:
    """Microseconds per call: the median over replays of a CUDA graph of all of them."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in [*calls[:2], *calls[:1]]:
            call()
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        for call in calls:
            call()
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        graph.replay()
        for event in events:
            graph.replay()
            event.record()
    stream.synchronize()
    times = [before.elapsed_time(after) for before, after in itertools.pairwise(events)]
    graph.reset()
    torch.cuda.empty_cache()
    return 1000 * statistics.median(times) / len(calls)


def graph_of(call: Call, pool: Any = None) -> Call:
    """Captured on the current stream, which must not be the default one."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        call()
    return graph.replay


def host_seconds(call: Call, depth: int) -> float:
    """The time until `call` returns, when it is made `depth` frames further down the stack."""
    if depth:
        return host_seconds(call, depth - 1)
    begin = time.perf_counter()
    call()
    return time.perf_counter() - begin


def interleaved(
    calls: Mapping[str, Call], rounds: int, before: Call, after: Call
) -> dict[str, float]:
    """Median microseconds for each call and `after`. The calls are interleaved, since host timings
    drift, and shuffled, since each is slowed by what the one before left in the caches.

    Each round has a depth of its own. Where a loop's calls cross the end of a chunk of its frame
    stack, CPython maps and unmaps memory for each, and which code that hits depends on the depth.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    generator = random.Random(0)  # Every rank must take the same order.
    for depth in [0] * _WARM_UP + generator.choices(range(_FRAMES_IN_A_CHUNK), k=rounds):
        for name, call in generator.sample(list(calls.items()), len(calls)):
            before()
            times[name].append(host_seconds(call, depth) + host_seconds(after, 0))
    return {name: 1e6 * statistics.median(values[_WARM_UP:]) for name, values in times.items()}


def wall_times(calls: Mapping[str, Call], rounds: int = 40) -> dict[str, float]:
    """Median microseconds until the GPU has finished each call."""
    return interleaved(calls, rounds, torch.cuda.synchronize, torch.cuda.synchronize)


def bandwidth() -> float:
    """Bytes per microsecond that an elementwise kernel reads and writes on a 1 GiB tensor."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    result = 2 * source.nbytes / gpu_time([lambda: torch.neg(source, out=target)] * 2)
    say(f"bandwidth: {result / 1e6:.2f} TB/s")
    return result


def summarise(label: str, ratios: Sequence[float]) -> None:
    if ratios:
        mean = statistics.geometric_mean(ratios)
        say(
            f"{label}: {mean:.2f}x by geometric mean, from {min(ratios):.2f}x to {max(ratios):.2f}x"
        )


def in_fresh_process(arguments: Sequence[str], runs: int) -> list[list[float]]:
    """Runs this script again, alone, on a kernel cache that starts empty. It ends with a line of
    numbers."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {k: v for k, v in os.environ.items() if k != "RANK"} | {
            "SYNCNORM_CACHE_DIR": cache
        }
        command = [sys.executable, sys.argv[0], *arguments]
        outputs = [subprocess.check_output(command, env=variables, text=True) for _ in range(runs)]
    return [[*map(float, output.splitlines()[-1].split())] for output in outputs]


def draw(
    path: Path, labels: Sequence[str], series: Mapping[str, Sequence[float]], title: str, unit: str
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(series)
    colours = {"stock": "C3", "local": "0.65", "syncnorm": "C0"}
    for index, (name, values) in enumerate(series.items()):
        places = [place + width * (index - (len(series) - 1) / 2) for place in range(len(labels))]
        bars = axes.bar(places, values, width, label=name, color=colours.get(name, "C9"))
        axes.bar_label(bars, fmt="%.1f", fontsize=8, rotation=90, padding=2)
    axes.set_xticks(range(len(labels)), labels, fontsize=9)
    axes.set(title=title, ylabel=unit)
    axes.margins(y=0.15)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)

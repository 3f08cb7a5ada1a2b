"""Whole training steps, with DDP and SGD, eagerly and as a CUDA graph, beside their peers.

    python benchmarks/steps.py
    torchrun --nproc-per-node 8 benchmarks/steps.py

Alone, the all-reduces go to a group of one, so the times exclude communication.
"""

import argparse
import copy
import gc
import itertools
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # As torch asks for capture.

import harness
import kernel_times
import torch
import torch.distributed as dist
from jobs import JOBS, labels_for, loss_of, outputs_of
from model import variant_of
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

TYPES, LAYOUTS = ("float32", "float16", "bfloat16"), ("channels-first", "channels-last")
# By column: the model's variant. The last two are under torch.compile.
COLUMNS = {
    "local": "local",
    "SyncBatchNorm": "stock",
    "plain": "syncnorm",
    "fused": "syncnorm fused",
    "compiled local": "local",
    "compiled fused": "syncnorm fused",
}
Times = dict[str, dict[str, float]]  # Microseconds, by mode and column.


class Case(NamedTuple):
    job: str
    type: str
    layout: str

    def __str__(self) -> str:
        return ", ".join(self)


class Step:
    """It waits for nothing, so that a graph can hold it: the optimiser applies the loss scale."""

    def __init__(self, net: nn.Module, is_compiled: bool, case: Case, *batch: Any) -> None:
        self.net, self.batch, self.dtype = net, batch, getattr(torch, case.type)
        forward: Any = torch.compile(net, dynamic=False) if is_compiled else net
        self.model = DistributedDataParallel(forward)
        self.optimizer = torch.optim.SGD(net.parameters(), 1e-4, 0.9, fused=True)
        self.scaler = torch.GradScaler(init_scale=256, enabled=self.dtype == torch.float16)

    def __call__(self) -> None:
        images, labels = self.batch
        self.optimizer.zero_grad()
        with torch.autocast("cuda", self.dtype, self.dtype != torch.float32, cache_enabled=False):
            loss = loss_of(self.model(images), labels)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def is_finite(self) -> bool:
        return bool(torch.stack([each.isfinite().all() for each in self.net.parameters()]).all())


def check(original: nn.Module, images: Tensor) -> None:
    """In float64, where rounding does not hide a fault. Every rank has the same images."""
    x, results = images[:2, ..., :64, :64].double(), {}
    dist.broadcast(x := x.clone(), 0)
    for variant in ("local", "syncnorm"):
        net = variant_of(copy.deepcopy(original).double(), variant)
        torch.manual_seed(2)
        outputs = outputs_of(net(x))
        loss = torch.stack([each.square().sum() for each in outputs]).sum()
        results[variant] = [*outputs, *torch.autograd.grad(loss, next(net.parameters()))]
    harness.check("syncnorm", results["syncnorm"], results["local"], torch.float32)


def prepare(case: Case, options: argparse.Namespace) -> dict[str, Step]:
    """Steps that have been compiled, captured and warmed up."""
    job = JOBS[case.job]
    last = torch.channels_last if len(job.shape) == 4 else torch.channels_last_3d
    layout = last if case.layout == "channels-last" else torch.contiguous_format
    torch.manual_seed(0)
    original = job.make().to("cuda", memory_format=layout)  # type: ignore[call-overload]
    torch.manual_seed(1 + dist.get_rank())
    images = torch.randn(job.shape, device="cuda").contiguous(memory_format=layout)
    check(original, images)
    with torch.no_grad():
        labels = labels_for(original(images))
    is_compiled = any({*kind.split(",")} <= {*case} for kind in options.compile or [case.job])
    steps = {}
    for column, variant in [*COLUMNS.items()][: 6 if is_compiled and not options.no_compile else 4]:
        net = variant_of(copy.deepcopy(original), variant)
        steps[column] = Step(net, column.startswith("compiled"), case, images, labels)
        steps[column](), steps[column]()  # type: ignore[func-returns-value]
        torch.cuda.empty_cache()
    return steps


def measure(case: Case, steps: dict[str, Step], options: argparse.Namespace) -> Times:
    times = {"eager": harness.wall_times(steps, max(options.rounds, harness.STEPS_BEFORE_CAPTURE))}
    torch.cuda.empty_cache()
    pool = torch.cuda.graph_pool_handle()  # No step leaves anything in it that a later one reads.
    graphs = {column: harness.graph_of(step, pool) for column, step in steps.items()}
    times["graph"] = harness.wall_times(graphs, 1 + options.rounds // 4)
    for column, step in steps.items():
        if not step.is_finite():
            harness.wrong(f"{COLUMNS[column]}: {case} has trained to NaN")
    if options.profile:
        times |= {f"{c} kernels": kernel_times.by_kind(graphs[c]) for c in [*graphs][2:]}
        needed = kernel_times.bytes_needed(steps["fused"], steps["local"])
        times["fused kernels"][kernel_times.NEEDED] = needed / harness.bandwidth()
    return times


def run(case: Case, options: argparse.Namespace, ready: Any = None, turn: Any = None) -> Times:
    with torch.cuda.stream(torch.cuda.Stream()):  # DDP must be built and captured on a side one.
        try:
            steps = prepare(case, options)
        finally:
            ready and ready.wait()
        turn and turn.wait()
        times = measure(case, steps, options)
        del steps
        torch.compiler.reset(), gc.collect(), torch.cuda.empty_cache()  # type: ignore[func-returns-value]
    return times


def run_in_helper(*arguments: Any) -> Times:
    harness.join()
    try:
        return run(*arguments)
    finally:
        dist.destroy_process_group()


def run_in_waves(cases: list[Case], options: argparse.Namespace) -> Any:
    """The cases of a wave are prepared together, and then timed in order while the rest sleep."""
    context = multiprocessing.get_context("spawn")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    for first in range(0, len(cases), options.jobs):
        wave = cases[first : first + options.jobs]
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            ready, turns = manager.Barrier(len(wave)), [manager.Event() for _ in wave]
            futures = [
                pool.submit(run_in_helper, case, options, ready, turn)
                for case, turn in zip(wave, turns, strict=True)
            ]
            try:
                for turn, future in zip(turns, futures, strict=True):
                    turn.set()
                    yield future.result()
            finally:  # After a failure, the pool still waits for the others.
                for turn in turns:
                    turn.set()


def ratios(times: dict[str, float]) -> dict[str, float]:
    return {column: times.get(column, math.nan) / times["local"] for column in [*COLUMNS][1:]}


def show(case: Case, times: Times) -> None:
    for mode in ("eager", "graph"):
        cells = (f"{each:.3f}x".replace("nanx", "") for each in ratios(times[mode]).values())
        harness.row(f"{case}, {mode}", [f"{times[mode]['local'] / 1000:.2f}", *cells], 48)
    for label in [*times][2:]:
        harness.say(f"  {label}, µs: {kernel_times.describe(times[label])}")


def draw(path: Path, results: dict[str, Times], title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.4 + 0.2 * len(results)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    styles = zip([*COLUMNS][1:], "xoo++", ("C3", "C9", "C0", "0.4", "C0"), strict=True)
    for (column, marker, colour), (axes, mode) in itertools.product(
        styles, zip(panels, ("eager", "graph"), strict=True)
    ):
        values = [ratios(times[mode])[column] for times in results.values()]
        axes.scatter(values, range(len(results)), color=colour, marker=marker, label=column)
    for axes, mode in zip(panels, ("eagerly", "as a CUDA graph"), strict=True):
        axes.axvline(1, color="0.6", linewidth=1)
        axes.set(title=mode, xlabel="a step's time over that with local batch norm", xlim=0)
        axes.grid(axis="y", color="0.92"), axes.set_axisbelow(True), axes.tick_params(labelsize=8)
    panels[0].set_yticks(range(len(results)), [*results])
    panels[0].set_ylim(len(results), -1)
    figure.suptitle(title, fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=100)


def parse() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--compile", nargs="+", help="only cases such as float16,channels-last")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--profile", action="store_true", help="show the time by kind of kernel")
    parser.add_argument("--chart", type=Path, default=Path("steps.png"))
    return parser.parse_args()


def main() -> None:
    options = parse()
    harness.start(options)
    product = itertools.product(options.layouts, options.types, options.models)
    cases, results = [Case(*reversed(each)) for each in product], {}
    is_alone = "RANK" not in os.environ
    found = (
        run_in_waves(cases, options)
        if options.jobs and is_alone
        else (run(case, options) for case in cases)
    )
    harness.row("over local", ["local, ms", *[*COLUMNS][1:]], 48)
    for case, times in zip(cases, found, strict=True):
        results[str(case)] = times
        show(case, times)
    if dist.get_rank() == 0:
        draw(options.chart, results, harness.describe_machine())
    harness.finish(options, results)


if __name__ == "__main__":
    main()

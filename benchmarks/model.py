"""A model's step, forward plus backward, in bfloat16 autocast and channels-last."""

import argparse
import copy
import functools
import time
from collections.abc import Callable
from math import nan
from pathlib import Path

import harness
import torch
import torch.distributed as dist
import torchvision
from torch import Tensor, nn

import syncnorm

BATCHES = ["64,224", "8,224", "2,800"]
VARIANTS = ["stock", "local", "syncnorm", "syncnorm fused"]


@functools.cache
def _original(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name in torchvision.models.list_models(torchvision.models):
        model = torchvision.models.get_model(name)
    else:
        import timm

        model = timm.create_model(name.removeprefix("timm/"))
    return model.to("cuda", memory_format=torch.channels_last)


def build(model_name: str, variant: str) -> nn.Module:
    return variant_of(copy.deepcopy(_original(model_name)), variant)


def variant_of(model: nn.Module, variant: str) -> nn.Module:
    """In place."""
    if variant == "stock":
        for layer in model.modules():
            if isinstance(layer, (nn.BatchNorm2d, nn.BatchNorm3d)):
                harness.make_stock(layer)
    elif variant != "local":  # With one rank, only a group that is passed is all-reduced over.
        group = dist.group.WORLD if dist.get_world_size() == 1 else None
        model = syncnorm.convert_sync_batchnorm(model, group)
    return syncnorm.fuse_activations(model) if variant == "syncnorm fused" else model


def images(batch: int, side: int) -> Tensor:
    return torch.randn(batch, 3, side, side, device="cuda").to(memory_format=torch.channels_last)


def stepper(model: nn.Module, x: Tensor, compiled: bool = False) -> Callable[[], None]:
    forward = torch.compile(model, dynamic=False) if compiled else model
    parameters = list(model.parameters())

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = forward(x).float().square().mean()
        loss.backward()
        for parameter in parameters:
            parameter.grad = None

    return step


def check(models: dict[str, nn.Module]) -> None:
    """In float64, where rounding does not hide a fault. Every rank has the same images."""
    torch.manual_seed(1)
    x, results = images(4, 64).double(), {}
    for name, model in models.items():
        wide = copy.deepcopy(model).double()
        torch.manual_seed(2)
        output = wide(x)
        results[name] = [
            output,
            *torch.autograd.grad(output.square().sum(), next(wide.parameters())),
        ]
    for name in models:
        harness.check(name, results[name], results["local"], torch.float32)


def peak_memory(model: nn.Module, step: Callable[[], None]) -> float:
    """Megabytes: the model, and the most that a step adds."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    return (held + torch.cuda.max_memory_allocated() - before) / 1e6


def first_step_extra(model: nn.Module, x: Tensor) -> float:
    """Seconds that the first step takes beyond the second."""
    step, times = stepper(model, x), []
    for _ in range(2):
        begin = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - begin)
    return times[0] - times[1]


def parse() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--model",
        default="resnet50",
        help="torchvision's name, or else timm's; timm/NAME picks timm",
    )
    parser.add_argument(
        "--batch", action="append", help="size and side, such as 64,224; repeatable"
    )
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--chart", type=Path, help="draw the step times here")
    parser.add_argument("--no-first-step", action="store_true", help="do not time the first step")
    parser.add_argument(
        "--first-step", action="store_true", help="time only this process's first step"
    )
    return parser.parse_args()


def main() -> None:
    options = parse()
    batches = [tuple(map(int, text.split(","))) for text in options.batch or BATCHES]
    variants = [name for name in VARIANTS if name in ("local", *options.variants)]
    make = functools.partial(build, options.model)
    torch._dynamo.config.recompile_limit = 64  # Stock's graph breaks compile once per layer shape.
    harness.start(options, variants, lambda name: stepper(make(name), images(*batches[0]), True)())
    if options.first_step:
        x = images(*batches[0])
        stepper(make("stock"), x)()  # Warms torch itself.
        extras = [first_step_extra(make(name), x) for name in VARIANTS[2:]]
        dist.destroy_process_group()
        print(*extras)
        return

    check({name: make(name) for name in variants})
    results: dict[str, dict[str, float]] = {}

    def report(label: str, values: dict[str, float], scale: float = 1e-3) -> None:
        results[label] = {name: value * scale for name, value in values.items()}
        harness.row(label, [f"{value:.2f}" for value in results[label].values()])

    harness.row(options.model, variants)
    for batch, side in batches:
        # A model of its own for each size, as in a job: a second size would be captured dynamic.
        x, size, models = images(batch, side), f"{batch} x {side}²", {n: make(n) for n in variants}
        steps = {name: stepper(model, x) for name, model in models.items()}
        report(f"{size}, eager, ms", harness.wall_times(steps, rounds=30))
        report(f"{size}, peak MB", {n: peak_memory(models[n], steps[n]) for n in variants}, 1)
        if VARIANTS[-1] in models:
            syncnorm.fuse_activations(models[VARIANTS[-1]], everywhere=True)
        report(f"{size}, graph, ms", {n: harness.gpu_time([steps[n]]) for n in variants})
    x, size = images(*batches[0]), "{} x {}²".format(*batches[0])
    if not options.no_compile:
        steps = {name: stepper(make(name), x, compiled=True) for name in variants}
        report(f"{size}, compiled, ms", harness.wall_times(steps, rounds=20))
        # Stock reads its counts on the host, unless it is captured eagerly.
        graphed = {n: nan if n == "stock" else harness.gpu_time([steps[n]]) for n in variants}
        report(f"{size}, compiled graph, ms", graphed)
    if not options.no_first_step and dist.get_rank() == 0:
        harness.row("", VARIANTS[2:])
        runs = harness.in_fresh_process(["--first-step", "--model", options.model], runs=2)
        for cache, times in zip(("empty", "warm"), runs, strict=True):
            report(
                f"first step, {cache} cache, extra s",
                dict(zip(VARIANTS[2:], times, strict=True)),
                1,
            )
    if options.chart and dist.get_rank() == 0:
        gpu, ranks = torch.cuda.get_device_name(), dist.get_world_size()
        draw(options.chart, results, f"{options.model} step, {gpu}, {ranks} rank(s)")
    harness.finish(options, results)


def draw(path: Path, results: dict[str, dict[str, float]], title: str) -> None:
    drawn = sorted(
        (label for label in results if label.endswith(", ms")), key=lambda k: "graph" in k
    )
    series = {name: [results[label][name] for label in drawn] for name in results[drawn[0]]}
    labels = [label.removesuffix(", ms").replace(", ", "\n") for label in drawn]
    harness.draw(path, labels, series, title, "ms")


if __name__ == "__main__":
    main()

"""A ResNet-50 step, forward plus backward, in bfloat16 autocast and channels-last."""

import copy
import functools
import time
from collections.abc import Callable
from pathlib import Path

import harness
import torch
import torch.distributed as dist
import torchvision
from torch import Tensor, nn

import syncnorm

BATCHES = [(64, 224), (8, 224), (2, 800)]
VARIANTS = ["stock", "local", "syncnorm", "syncnorm fused"]


@functools.cache
def _resnet() -> nn.Module:
    torch.manual_seed(0)
    return torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)


def build(name: str) -> nn.Module:
    model = copy.deepcopy(_resnet())
    if name == "stock":
        for module in nn.SyncBatchNorm.convert_sync_batchnorm(model).modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.__class__ = harness.Stock
    elif name != "local":
        model = syncnorm.convert_sync_batchnorm(model, dist.group.WORLD)
    return syncnorm.fuse_activations(model) if name == "syncnorm fused" else model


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


def first_step_extra() -> float:
    """Seconds that the first step takes beyond the second, once torch itself is warm."""
    x = images(*BATCHES[1])
    stepper(build("stock"), x)()
    step, times = stepper(build("syncnorm"), x), []
    for _ in range(2):
        begin = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - begin)
    return times[0] - times[1]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--chart", type=Path, help="draw the step times here")
    parser.add_argument(
        "--first-step", action="store_true", help="time only this process's first step"
    )
    options = parser.parse_args()
    torch._dynamo.config.recompile_limit = 64  # Stock's graph breaks compile once per layer shape.
    harness.start(options, VARIANTS, lambda name: stepper(build(name), images(*BATCHES[0]), True)())
    if options.first_step:
        extra = first_step_extra()
        dist.destroy_process_group()
        print(extra)
        return

    models = {name: build(name) for name in VARIANTS}
    check(models)
    results: dict[str, dict[str, float]] = {}

    def report(label: str, values: dict[str, float], scale: float = 1e-3) -> None:
        results[label] = {name: value * scale for name, value in values.items()}
        harness.row(label, [f"{value:.2f}" for value in results[label].values()])

    harness.row("", VARIANTS)
    for batch, side in BATCHES:
        x, size = images(batch, side), f"{batch} x {side}²"
        steps = {name: stepper(model, x) for name, model in models.items()}
        report(f"{size}, eager, ms", harness.wall_times(steps, rounds=30))
        report(f"{size}, peak MB", {n: peak_memory(models[n], steps[n]) for n in VARIANTS}, 1)
        report(f"{size}, graph, ms", {n: harness.gpu_time([steps[n]]) for n in VARIANTS})
    if not options.no_compile:
        x = images(*BATCHES[0])
        steps = {name: stepper(build(name), x, compiled=True) for name in VARIANTS}
        report(
            f"{BATCHES[0][0]} x {BATCHES[0][1]}², compiled, ms",
            harness.wall_times(steps, rounds=20),
        )
    if dist.get_rank() == 0:
        cold, warm = harness.in_fresh_process(["--first-step"], runs=2)
        results["first step, extra s"] = {"cold cache": cold, "warm cache": warm}
        harness.say(
            f"first step: {cold:.2f} s extra with a cold cache, {warm:.2f} s with a warm one"
        )
        if options.chart:
            drawn = sorted(
                (label for label in results if label.endswith("ms")),
                key=lambda label: "eager" not in label,
            )
            series = {name: [results[label][name] for label in drawn] for name in VARIANTS}
            labels = [label.removesuffix(", ms").replace(", ", "\n") for label in drawn]
            title = (
                f"ResNet-50 step, {torch.cuda.get_device_name()}, {dist.get_world_size()} rank(s)"
            )
            harness.draw(options.chart, labels, series, title, "ms")
    harness.finish(options, results)


if __name__ == "__main__":
    main()

"""Eager steps that wait for the host, over the same steps with torch's unsynchronised layers.

It times the interpreter that SYNCNORM_NATIVE picks. Under torchrun it times a DDP step instead.
"""

import copy
import itertools
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import harness
import torch
import torch.distributed as dist
from model import build, check, images, stepper
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from syncnorm._distributed.binding import binding_of

VARIANTS = "local", "syncnorm", "syncnorm fused"
Rows = Iterator[tuple[str, dict[str, float]]]


def resnets(variants: Sequence[str] = VARIANTS) -> dict[str, nn.Module]:
    return {name: build("resnet50", name) for name in variants}


def batches() -> Rows:
    for batch in (2, 8, 64, 256):
        steps = {name: stepper(model, images(batch, 224)) for name, model in resnets().items()}
        yield f"ResNet-50, batch {batch}", harness.wall_times(steps, 60 if batch < 256 else 8)


def compiled() -> Rows:
    steps = {name: stepper(model, images(64, 224), True) for name, model in resnets().items()}
    yield "ResNet-50, batch 64, compiled", harness.wall_times(steps, 30)


def in_turn(model: nn.Module, inputs: Sequence[Any]) -> harness.Call:
    steps = itertools.cycle([stepper(model, each) for each in inputs])
    return lambda: next(steps)()


class PointNetwork(nn.Module):
    """As in a sparse U-Net, each level has a number of points of its own, and four layers."""

    WIDTHS = 32, 64, 128, 256

    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(
                *(m for _ in range(4) for m in (nn.Linear(c, c), nn.BatchNorm1d(c), nn.ReLU()))
            )
            for c in self.WIDTHS
        )

    def forward(self, points: Sequence[Tensor]) -> Tensor:
        return torch.stack([level(x).mean() for level, x in zip(self.levels, points, strict=True)])


def new_rows() -> Rows:
    local, rounds = PointNetwork().cuda(), 300
    ours = syncnorm.convert_sync_batchnorm(copy.deepcopy(local), dist.group.WORLD)
    pools = [torch.randn(40_000 >> level, c, device="cuda") for level, c in enumerate(local.WIDTHS)]
    counts = random.Random(0).sample(range(20_000, 40_000, 8), 2 * (rounds + 4))
    inputs = [[pool[: count >> level] for level, pool in enumerate(pools)] for count in counts]
    # Sizes of its own for each, or the second would find cuBLAS warmed by the first.
    steps = {"local": in_turn(local, inputs[::2]), "syncnorm": in_turn(ours, inputs[1::2])}
    yield "(N, C), a new N at each step", harness.wall_times(steps, rounds)


def image_sizes() -> Rows:
    sides = [(128 + 8 * (n % 20), 128 + 12 * (n // 20)) for n in range(300)]
    inputs = [torch.randn(2, *side, 3, device="cuda").movedim(-1, 1) for side in sides]
    steps = {name: in_turn(model, inputs) for name, model in resnets(VARIANTS[:2]).items()}
    for step, _ in itertools.product(steps.values(), sides):
        step()
    yield "ResNet-50, 300 image sizes in turn", harness.wall_times(steps, 60)


def under_ddp(rounds: int = 17) -> Rows:
    """The time that the host takes to issue a step. Ranks that share a GPU show no more."""
    models = {name: DistributedDataParallel(model) for name, model in resnets().items()}
    steps = {name: stepper(model, images(8, 224)) for name, model in models.items()}

    def line_up() -> None:
        dist.barrier()
        torch.cuda.synchronize()

    medians = harness.interleaved(steps, rounds, before=line_up, after=lambda: None)
    yield "ResNet-50, batch 8, DDP, the host", medians


def patched() -> Rows:
    """What `-m syncnorm --convert` runs, plain and fused, each beside the same by conversion."""
    group, x = dist.new_group(), images(8, 224)  # Unlike the default one, it is all-reduced over.
    for fuses in (False, True):
        local, converted, plain = (build("resnet50", "local") for _ in range(3))
        syncnorm.convert_sync_batchnorm(converted, group)
        nets = {"local": local, "converted": converted}
        if fuses:
            syncnorm.fuse_activations(converted)
        models = {k: DistributedDataParallel(net, process_group=group) for k, net in nets.items()}
        syncnorm.patch(convert=True, fuse=fuses)
        models["--convert"] = DistributedDataParallel(plain, process_group=group)
        steps = {name: stepper(model, x) for name, model in models.items()}
        label = f"DDP, batch 8{', fused' * fuses}: converted; --convert"
        yield label, harness.wall_times(steps, 200)
        syncnorm.unpatch()


def tags() -> Rows:
    """What the check for mispaired layers costs: a layer without a name has no tag."""
    nets = resnets(VARIANTS[:2]) | {"unnamed": build("resnet50", "syncnorm")}
    for layer in nets["unnamed"].modules():
        binding_of(layer).name = None
    steps = {name: stepper(net, images(8, 224)) for name, net in nets.items()}
    yield "batch 8: with tags; without", harness.wall_times(steps, 80)
    yield "the same, GPU time", {name: harness.gpu_time([step], 49) for name, step in steps.items()}


PARTS: dict[str, Callable[[], Rows]] = {
    "batches": batches,
    "new-rows": new_rows,
    "image-sizes": image_sizes,
    "compiled": compiled,
    "patched": patched,
    "tags": tags,
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    options = parser.parse_args()
    os.environ["TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT"] = "0"  # Or cuDNN forgets the sizes.
    if "RANK" in os.environ:  # Or the host waits for room while ranks that share a GPU take turns.
        os.environ.setdefault("CUDA_SCALE_LAUNCH_QUEUES", "4x")
    harness.start(options, VARIANTS if "compiled" in options.parts else (), compile_one)
    check(resnets(VARIANTS[:2]))
    names = [name for name in options.parts if name != "compiled" or not options.no_compile]
    results = {}
    harness.row("", ["local, ms", "ours", "ours, fused"])
    for part in [under_ddp] if dist.get_world_size() > 1 else [PARTS[name] for name in names]:
        for label, times in part():
            results[label], (local, *ours) = times, times.values()
            harness.row(label, [local / 1000, *(f"{each / local:.3f}x" for each in ours)])
    harness.finish(options, results)


def compile_one(variant: str) -> None:
    stepper(build("resnet50", variant), images(64, 224), True)()


if __name__ == "__main__":
    main()

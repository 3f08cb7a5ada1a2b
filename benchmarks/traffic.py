"""A layer beside other traffic, on DDP's communicator and on its own. Run it under torchrun."""

import copy
import functools

import harness
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm

WIDTH, LAYERS, ROWS = 2560, 8, 32768


def convert(model: nn.Module) -> dict[str, nn.Module]:
    """A group that is passed is used as it is, so the second is as under SYNCNORM_GROUP=shared."""
    groups = {"own": None, "shared": dist.group.WORLD}
    return {k: syncnorm.convert_sync_batchnorm(copy.deepcopy(model), g) for k, g in groups.items()}


def layer_times() -> dict[str, dict[str, float]]:
    """Microseconds until a layer's forward has ended."""
    bucket, x = torch.zeros(50_000_000, device="cuda"), torch.randn(8, 256, device="cuda")

    def run(layer: nn.Module, is_busy: bool) -> float:
        dist.barrier()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        if is_busy:
            dist.all_reduce(bucket, async_op=True)
        layer(x)
        end.record()
        torch.cuda.synchronize()
        return 1000 * start.elapsed_time(end)

    layers = convert(nn.BatchNorm1d(256, device="cuda"))
    return {
        label: {k: sorted(run(layer, is_busy) for _ in range(15))[7] for k, layer in layers.items()}
        for label, is_busy in (("a layer alone", False), ("beside a 200 MB all-reduce", True))
    }


def step_times() -> dict[str, float]:
    parts = [(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()) for _ in range(LAYERS)]
    nets = convert(nn.Sequential(*(part for each in parts for part in each)).cuda())
    x = torch.randn(ROWS, WIDTH, device="cuda")

    def step(model: nn.Module) -> None:
        model.zero_grad()
        model(x).square().mean().backward()

    steps = {k: functools.partial(step, DistributedDataParallel(net)) for k, net in nets.items()}
    times = harness.wall_times(steps, rounds=7)
    gradients = [[p.grad for p in net.parameters()] for net in nets.values()]
    torch.testing.assert_close(gradients[0], gradients[1], rtol=0, atol=0)
    return times


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.start(options)
    if dist.get_world_size() == 1:
        raise SystemExit("this needs at least two ranks")
    results = layer_times() | {f"a DDP step of {LAYERS} wide layers": step_times()}
    harness.row("ms", ["own", "shared"])
    for label, times in results.items():
        harness.row(label, [time / 1000 for time in times.values()])
    harness.finish(options, results)


if __name__ == "__main__":
    main()

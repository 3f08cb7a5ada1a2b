"""Batch norm with a mask, forward plus backward: beside none, and beside gathering the valid rows.

Lengths are spread evenly, so half of all positions are padding. The peer is given the indices of
the valid rows, which a real job would have to wait for.
"""

import functools
from collections.abc import Callable

import harness
import torch
import torch.distributed as dist
from batch_norm import Case
from torch import Tensor, nn

import syncnorm

Forward = Callable[[Tensor], Tensor]


def gathering(layer: nn.Module, mask: Tensor) -> Forward:
    valid = mask.flatten().nonzero().squeeze(1)

    def forward(x: Tensor) -> Tensor:
        rows = x.transpose(1, 2).flatten(0, 1)
        output = torch.zeros_like(rows).index_copy_(0, valid, layer(rows.index_select(0, valid)))
        return output.unflatten(0, mask.shape).transpose(1, 2)

    return forward


def step(forward: Forward, grad: Tensor, x: Tensor) -> list[Tensor]:
    output = forward(x)
    return [output.detach(), *torch.autograd.grad(output, x, grad)]


def measure(case: Case) -> dict[str, float]:
    samples, channels, length = case.shape
    lengths = torch.linspace(1, length, samples, device="cuda")
    mask = torch.arange(length, device="cuda") < lengths[:, None]
    ours = syncnorm.SyncBatchNorm(channels, process_group=dist.group.WORLD).cuda()
    forwards: dict[str, Forward] = {
        "syncnorm": functools.partial(ours, mask=mask),
        "without a mask": ours,
        "stock, gathered": gathering(harness.Stock(channels).cuda(), mask),
    }
    sets = [case.tensors() for _ in range(harness.copies(case.bytes))]
    oracle = gathering(nn.BatchNorm1d(channels).cuda().double(), mask)
    exact = step(oracle, *(tensor.detach().double().requires_grad_() for tensor in sets[0]))
    for name in ("syncnorm", "stock, gathered"):
        harness.check(f"{name} on {case}", step(forwards[name], *sets[0]), exact, case.dtype)
    return {
        name: harness.gpu_time([functools.partial(step, forward, *each) for each in sets * 2])
        for name, forward in forwards.items()
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--shape", default="64,512,1000", help="samples, channels and length")
    options = parser.parse_args()
    harness.start(options)
    shape = tuple(map(int, options.shape.split(",")))
    cases = [Case(shape, channels_last, torch.bfloat16) for channels_last in (False, True)]
    results = {str(case): measure(case) for case in cases}
    harness.row("GPU us", list(results[str(cases[0])]))
    for label, times in results.items():
        harness.row(label, list(times.values()))
    harness.finish(options, results)


if __name__ == "__main__":
    main()

"""Verifies and times one exchange on the user's own machines, for `python -m syncnorm.check`."""

import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import UnavailableError
from .exchange import FORWARD
from .groups import CPU, Group
from .job import job_of

CHANNELS = 256
_WIDTHS = 3, 129, 513, 4097, 9001
_CALLS, _MOST_SECONDS = 1000, 2.0  # Verification ends with the first of the two.
_BATCH = 20


def run(group: Group, device: torch.device, name: str) -> tuple[float, int]:
    """The seconds that a call takes on the slowest rank, and the number of sums verified."""
    exchange = job_of(group).set_up(group, CPU if device.type == "cpu" else device.index, name)
    if _largest(group, device, exchange.name != name):
        raise UnavailableError(exchange.obstacle or "another rank cannot use it")
    verified = _verify(group, device, lambda sums: exchange.all_reduce_alone(sums, FORWARD, 0))
    sums, times = torch.zeros(2 * CHANNELS + 1, dtype=torch.float64, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(_BATCH):
            exchange.all_reduce(sums, FORWARD, 0)
        sums[0].item()
        times.append((time.perf_counter() - start) / _BATCH)
    return _largest(group, device, min(times)), verified


def best(times: Mapping[str, float]) -> str:
    """The default, unless another is clearly quicker."""
    return min(times, key=lambda name: times[name] * (0.9 if name == "nccl" else 1))


def _largest(group: Group, device: torch.device, value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return float(values)


def _verify(group: Group, device: torch.device, all_reduce: Callable[[Tensor], Tensor]) -> int:
    """With sums that are exact in float64, and that differ in each call, lane and half."""
    rank, ranks, start = group.rank(), group.size(), time.perf_counter()
    lanes = torch.arange(max(_WIDTHS), dtype=torch.float64, device=device) * (1 + 2**-20)
    wrong, calls, sums = torch.zeros((), dtype=torch.int64, device=device), 0, 0
    load, matrix = torch.Stream(device), lanes.new_ones(2048, 2048, dtype=torch.float16)
    while calls < _CALLS and _largest(group, device, time.perf_counter() - start) < _MOST_SECONDS:
        for _ in range(_BATCH):
            if device.type == "cuda" and (calls + rank) % 3 == 0:  # Each rank at other times.
                with load:
                    torch.mm(matrix, matrix)
            values = lanes[: _WIDTHS[calls % len(_WIDTHS)]] + calls
            wrong += (all_reduce(values * (rank + 1)) != values * (ranks * (ranks + 1) // 2)).sum()
            calls, sums = calls + 1, sums + len(values)
    if _largest(group, device, int(wrong)):
        raise ArithmeticError(f"{int(wrong)} of this rank's {sums} sums are wrong")
    return sums

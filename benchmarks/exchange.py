"""What one exchange costs, as far as one GPU can show it. No wire is crossed.

Alone, this times the peer kernel with ranks as streams of one process. Under torchrun, it times
the host's part of a call, for each exchange and for the two collectives of stock.
"""

import functools
import os
import statistics
import time

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Or two streams may share a queue.

import harness
import torch
import torch.distributed as dist

from syncnorm._distributed.exchange import FORWARD
from syncnorm._distributed.job import EXCHANGES, job_of

CALLS = 1000


def kernel_time(ranks: int, values: int) -> float:
    """Microseconds from one exchange to the next, in graphs that are replayed side by side."""
    from syncnorm._cuda.peer import Port

    ports = [Port(torch.cuda.current_device(), rank) for rank in range(ranks)]
    buffers = torch.zeros(ranks, values + 63 & ~63, dtype=torch.float64, device="cuda")
    pairs = [(torch.cuda.Stream(), torch.cuda.CUDAGraph()) for _ in ports]
    for port, sums, (stream, graph) in zip(ports, buffers, pairs, strict=True):
        port.connect([each.inbox for each in ports])
        port.status.limit, port.status.is_heard = 5 * 10**9, 1
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(CALLS):
                port.all_reduce(sums[:values], FORWARD, 0)
    times = []
    for _ in range(5):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for turn in range(3):  # The first turn waits for the host to launch the others.
            for stream, graph in pairs:
                with torch.cuda.stream(stream):
                    graph.replay()
            if turn != 1:
                events[turn // 2].record(pairs[0][0])
        torch.cuda.synchronize()
        times.append(500 * events[0].elapsed_time(events[1]) / CALLS)
    if any(port.status.fault for port in ports) or buffers.any():
        raise ArithmeticError("an exchange has failed")
    return statistics.median(times)


def host_times() -> dict[str, float]:
    """Microseconds to enqueue a call for 256 channels. The GPU is waited for in between."""
    group, sums = dist.group.WORLD, torch.zeros(513, dtype=torch.float64, device="cuda")
    assert group is not None
    calls: dict[str, harness.Call] = {}
    for name in EXCHANGES:
        exchange = job_of(group).set_up(group, sums.get_device(), name)
        if exchange.name == name:
            calls[name] = functools.partial(exchange.all_reduce, sums, FORWARD, 0)
    mine = sums.float()
    everyones = mine.repeat(group.size())
    calls["stock forward"] = lambda: dist.all_gather_into_tensor(everyones, mine)
    calls["stock backward"] = lambda: dist.all_reduce(mine)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            torch.cuda.synchronize()
            begin = time.perf_counter()
            for _ in range(20):
                call()
            times[name].append(1e6 * (time.perf_counter() - begin) / 20)
    torch.cuda.synchronize()
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.start(options)
    results: dict[str, dict[str, float]] = {}
    if dist.get_world_size() > 1:
        results["host us for a call"] = host_times()
    else:
        for values in (129, 4097):
            times = {f"{ranks} rank(s)": kernel_time(ranks, values) for ranks in (1, 2, 4, 8)}
            results[f"peer kernel us, {values} values"] = times
    for label, times in results.items():
        harness.row("", list(times))
        harness.row(label, list(times.values()))
    harness.finish(options, results)


if __name__ == "__main__":
    main()

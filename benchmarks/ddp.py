"""A whole DDP step with its optimiser, eager and as a CUDA graph, and what a link adds to it.

Under torchrun the ranks and their links are real:

    torchrun --nproc-per-node 8 benchmarks/ddp.py

Alone, the link is simulated: in the place of each layer's collective, a kernel of one block waits
a set time. DDP's own buckets then cross no link, and no rank is ever late.
"""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # As torch asks for capture.

import harness
import torch
import torch.distributed as dist
from harness import graph_of
from model import VARIANTS, build, check, images
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from syncnorm._distributed.nccl import NcclExchange

_WAIT = r"""
extern "C" __global__ void wait(const long long* nanoseconds) {
  const long long limit = min(*nanoseconds, 1000000ll);
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < limit);
}"""


class Link:
    """Its latency is in GPU memory, so that one graph serves for all."""

    def __init__(self) -> None:
        import cupy

        self._nanoseconds = torch.zeros(1, dtype=torch.int64, device="cuda")
        self._kernel, self._address = cupy.RawKernel(_WAIT, "wait"), self._nanoseconds.data_ptr()
        self._stream = cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream)
        self._own_time = time_in_graph(self.cross)

    def cross(self) -> None:
        self._kernel((1,), (1,), (self._address,), stream=self._stream)

    def set_latency(self, microseconds: float) -> float:
        """Returns what a crossing is then measured to take."""
        self._nanoseconds.fill_(int(1000 * max(microseconds - self._own_time, 0)))
        return time_in_graph(self.cross)

    @contextlib.contextmanager
    def in_place_of_collectives(self) -> Iterator[None]:
        """Stock's calls still pass through torch. Ours go from the C++ interpreter to Python for
        this launch, which costs the host about what NCCL's own would."""

        def ours(_: object, sums: Tensor, *__: object) -> Tensor:
            self.cross()
            return sums

        def then_cross(collective: Callable[..., Any]) -> Callable[..., Any]:
            def both(*args: Any, **kwargs: Any) -> Any:
                work = collective(*args, **kwargs)
                self.cross()
                return work

            return both

        names = "all_reduce", "all_gather_into_tensor", "all_gather_single"
        theirs = {name: then_cross(getattr(dist, name)) for name in names if hasattr(dist, name)}
        with (
            mock.patch.object(NcclExchange, "all_reduce", ours),
            mock.patch.dict(vars(dist), theirs),
        ):
            yield


def time_in_graph(call: harness.Call, calls: int = 500) -> float:
    """Microseconds of the GPU."""
    call()
    return harness.wall_times({"": graph_of(lambda: [call() for _ in range(calls)])}, 5)[""] / calls


def ddp_step(model_name: str, variant: str, x: Tensor) -> harness.Call:
    net = build(model_name, variant)
    model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 1e-4, 0.9)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def measure(options: argparse.Namespace, batch: str, link: Link | None) -> dict[str, Any]:
    x, results = images(*map(int, batch.split(","))), {}
    eager = {name: ddp_step(options.model, name, x) for name in VARIANTS}
    for step in [*eager.values()] * harness.STEPS_BEFORE_CAPTURE:
        step()
    graphs = {name: graph_of(step) for name, step in eager.items()}
    latencies: Sequence[float] = options.latencies if link else [0]
    for mode, steps in ("eager", eager), ("graph", graphs):
        for latency in latencies:
            label = f"{batch}, {mode}" + (f", {link.set_latency(latency):.0f} us" if link else "")
            results[label] = times = harness.wall_times(steps, options.rounds)
            others = [f"{t / times['local']:.3f}x" for name, t in times.items() if name != "local"]
            harness.row(label, [times["local"] / 1000, *others])
    return results


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch", nargs="+", default=["8,224", "64,224"], help="size and side")
    parser.add_argument("--latencies", nargs="+", type=float, default=[5, 15, 30, 50, 100, 150])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    harness.start(options)
    torch.cuda.set_stream(torch.cuda.Stream())  # DDP must be built and captured on a side stream.
    link = Link() if dist.get_world_size() == 1 else None
    results: dict[str, Any] = {}
    harness.say("the link is simulated" if link else "the ranks and their links are real")
    harness.row("", ["local, ms", *(name for name in VARIANTS if name != "local")])
    with link.in_place_of_collectives() if link else contextlib.nullcontext():
        check({name: build(options.model, name) for name in VARIANTS})
        for batch in options.batch:
            results |= measure(options, batch, link)
    harness.finish(options, results)


if __name__ == "__main__":
    main()

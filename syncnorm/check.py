"""`python -m syncnorm.check`, alone or under torchrun: does syncnorm work on these machines?

Reports each rank's setup, compiles the usual kernels into the cache, checks both modules against
float64 torch across the ranks, and verifies and times each exchange. Exits with 1 if anything is
wrong.
"""

import argparse
import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from importlib import metadata

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from . import FusedDropoutResidualLayerNorm, SyncBatchNorm, __version__
from ._distributed import binding, groups, routing, trial
from ._distributed.errors import UnavailableError
from ._distributed.job import EXCHANGES, job_of
from ._engine.native import loader
from ._settings import cache_folder

__all__: list[str] = []

# The largest error, as a share of the largest value: a few roundings of each type.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}
_CHANNELS = 24
_BUG = "The results are wrong on this setup. Please report it, with the lines above."
_COMPILER = (
    "Check that the CuPy build matches torch's CUDA version, and that the driver supports it."
)
_NETWORK = (
    "Check that every rank was started and that the nodes reach each other: set "
    "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME to the interface that they share, and run again with "
    "NCCL_DEBUG=INFO. Each rank needs a GPU of its own, or the recipe of launch/share_gpu.sh."
)


class _Check:
    def __init__(self, device_type: str, timeout: float) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.timeout = timedelta(seconds=timeout)
        self.device = torch.device(device_type)

    def say(self, line: str) -> None:
        sys.stdout.write(f"[rank {self.rank}] {line}\n")
        sys.stdout.flush()

    def stage(self, name: str, run: Callable[[], str], advice: str) -> None:
        try:
            self.say(f"ok      {name}: {run()}")
        except Exception as error:
            self.say(f"FAILED  {name}: {type(error).__name__}: {error}\n  {advice}")
            raise SystemExit(1) from error

    def setup(self) -> str:
        facts = [socket.gethostname(), f"syncnorm {__version__}", f"torch {torch.__version__}"]
        if self.device.type == "cpu":
            reason = "as asked" if torch.cuda.is_available() else "torch sees no GPU"
            return ", ".join([*facts, f"cpu ({reason})"])
        torch.cuda.set_device(
            int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
        )
        self.device = torch.device("cuda", torch.cuda.current_device())
        cupy = [
            f"{d.name} {d.version}" for d in metadata.distributions() if d.name.startswith("cupy")
        ]
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        gpu = f"{self.device} ({torch.cuda.get_device_name()})"
        return ", ".join([*facts, f"CUDA {torch.version.cuda}", f"NCCL {nccl}", *cupy, gpu])

    def interpreter(self) -> str:
        """A job does not wait for the build. This does, so that the next job finds it."""
        process, on_gpu = loader.process, self.device.type == "cuda"
        if process.mode == "1":
            process.get()
        elif process.mode == "auto":
            process.load(may_build=on_gpu)
        if process.module is not None:
            return "C++" if on_gpu else "C++ for GPUs; the CPU runs torch's own ops"
        cure = f". {loader.CURE}" if process.mode == "auto" else ""
        return f"Python, as there is no C++ one: {process.obstacle}{cure}"

    def warm_up(self) -> str:
        """Before there is a group, so that a rank that cannot compile makes no other wait."""
        start = time.perf_counter()
        for dtype in _TOLERANCES:
            x = torch.ones(4, _CHANNELS, device=self.device, dtype=dtype, requires_grad=True)
            layer = SyncBatchNorm(_CHANNELS, device=self.device)
            for activation, residual in ((None, None), ("relu", None), ("relu", x)):
                layer(x, activation=activation, residual=residual).sum().backward()
        if self.device.type == "cpu":
            return "none needed on the CPU"
        folder = cache_folder()
        note = "" if os.access(folder, os.W_OK) else " (not writable: set SYNCNORM_CACHE_DIR)"
        return f"ready in {time.perf_counter() - start:.1f} s, cache in {folder}{note}"

    def connect(self) -> str:
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        store = None if "RANK" in os.environ else dist.HashStore()
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.ranks, timeout=self.timeout
        )
        arrived = torch.ones(1, device=self.device)
        dist.all_reduce(arrived)
        return f"{backend}, {int(arrived)} rank(s)"

    def _random(self, seed: int, dtype: torch.dtype, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + 1
        return values.to(self.device, dtype)

    def _compare(
        self, dtype: torch.dtype, pairs: dict[str, tuple[Tensor | None, Tensor | None]]
    ) -> None:
        for name, (ours, exact) in pairs.items():
            assert ours is not None and exact is not None, f"{name} is missing"
            error = float((ours - exact).detach().abs().max() / exact.detach().abs().max())
            if not error <= _TOLERANCES[dtype]:
                raise ArithmeticError(
                    f"{name} in {dtype} is off by {error:.1e} of its largest value"
                )

    def batch_norm(self) -> str:
        sizes = [1 + rank % 3 for rank in range(self.ranks)]
        mine = slice(sum(sizes[: self.rank]), sum(sizes[: self.rank + 1]))
        for dtype in _TOLERANCES:
            for layout in (torch.contiguous_format, torch.channels_last):
                batch, dy = (self._random(s, dtype, sum(sizes), _CHANNELS, 17, 19) for s in (0, 1))
                oracle = torch.nn.BatchNorm2d(_CHANNELS, device=self.device, dtype=torch.float64)
                whole = batch.double().requires_grad_()
                exact = oracle(whole)
                (exact_grad,) = torch.autograd.grad(exact, whole, dy.double())
                layer = SyncBatchNorm(_CHANNELS, process_group=dist.group.WORLD, device=self.device)
                x = batch[mine].clone(memory_format=layout).requires_grad_()
                output = layer(x)
                output.backward(dy[mine])
                pairs = {
                    "the output": (output, exact[mine]),
                    "the input gradient": (x.grad, exact_grad[mine]),
                    "the running mean": (layer.running_mean, oracle.running_mean),
                    "the running variance": (layer.running_var, oracle.running_var),
                }
                self._compare(dtype, pairs)
        return "matches float64 torch on the whole batch, in 3 types and 2 layouts"

    def layer_norm(self) -> str:
        layer = FusedDropoutResidualLayerNorm(768, p=0.1, prenorm=True, device=self.device)
        for dtype in _TOLERANCES:
            x, dy = (self._random(s + self.rank, dtype, 33, 768) for s in (2, 3))
            output, z = layer(x.requires_grad_())
            output.backward(dy)
            wide = x.detach().double().requires_grad_()
            exact = F.layer_norm(wide * (z != 0) / 0.9, (768,))
            exact.backward(dy.double())
            self._compare(
                dtype, {"the output": (output, exact), "the gradient": (x.grad, wide.grad)}
            )
        return "matches float64 torch, with dropout, in 3 types"

    def layers_group(self) -> str:
        if self.ranks == 1:
            return "none, as there is one rank"
        layer = SyncBatchNorm(1, momentum=1.0, device=self.device)
        layer(torch.full((2, 1), self.rank + 1.0, device=self.device))
        job = job_of(groups.parent(groups.DEFAULT))
        ranks, obstacle = job.ranks(is_default=True), job.obstacle
        mean = (torch.tensor(ranks, device=self.device) + 1.0).mean()
        self._compare(torch.float32, {"the mean": (layer.running_mean, mean)})
        carrier = f"the default group ({obstacle})" if obstacle else "a communicator of their own"
        return f"ranks {ranks[0]} to {ranks[-1]}, on {carrier}"

    def exchange(self) -> str:
        group = dist.group.WORLD
        assert group is not None
        lines, times = ["in use is 'torch', as on every CPU"], {}
        if self.device.type == "cuda":
            used = routing.exchange_of(binding.resolve(None) or group, self.device.index)
            asked = (
                "as SYNCNORM_EXCHANGE asks"
                if os.environ.get("SYNCNORM_EXCHANGE")
                else "the default"
            )
            lines = [f"in use is {used.name!r}: {used.obstacle or asked}"]
        for name in EXCHANGES if self.device.type == "cuda" else ["torch"]:
            try:
                times[name], count = trial.run(group, self.device, name)
            except UnavailableError as obstacle:
                lines.append(f"{name:6} cannot be used: {obstacle}")
            else:
                speed = f"{times[name] * 1e6:7.1f} us for a layer of {trial.CHANNELS} channels"
                lines.append(f"{name:6}{speed}; {count} sums were right under load")
        if self.ranks == 1:
            lines.append("With one rank nothing is sent, so these times decide nothing.")
        elif self.device.type == "cuda" and "NCCL_HOSTID" in os.environ:
            lines.append("These times are meaningless if the ranks share a GPU.")
        if len(times) > 1:
            lines.append(f"Use SYNCNORM_EXCHANGE={trial.best(times)}")
        return "\n  ".join(lines)


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m syncnorm.check", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    parser.add_argument(
        "--timeout", type=float, default=120, help="seconds to wait for other ranks"
    )
    arguments = parser.parse_args()
    check = _Check(arguments.device, arguments.timeout)
    check.stage("setup", check.setup, "Check the driver, CUDA_VISIBLE_DEVICES and torch's build.")
    check.stage("interpreter", check.interpreter, "Run `python -m syncnorm.build`.")
    check.stage("kernels", check.warm_up, _COMPILER)
    check.stage("process group", check.connect, _NETWORK)
    check.stage("layers' group", check.layers_group, _NETWORK)
    check.stage("batch norm", check.batch_norm, _BUG)
    check.stage("layer norm", check.layer_norm, _BUG)
    check.stage("exchange", check.exchange, _NETWORK)
    dist.destroy_process_group()
    check.say("all checks passed")


if __name__ == "__main__":
    _main()

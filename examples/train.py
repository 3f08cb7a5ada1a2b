"""Trains a small conv net on handwritten digits, under DDP with syncnorm's batch norm."""

import argparse
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import checkpoint
import job
import torch
import torch.distributed as dist
from digits import Digits, make_net, share_of_loss
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import syncnorm

Step = Callable[[Tensor, Tensor], Tensor]


class GraphedStep:
    """Runs a training step eagerly while DDP settles, and from then on as one CUDA graph."""

    EAGER_STEPS = 11  # DDP records timings, which cannot be captured, in its first ten.

    def __init__(self, step: Step) -> None:
        self.step, self.calls = step, 0
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        self.calls += 1
        if self.calls <= self.EAGER_STEPS:
            return self.step(images, labels)
        if self.calls == self.EAGER_STEPS + 1:
            self.images, self.labels = images.clone(), labels.clone()
            with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
                self.loss = self.step(self.images, self.labels)
        self.images.copy_(images)
        self.labels.copy_(labels)
        self.graph.replay()
        return self.loss


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dtype = getattr(torch, options.dtype)
    data = Digits(device, dtype)
    net = syncnorm.convert_sync_batchnorm(make_net(options.seed)).to(device, dtype)
    if options.fuse:
        net = syncnorm.fuse_activations(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    done = checkpoint.resume(options.checkpoint, net, optimizer) if options.checkpoint else 0
    if done and rank == 0:
        print(f"resuming after step {done}", flush=True)
    # The running statistics are the same on every rank already.
    model = DistributedDataParallel(net, broadcast_buffers=False)

    def eager_step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = share_of_loss(model(images), labels, options.batch_size, ranks)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = GraphedStep(eager_step) if options.cuda_graph else eager_step
    steps = options.steps * (ranks - rank) // ranks if options.uneven else options.steps
    bar = tqdm(range(done, steps), initial=done, total=steps, disable=rank != 0)
    with model.join() if options.uneven else nullcontext():
        for index in bar:
            loss = step(*data.batch(options.seed, index, options.batch_size, rank, ranks))
            if index % 20 == 0:
                bar.set_postfix(loss=f"{float(loss):.3f}", refresh=False)
            is_due = (index + 1) % options.save_every == 0 or index + 1 == steps
            if options.checkpoint and is_due and rank == 0:
                checkpoint.save(options.checkpoint, net, optimizer, index + 1)
    if rank == 0:
        where = f"{ranks} {dist.get_backend()} rank(s)"
        print(f"held-out accuracy: {data.accuracy(net):.2%} ({where})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=64, help="of all ranks together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--fuse", action="store_true", help="fuse each ReLU into its batch norm")
    parser.add_argument("--cuda-graph", action="store_true", help="replay the step as a CUDA graph")
    parser.add_argument("--uneven", action="store_true", help="give later ranks fewer batches")
    parser.add_argument("--checkpoint", type=Path, help="save to this file, and resume from it")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--timeout", type=float, default=120, help="of a collective, in seconds")
    parser.add_argument("--profile", action="store_true", help="list the operators and kernels run")
    options = parser.parse_args()
    if not 1 <= options.batch_size <= 1024 or options.save_every < 1:
        parser.error("--batch-size must be from 1 to 1024, and --save-every at least 1")
    if options.cuda_graph:
        if options.uneven:
            parser.error("--cuda-graph cannot go on when ranks leave, as they do with --uneven")
        if not torch.cuda.is_available():
            parser.error("--cuda-graph needs a GPU")
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # As torch asks for capture.

    with job.join(options.timeout) as device:
        if options.cuda_graph:  # DDP must be built, warmed up and captured on a side stream.
            torch.cuda.set_stream(torch.cuda.Stream())
        is_profiled = options.profile and dist.get_rank() == 0
        with torch.profiler.profile() if is_profiled else nullcontext() as profile:
            train(options, device)
        if profile is not None:
            for event in sorted(profile.key_averages(), key=lambda event: event.key):
                print(f"{event.count:8d}  {event.key[:100]}")


if __name__ == "__main__":
    main()

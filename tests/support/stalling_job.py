"""One rank of a job in which rank 1 stalls: stalling_job.py FAULT MODE. See test_watchdog.py."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import syncnorm

TIMEOUT = 6


def main(fault, mode):
    dist.init_process_group("nccl", timeout=timedelta(seconds=200))
    layers = {name: syncnorm.SyncBatchNorm(8, affine=name == "stem") for name in ("stem", "head")}
    model, x = nn.ModuleDict(layers).cuda(), torch.randn(4, 8, device="cuda", requires_grad=True)

    def step():
        return torch.autograd.grad(model.head(model.stem(x)).square().sum(), x)[0]

    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    run = lambda: step().sum().item()  # noqa: E731
    run()
    if mode == "graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            result = step()
        run = lambda: (graph.replay(), result.sum().item())  # noqa: E731
    run()
    dist.barrier()
    torch.cuda.synchronize()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))
    print("started", time.time(), flush=True)

    if fault == "pause":
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=1, multiprocessing_context="fork"
        )
        assert len(list(loader)) == 4
        time.sleep(TIMEOUT + 3)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=200))
    elif dist.get_rank() == 1:
        if fault == "skip":  # It leaves out the second layer, and so its stream goes on.
            model.stem(x).sum().item()
            time.sleep(200)
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    run()
    print("went on", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

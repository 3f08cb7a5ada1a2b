"""One rank of a job in which rank $STALLS stalls: stalling_job.py FAULT MODE."""

import os
import signal
import sys
import time
from collections import OrderedDict
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm._torch.distributed import store_of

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
    elif mode == "ddp":
        ddp = nn.parallel.DistributedDataParallel(nn.Sequential(OrderedDict(layers)))
        run = lambda: (ddp(x).sum().backward(), x.grad.sum().item())  # noqa: E731
        run()
    run()
    dist.barrier()
    torch.cuda.synchronize()
    # A rank can leave the barrier while NCCL's thread still holds its last message. If it stalled
    # now, the other would wait in the barrier, under the long timeout.
    store, stalls = store_of(dist.group.WORLD), int(os.environ["STALLS"])
    if dist.get_rank() == stalls:
        store.wait(["has left the barrier"])
    else:
        store.set("has left the barrier", "")
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))
    print("started", time.time(), flush=True)

    if fault == "pause":
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=1, multiprocessing_context="fork"
        )
        assert len(list(loader)) == 4
        time.sleep(TIMEOUT + 3)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=200))
    elif fault == "late":
        dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=30))
        time.sleep((TIMEOUT + 3) * dist.get_rank())
    elif dist.get_rank() == stalls:
        if fault == "skip":  # It leaves out the second layer, and so its stream goes on.
            model.stem(x).sum().item()
            time.sleep(200)
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    run()
    if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "2":
        with pytest.raises(RuntimeError, match="abort"):
            run()
        print("caught", flush=True)
        os._exit(0)
    print("went on", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

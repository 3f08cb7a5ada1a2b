"""A job in which something goes wrong while all warnings are ignored: ending_job.py FAULT."""

import os
import sys
import time
import warnings

import torch
import torch.distributed as dist
from job import join
from torch import nn

import syncnorm
from syncnorm._torch.distributed import delete_setup_keys


def main(fault, device):
    rank, x = dist.get_rank(), torch.randn(4, 8, device=device)
    widths = {"left": 8, "right": 8, "narrow": 4}
    net = nn.ModuleDict({name: nn.BatchNorm1d(width) for name, width in widths.items()})
    net = syncnorm.convert_sync_batchnorm(net.to(device))
    if fault == "restart":  # Or torch itself may connect to the last attempt's addresses.
        dist.barrier()
        delete_setup_keys(dist.group.WORLD)
        dist.barrier()
    if fault == "no group" and rank == int(os.environ["FAILS"]):
        dist.new_group = lambda *_, **__: torch.empty(2**50, device=device)
    if fault == "restart" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and rank == 1:
        time.sleep(2)
        os._exit(1)
    net.right(net.left(x)).sum().backward()
    order = {"swap": ["right", "left"], "drop": ["right"], "width": ["narrow", "left"]}
    order = order.get(fault.split()[0], ["left", "right"]) if rank else ["left", "right"]

    @torch.no_grad()
    def step():
        for name in order:
            net[name](x[:, : widths[name]])

    if fault.endswith("graph"):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.replay()
        time.sleep(60)
    for _ in range(1 if fault.endswith("at the end") else 3):
        step()
    print("trained", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    with join(timeout=100) as device:
        main(sys.argv[1], device)

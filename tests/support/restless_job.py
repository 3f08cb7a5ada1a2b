"""DDP steps on ranks that each do, at random, what can deadlock two communicators:
restless_job.py STEPS DISTURBANCE..."""

import random
import sys
import time

import torch
import torch.distributed as dist
from job import join
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm


def load_kernel(x):
    if x.is_cuda:
        from syncnorm._cuda import compiler, tickets

        module = compiler.load(tickets.SOURCE, x.get_device())
        compiler.driver.moduleGetFunction(module, "syncnorm_ticket")


def free_memory(x):
    x.new_empty(2**23)
    torch.cuda.empty_cache()


DEEDS = {"delay": lambda _: time.sleep(0.005), "free": free_memory, "load": load_kernel}


class Net(nn.Module):
    def __init__(self, disturbances):
        super().__init__()
        self.random, self.skips = random.Random(dist.get_rank()), "skip" in disturbances
        self.deeds = [DEEDS[name] for name in disturbances if name in DEEDS]
        # DDP's first bucket is the last one's. A rank that skips it starts that ahead of the norm.
        self.norm = nn.BatchNorm1d(128)
        self.first, self.second, self.extra = (nn.Linear(128, 128) for _ in range(3))

    def disturb(self, x):
        if self.deeds and self.random.random() < 0.05:
            self.random.choice(self.deeds)(x)

    def forward(self, x):
        skipped = [self.extra] if self.skips and self.random.random() < 0.3 else []
        for part in (self.first, self.extra, self.norm, self.second):
            self.disturb(x)
            x = x if part in skipped else part(x)
            x.register_hook(self.disturb)
        return x


def train(steps, disturbances, device):
    net = syncnorm.convert_sync_batchnorm(Net(disturbances).to(device))
    options = {"find_unused_parameters": True, "bucket_cap_mb": 0.01, "broadcast_buffers": False}
    model, optimizer = DistributedDataParallel(net, **options), torch.optim.SGD(net.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 128, device=device)).square().mean().backward()
        optimizer.step()
        if step % 100 == 0:
            print("step", step, flush=True)
    state = torch.cat([net.extra.weight.detach().flatten(), net.norm.running_var])
    states = [torch.empty_like(state) for _ in range(dist.get_world_size())]
    dist.all_gather(states, state)
    assert state.isfinite().all() and all(torch.equal(state, each) for each in states)
    print("all ranks agree", flush=True)


if __name__ == "__main__":
    with join(timeout=20) as device:
        train(int(sys.argv[1]), sys.argv[2:], device)

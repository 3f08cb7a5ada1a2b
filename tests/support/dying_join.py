"""A join of four gloo ranks, one of which is killed: dying_join.py VICTIM PORT.

No launcher stops the others, so they must end by themselves.
"""

import multiprocessing
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import torch._dynamo
import torch.distributed as dist
from uneven_data import ddp_net
from whole_batch import batches, loss_of

from syncnorm._torch.distributed import set_timeout

TIMEOUT, LENGTHS = 5, (10**6, 10**6, 10**6, 1)
VICTIMS = {"host of the store": 0, "training": 1, "finished": 3}


def train(rank, port, halfway):
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group("gloo", address, rank=rank, world_size=len(LENGTHS))
    job = SimpleNamespace(rank=rank, ranks=len(LENGTHS), device=torch.device("cpu"))
    model = ddp_net(job)
    dist.barrier()
    set_timeout(dist.group.WORLD, timedelta(seconds=TIMEOUT))
    with model.join():
        for step in range(LENGTHS[rank]):
            loss_of(model(batches(job, step)[rank])).backward()
            if step == 3:
                halfway.send_bytes(b"")


def main(victim, port):
    forking = multiprocessing.get_context("fork")
    # An Event has a lock, and a victim that died holding it would block the others.
    news, halfway = forking.Pipe(duplex=False)
    ranks = [forking.Process(target=train, args=(rank, port, halfway)) for rank in range(4)]
    for each in ranks:
        each.start()
    has_trained = news.poll(100)
    ranks.pop(VICTIMS[victim]).kill()
    deadline = time.monotonic() + 3 * TIMEOUT
    for each in ranks:
        each.join(max(deadline - time.monotonic(), 0))
        print("ended with an error in time" if each.exitcode == 1 else each.exitcode)
        each.kill()
    assert has_trained


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Default groups that last for one case, within one launch."""

import gc
import itertools
import os
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

_numbers = itertools.count()
ALL_MUST_COMPILE = "a graph with its all-reduces in sight uses NCCL, and an eager rank does not"


def skip_through_peer_memory(reason):
    if os.environ["SYNCNORM_EXCHANGE"] == "peer":
        pytest.skip(reason)


def meet(job):
    """By the store, as the group may be broken."""
    key = f"meeting {next(_numbers)}"
    job.store.set(f"{key}/{job.rank}", "")
    job.store.wait([f"{key}/{rank}" for rank in range(job.ranks)])


def start_again(job, timeout=150, **options):
    backend = dist.get_backend()
    if job.device.type == "cuda":
        torch.cuda.synchronize()
    gc.collect()
    meet(job)
    dist.destroy_process_group()
    store = dist.PrefixStore(f"world {next(_numbers)}", job.store)
    limit = timedelta(seconds=timeout)
    dist.init_process_group(
        backend, store=store, rank=job.rank, world_size=job.ranks, timeout=limit, **options
    )


@contextmanager
def world(job, group="own", timeout=150, **options):
    with mock.patch.dict(os.environ, SYNCNORM_GROUP=group):
        start_again(job, timeout, **options)
        yield
    start_again(job)

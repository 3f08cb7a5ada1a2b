"""Joins the job that torchrun started: NCCL where there is a GPU, gloo otherwise."""

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

# torch 2.11, which the examples also run on, has no other name for DDP's argument.
warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")


@contextmanager
def join(timeout: float = 120) -> Iterator[torch.device]:
    """Yields this rank's device. Without torchrun, the job has this one rank.

    Let no DDP model outlive the block. It would free the group while holding the GIL, and wait
    for a gloo thread that needs the GIL.
    """
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        )
        torch.cuda.set_device(device)
    backend, limit = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=timeout)
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=limit)
    else:
        dist.init_process_group(
            backend, timeout=limit, store=dist.HashStore(), rank=0, world_size=1
        )
    yield device
    gc.collect()
    dist.destroy_process_group()

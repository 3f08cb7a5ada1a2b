"""A join equals one process, whichever ranks end first. Run on any number of ranks."""

import itertools
import math
import random
from unittest import mock

import psutil
import torch
from memory import host_memory
from uneven_data import check_epochs, ddp_net, run_epoch
from worlds import world

from syncnorm._distributed import job as jobs


def case_rank_0_has_no_batch_at_all_from_the_start(job):
    check_epochs(job, ddp_net(job), [range(job.ranks), [2] * job.ranks])


def case_random_lengths(job):
    generator = random.Random(job.ranks)
    for broadcasts in (True, False):
        epochs = [[generator.randrange(4) for _ in range(job.ranks)] for _ in range(4)]
        check_epochs(job, ddp_net(job, broadcast_buffers=broadcasts), [[1] * job.ranks, *epochs])


def usage_after(job, model, generator, epochs):
    for _ in range(epochs):
        run_epoch(job, model, [generator.randrange(3) for _ in range(job.ranks)][job.rank])
    process, memory = psutil.Process(), host_memory()
    gpu = torch.cuda.memory_allocated() if job.device.type == "cuda" else 0
    return process.num_threads(), process.num_fds(), memory + gpu


def check_flat(job, epochs, growth):
    model, generator = ddp_net(job), random.Random(0)
    seen = [usage_after(job, model, generator, count) for count in epochs]
    (threads, files, memory), (more_threads, more_files, more_memory) = seen
    assert more_threads <= threads and more_files <= files and more_memory < memory + growth, seen


def case_groups_beyond_the_limit_are_ended(job):
    """NCCL does not give back all the host memory of a communicator, so that is not looked at."""
    with world(job), mock.patch.object(jobs, "MOST_KEPT", 0):
        check_flat(job, (4, 10), 5e6 if job.device.type == "cpu" else math.inf)


def case_memory_threads_and_files_stay_flat(job):
    model = ddp_net(job)
    for lengths in itertools.product((0, 1), repeat=job.ranks):  # Each group is made.
        run_epoch(job, model, lengths[job.rank])
    check_flat(job, (5, 200 if job.device.type == "cpu" else 30), 5e6)

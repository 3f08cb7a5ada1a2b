"""A join equals one process, whichever ranks end first. Run on any number of ranks."""

import gc
import random
from unittest import mock

import psutil
import torch
from uneven_data import check_epochs, joinable_net, run_epoch

from syncnorm._exchange import siblings


def case_rank_0_has_no_batch_at_all_from_the_start(job):
    check_epochs(job, joinable_net(job), [range(job.ranks), [2] * job.ranks])


def case_random_lengths(job):
    generator = random.Random(job.ranks)
    for broadcasts in (True, False):
        epochs = [[generator.randrange(4) for _ in range(job.ranks)] for _ in range(4)]
        check_epochs(
            job, joinable_net(job, broadcast_buffers=broadcasts), [[1] * job.ranks, *epochs]
        )


def usage(job):
    gc.collect()
    process = psutil.Process()
    gpu = torch.cuda.memory_allocated() if job.device.type == "cuda" else 0
    return process.num_threads(), process.num_fds(), process.memory_info().rss + gpu


def case_memory_threads_and_files_stay_flat(job):
    """So few groups are kept that most are made and ended again and again."""
    model, generator, seen = joinable_net(job), random.Random(0), []
    with mock.patch.object(siblings, "MOST_KEPT", 1):
        for epochs in (20, 200) if job.device.type == "cpu" else (5, 15):
            for _ in range(epochs):
                run_epoch(job, model, [generator.randrange(3) for _ in range(job.ranks)][job.rank])
            seen.append(usage(job))
    (threads, files, memory), (more_threads, more_files, more_memory) = seen
    assert more_threads <= threads and more_files <= files and more_memory < memory + 20e6, seen

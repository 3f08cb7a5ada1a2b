"""What stays behind, and a set-up that fails. Run on three ranks."""

import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from batch_norm_case import check, make_layer
from torch import nn
from torch.distributed import distributed_c10d
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint
from uneven_data import check_epochs, ddp_net, run_epoch
from whole_batch import batches, conv_net
from worlds import meet, world

import syncnorm
from syncnorm._distributed import groups
from syncnorm._distributed.ballot import wait_until
from syncnorm._distributed.routing import exchange_of

OWNERS = [
    *(
        DistributedDataParallel,
        Join,
        distributed_c10d,
        nn.SyncBatchNorm,
        checkpoint._CheckpointFrame,
    ),
    *(checkpoint.CheckpointFunction, checkpoint.CheckpointFunction._backward_cls),
]


def torchs_functions():
    members = [(owner, *each) for owner in OWNERS for each in vars(owner).items()]
    return [each for each in members if callable(each[2]) or isinstance(each[2], property)]


AT_FIRST = torchs_functions()


def case_torchs_functions_are_its_own(job):
    model = ddp_net(job, find_unused_parameters=True)
    run_epoch(job, model, 1 + job.rank, join := model.join())
    model.join_hook()  # No `Join` follows.
    x = batches(job, 0)[job.rank]
    with syncnorm.masked(model, x[:, 0] > 0):
        checkpoint.checkpoint(model.module, x, use_reentrant=False)
    # gloo's thread holds on to the checkpoint until just after the all-reduce.
    assert wait_until(lambda: torchs_functions() == AT_FIRST, 5) and isinstance(join, Join)

    syncnorm.patch(fuse=True)
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(conv_net(job.device)))
    plain = DistributedDataParallel(conv_net(job.device))
    run_epoch(job, model, 1 + job.rank), run_epoch(job, plain, 1 + job.rank)
    names = {*vars(plain)}
    syncnorm.unpatch()
    assert torchs_functions() == AT_FIRST and {*vars(model)} == {*vars(plain)} == names


def case_layers_in_a_list_search_no_heap(job):
    layers = [make_layer(3, job.device) for _ in range(30)]
    with mock.patch.object(gc, "get_objects", pytest.fail):
        for layer in layers:
            layer(batches(job, 0, torch.float32)[job.rank]).sum().backward()
    assert all(layer.num_batches_tracked == 1 for layer in layers)


def our_keys(job):
    meet(job)
    keys = [key for key in job.store.list_keys() if "syncnorm" in key]
    meet(job)
    return keys


def case_job_takes_its_keys_groups_and_threads_with_it(job):
    if not hasattr(job.store, "list_keys"):
        pytest.skip("this torch cannot list a store's keys")
    threads = {*threading.enumerate()}
    for setting in ("own", "shared", "1"):
        with world(job, setting):
            model, held = ddp_net(job), dist.group.WORLD
            run_epoch(job, model, 1 + job.rank)
            assert setting == "1" or not our_keys(job)
            with syncnorm.debug(model):
                run_epoch(job, model, 1)
            del model
        assert not our_keys(job) and {*threading.enumerate()} <= threads
        del held


def case_subgroup_takes_the_groups_of_its_joins_with_it(job):
    before, group = {*distributed_c10d._world.pg_map}, dist.new_group()
    net = syncnorm.convert_sync_batchnorm(conv_net(job.device), group)
    check_epochs(job, DistributedDataParallel(net), [[1, 2, 3]])
    made = [weakref.ref(each) for each in {*distributed_c10d._world.pg_map} - before - {group}]
    assert len(made) == job.rank
    meet(job)
    dist.destroy_process_group(group)
    gc.collect()
    assert not any(each() for each in made)


def case_group_that_no_rank_can_make_is_reported_and_done_without(job):
    refusal = mock.patch.object(dist, "new_group", side_effect=RuntimeError("out of memory"))
    with world(job):
        with refusal, pytest.warns(UserWarning, match="share the default group.*out of memory"):
            check(make_layer(3, job.device), batches(job, 0, torch.float32), job.rank)
        device = job.device.index if job.device.type == "cuda" else groups.CPU
        assert exchange_of(groups.DEFAULT, device).group is dist.group.WORLD


def case_our_communicator_has_the_default_groups_settings_and_few_blocks(job):
    if job.device.type != "cuda":
        pytest.skip("needs NCCL")
    options = dist.ProcessGroupNCCL.Options()
    options.config.net_name, options.config.traffic_class, options.config.min_ctas = "Socket", 3, 16
    with world(job, pg_options=options):
        check(make_layer(3, job.device), batches(job, 0, torch.float32), job.rank)
        ours = exchange_of(groups.DEFAULT, job.device.index).group._get_backend(job.device)
        config, theirs = ours.options.config, dist.group.WORLD._get_backend(job.device).options
        assert (config.net_name, config.traffic_class, config.max_ctas) == ("Socket", 3, 8)
        assert config.min_ctas < 0 and theirs.config.min_ctas == 16 and theirs.config.max_ctas < 0
        del ours

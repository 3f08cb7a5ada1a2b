"""The direct call of NCCL, beside torch's route."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from batch_norm_case import check, make_layer
from torch.nn.parallel import DistributedDataParallel
from whole_batch import assert_same_state, batches, conv_net, train_beside

import syncnorm
from syncnorm._distributed.routing import exchange_of


def group_with(job, exchange, **options):
    group = dist.new_group(**options)
    with mock.patch.dict(os.environ, SYNCNORM_EXCHANGE=exchange):
        assert exchange_of(group, job.device.index).name == exchange
    return group


def case_both_routes_give_the_same_bits_under_ddp(job):
    states, calls = [], []
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for exchange in ("nccl", "torch"):
            group, reference = group_with(job, exchange), conv_net(job.device)
            net = syncnorm.convert_sync_batchnorm(conv_net(job.device), group)
            model = DistributedDataParallel(net, process_group=group)
            with mock.patch.object(
                dist, "all_reduce", side_effect=dist.all_reduce
            ) as through_torch:
                train_beside(job, model, reference)
            assert_same_state(net, reference)
            states.append(net.state_dict()), calls.append(through_torch.call_count)
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert calls == [0, 3 * 2 * 3]  # Steps, layers, and in float64 three all-reduces.


def case_communicator_that_does_not_block(job):
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    layer = make_layer(3, job.device, process_group=group_with(job, "nccl", pg_options=options))
    for step in range(3):
        check(layer, batches(job, step, torch.float32), job.rank)


def case_group_that_is_aborted_or_destroyed_gives_an_error(job):
    for end in (dist.ProcessGroup.abort, dist.destroy_process_group):
        group, parts = group_with(job, "nccl"), batches(job, 0, torch.float32)
        layer = make_layer(3, job.device, process_group=group)
        check(layer, parts, job.rank)
        dist.all_reduce(torch.zeros(1, device=job.device))
        torch.cuda.synchronize()
        end(group)
        before = layer.running_mean.clone()
        with pytest.raises(RuntimeError, match="aborted"):
            layer(parts[job.rank])
        assert torch.equal(layer.running_mean, before)


def case_gloo_with_cuda_tensors_goes_through_torch(job):
    group = dist.new_group(backend="gloo")
    check(make_layer(3, job.device, process_group=group), batches(job, 0, torch.float32), job.rank)
    link = exchange_of(group, job.device.index)
    assert link.name == "torch" and "backend" in link.obstacle

"""The exchange through peer memory: its set-up, faults and release."""

import gc
import os
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from batch_norm_case import check, compare, expect, make_layer
from oracle import random
from torch import nn

import syncnorm
from syncnorm._distributed.ballot import wait_until
from syncnorm._distributed.routing import exchange_of

os.environ["SYNCNORM_EXCHANGE"] = "peer"


def parts(job, channels, sizes=(3, 0, 5, 2)):
    return [random(n, channels, 4, device=job.device, seed=n, mean=n) for n in sizes[: job.ranks]]


def name_of(job, group):
    return exchange_of(group, job.device.index).name


def case_any_width_and_the_same_bits_on_every_rank(job):
    for channels in (1, 271, 272, 2048, 5000, 2):
        layer = make_layer(channels, job.device, torch.float64)
        check(layer, [x.double() for x in parts(job, channels, (3, 2, 0, 7))], job.rank)
        everyones = [torch.empty_like(layer.running_var) for _ in range(job.ranks)]
        dist.all_gather(everyones, layer.running_var)
        assert all(torch.equal(layer.running_var, other) for other in everyones)
    assert name_of(job, dist.group.WORLD) == "peer"


def case_subgroups_beside_the_whole_job(job):
    group, _ = dist.new_subgroups(2)
    pair = parts(job, 6)[job.rank // 2 * 2 :][:2]
    check(make_layer(6, job.device, process_group=group), pair, job.rank % 2)
    check(make_layer(6, job.device), parts(job, 6), job.rank)
    assert name_of(job, group) == "peer"


def case_two_streams_take_turns(job):
    layers, inputs = [make_layer(6, job.device) for _ in range(2)], parts(job, 6, (3, 4, 5, 2))
    exact, grads = expect(layers[0], inputs)
    mine, outputs = [inputs[job.rank].clone().requires_grad_() for _ in layers], []
    torch.cuda.synchronize()
    for index, (layer, x) in enumerate(zip(layers, mine, strict=True)):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8 if index == job.rank % 2 else 1)
            outputs.append(layer(x))
    torch.autograd.backward(outputs, [grads[job.rank]] * 2)
    torch.cuda.synchronize()
    for layer, x, output in zip(layers, mine, outputs, strict=True):
        compare(layer, exact, job.rank, x, output)


def case_one_rank_that_cannot_takes_all_to_nccl(job):
    from syncnorm._cuda.peer import Port

    obstacles = {
        "SYNCNORM_EXCHANGE is 'nccl'": mock.patch.dict(os.environ, SYNCNORM_EXCHANGE="nccl"),
        "more than one machine": mock.patch("socket.gethostname", lambda: "elsewhere"),
        "no access": mock.patch.object(Port, "open", side_effect=RuntimeError("no access")),
        "a trial exchange": mock.patch.object(Port, "all_reduce"),
    }
    for reason, obstacle in obstacles.items():
        group = dist.new_group()
        layer = make_layer(6, job.device, process_group=group)
        with (
            warnings.catch_warnings(record=True) as said,
            mock.patch("syncnorm._distributed.peer._TRIAL_SECONDS", 2),
            obstacle if job.rank == 1 else nullcontext(),
        ):
            warnings.simplefilter("always")
            for _ in range(2):
                check(layer, parts(job, 6), job.rank)
        assert name_of(job, group) == "nccl"
        has_asked = job.rank != 1 or "SYNCNORM" not in reason
        assert sum(reason in str(each.message) for each in said) == has_asked, reason


def case_ranks_at_calls_of_other_widths_or_directions(job):
    for fault in ("width", "direction"):
        group = dist.new_group()
        model = nn.ModuleDict({"wide": nn.BatchNorm1d(900), "narrow": nn.BatchNorm1d(6)})
        model = syncnorm.convert_sync_batchnorm(model.to(job.device), group)
        wide, narrow = (random(3, channels, device=job.device) for channels in (900, 6))
        model.wide(wide).sum().backward()
        output, before = model.narrow(narrow.requires_grad_()), model.narrow.running_mean.clone()
        if job.rank != 1:
            model.narrow(narrow)
        elif fault == "width":
            model.wide(wide)
        else:
            torch.autograd.grad(output.sum(), narrow)
        status = exchange_of(group, job.device.index)._status
        assert wait_until(lambda status=status: status.fault, 20)
        for _ in range(2):
            with pytest.raises(
                syncnorm.RankMismatchError, match=r"layer '\w+'.* another collective"
            ):
                model.narrow(narrow)
        assert torch.equal(model.narrow.running_mean, before)


def case_memory_goes_with_the_group(job):
    from syncnorm._cuda.peer import Port

    group, free, freed = dist.new_group(), Port.free, []
    check(make_layer(6, job.device, process_group=group), parts(job, 6), job.rank)
    inbox = exchange_of(group, job.device.index)._port.inbox
    dist.all_reduce(torch.zeros(1, device=job.device))
    with mock.patch.object(Port, "free", lambda port: (freed.append(port.inbox), free(port))):
        dist.destroy_process_group(group)
        del group
        gc.collect()
    assert inbox in freed

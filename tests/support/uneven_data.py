"""Trains under a join, beside one process that takes at each step the batches that remain, and
beside the same join with plain layers."""

from contextlib import nullcontext

import torch
from torch.nn.parallel import DistributedDataParallel
from whole_batch import assert_same_state, batches, control_backward, control_for, conv_net, loss_of

import syncnorm


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def ddp_net(job, prepare=lambda net: net, **options):
    net = prepare(syncnorm.convert_sync_batchnorm(conv_net(job.device)))
    return DistributedDataParallel(net, **options)


def run_epoch(job, model, length, join=None, optimizer=None, every=1, call=None, lengths=None):
    """Given the `lengths` of all ranks, the model is a control."""
    optimizer = optimizer or sgd(model)
    with join or model.join():
        for step in range(length):
            is_last = step % every == every - 1
            with nullcontext() if is_last else model.no_sync():
                parts = batches(job, step)
                if lengths is None:
                    loss_of((model if call is None else call)(parts[job.rank])).backward()
                else:
                    ranks = [rank for rank in range(job.ranks) if step < lengths[rank]]
                    control_backward(model, [parts[rank] for rank in ranks], ranks.index(job.rank))
            if is_last:
                optimizer.step()
                model.zero_grad()


def run_reference(job, reference, lengths, by_all=True, optimizer=None, every=1):
    optimizer = optimizer or sgd(reference)
    for step in range(max(lengths)):
        parts = [x for x, length in zip(batches(job, step), lengths, strict=True) if step < length]
        (loss_of(reference(torch.cat(parts))) / (job.ranks if by_all else len(parts))).backward()
        if step % every == every - 1:
            optimizer.step()
            optimizer.zero_grad()


def check_epochs(job, model, epochs, net=None, every=1, call=None, **options):
    """Each epoch is the number of batches of each rank."""
    reference, control = conv_net(job.device), control_for(model, conv_net(job.device))
    for lengths in epochs:
        run_epoch(job, model, lengths[job.rank], model.join(**options), every=every, call=call)
        by_all = options.get("divide_by_initial_world_size", True)
        run_reference(job, reference, lengths, by_all, every=every)
        assert_same_state(net or model.module, reference)
        join = control.join(**options)
        run_epoch(job, control, lengths[job.rank], join, every=every, lengths=lengths)
        ours, plain = [*(net or model.module).parameters()], [*control.parameters()]
        torch.testing.assert_close(ours, plain, rtol=1e-9, atol=1e-12)

"""Compares a model that trains on all ranks with a plain copy that has the whole batch."""

import torch
from oracle import assert_close, random
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm


def conv_net(device, dtype=torch.float64):
    torch.manual_seed(1)
    layers = [
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU()),
        nn.Conv2d(8, 2, 1),
    ]
    return nn.Sequential(*layers).to(device, dtype)


def fused_net(job):
    torch.compiler.reset()  # The cases of a launch share a process.
    return syncnorm.fuse_activations(syncnorm.convert_sync_batchnorm(conv_net(job.device)))


def batches(job, step, dtype=torch.float64, sizes=(2, 5)):
    """A batch for each rank, with means that differ."""
    return [
        random(
            sizes[rank % len(sizes)],
            3,
            6,
            6,
            dtype=dtype,
            device=job.device,
            seed=100 * step + rank,
            mean=rank,
        )
        for rank in range(job.ranks)
    ]


def loss_of(output):
    return (output - 1).square().sum() / 500


def reference_backward(reference, parts):
    """The mean of the ranks' losses, which is what DDP's gradients belong to."""
    loss = loss_of(reference(torch.cat(parts).double())) / len(parts)
    loss.backward()
    return loss.detach()


def control_for(model, reference):
    """The plain model under a DDP with the same settings, if `model` has one."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel):
        return None
    names = "process_group", "find_unused_parameters", "static_graph"
    broadcasts = vars(model).get("forward_sync_buffers", vars(model).get("broadcast_buffers"))
    settings = {name: getattr(model, name) for name in names} | {"broadcast_buffers": broadcasts}
    return DistributedDataParallel(reference, **settings)


def control_backward(control, parts, index):
    """It gets the whole batch, and takes its loss from the rows of this rank's part."""
    loss = loss_of(control(torch.cat(parts).double()).split([len(x) for x in parts])[index])
    loss.backward()
    return loss.detach()


def assert_same_state(model, reference, tolerance=1e-9):
    ours, exact = model.state_dict(), reference.state_dict()
    assert list(ours) == list(exact)
    for name, value in exact.items():
        assert_close(ours[name], value, name, tolerance=tolerance)


def train_beside(job, model, reference, steps=3, dtype=torch.float64, sizes=(2, 5)):
    """Takes the same SGD steps with both. Returns this rank's losses and the reference's, whose
    means over the ranks are to be equal."""
    optimizers = [
        torch.optim.SGD(m.parameters(), lr=0.05, momentum=0.9) for m in (model, reference)
    ]
    losses, control = [], control_for(model, reference)
    for step in range(steps):
        parts = batches(job, step, dtype, sizes)
        loss = loss_of(model(parts[job.rank]))
        loss.backward()
        if control is None:
            exact = reference_backward(reference, parts)
        else:
            exact = control_backward(control, parts, job.rank)
        losses.append([float(loss.detach()), float(exact)])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor(losses, dtype=torch.float64, device=job.device).T.contiguous()

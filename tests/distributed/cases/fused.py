"""Ranks that are fused meet ranks that are not."""

import copy

import pytest
import torch
import torch.distributed as dist
from fusion import assert_same_results
from neighbours import Net, everything
from oracle import assert_close, channels_last, random
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from whole_batch import assert_same_state, batches, loss_of, reference_backward, train_beside

import syncnorm


def conv_norm():
    return nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3))


class Block(nn.Module):
    """Its norms have one width, so collectives in another order would mix them silently."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.downsample, self.last = (conv_norm() for _ in range(4))
        self.relu, self.shortcut = nn.ReLU(True), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += self.downsample(x)
        out = self.relu(out)
        return self.relu(self.last(out) + self.shortcut(x))


def nets(job):
    torch.manual_seed(1)
    reference = nn.Sequential(Block(), Block()).to(job.device, torch.float64)
    return syncnorm.convert_sync_batchnorm(copy.deepcopy(reference)), reference


def count_fused(net):
    return sum(line.startswith("fused") for line in syncnorm.fusion_report(net).values())


def case_one_rank_is_fused_and_ddp_has_a_bucket_for_each_parameter(job):
    net, reference = nets(job)
    if job.rank == 0:
        syncnorm.fuse_activations(net)
    train_beside(job, DistributedDataParallel(net, bucket_cap_mb=1e-6), reference)
    assert_same_state(net, reference)
    assert count_fused(net) == (4 if job.rank == 0 else 0)


def case_pool_fork_and_add_on_unequal_ranks(job):
    """One rank runs unfused, and each has a step without samples."""
    reference = Net(everything).to(job.device, torch.float64)
    net = syncnorm.convert_sync_batchnorm(copy.deepcopy(reference))
    if job.rank == 0:
        syncnorm.fuse_activations(net, everywhere=True)
    model = DistributedDataParallel(net, bucket_cap_mb=1e-6)
    for step, sizes in enumerate([(3, 1), (0, 2), (2, 0)]):
        whole = random(sum(sizes), 8, 7, 6, dtype=torch.float64, device=job.device, seed=step)
        model.zero_grad(), reference.zero_grad()
        model(channels_last(whole.split(sizes)[job.rank])).sin().sum().backward()
        (reference(whole).sin().sum() / job.ranks).backward()
        for ours, exact in zip(net.parameters(), reference.parameters(), strict=True):
            assert_close(ours.grad + 1, exact.grad + 1, tolerance=1e-9)  # The bias's may be 0.
    assert_same_state(net, reference)
    assert job.rank or syncnorm.fusion_report(net)["norm"] == "fused: relu, max pool"


def case_hook_on_one_ranks_relu(job):
    net, reference = nets(job)
    model, seen = DistributedDataParallel(syncnorm.fuse_activations(net)), {}
    train_beside(job, model, reference, steps=1)
    if job.rank == 0:
        net[0].relu.register_forward_hook(lambda _, args, output: seen.update(last=args[0].shape))
    train_beside(job, model, reference, steps=2)
    assert_same_state(net, reference)
    assert bool(seen) == (job.rank == 0)


def case_blocks_that_fsdp2_shards_are_fused(job):
    (net, reference), parts = nets(job), batches(job, 0)
    for part in (*syncnorm.fuse_activations(net), net):
        fully_shard(part, mesh=init_device_mesh(job.device.type, (job.ranks,)))
    loss_of(net(parts[job.rank])).backward()
    reference_backward(reference, parts)
    for ours, exact in zip(net.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), exact.grad, tolerance=1e-9)
    assert count_fused(net) == 4


def case_debug_mode_names_the_layers_of_a_fused_model(job):
    net, x = syncnorm.fuse_activations(nets(job)[0]), batches(job, 0)[job.rank]
    with syncnorm.debug(net, timeout=100):
        net(x).sum().backward()
        assert count_fused(net) == 4
        with pytest.raises(syncnorm.RankMismatchError, match=r"rank 1: at layer '1\.first\.1'"):
            net[job.rank](x)


class Contrastive(Block):
    def forward(self, x):
        y = self.relu(self.first(x))
        parts = [torch.empty_like(y) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, y)
        parts[dist.get_rank()] = y
        return torch.cat(parts).softmax(0) * torch.cat(parts)


def case_gathered_features_keep_their_gradient(job):
    x = random(4, 3, 2, 2, dtype=torch.float64, device=job.device, seed=job.rank)
    original = syncnorm.convert_sync_batchnorm(Contrastive().to(x))
    model = syncnorm.fuse_activations(copy.deepcopy(original))
    assert_same_results(model, original, x, modes=[True])


def case_one_rank_captures_under_compiler_collectives(job):
    net, reference = nets(job)
    with torch._dynamo.config.patch(enable_compiler_collectives=True):
        if job.rank == 0:
            syncnorm.fuse_activations(net)
        train_beside(job, DistributedDataParallel(net), reference, steps=1)
    assert count_fused(net) == (4 if job.rank == 0 else 0)

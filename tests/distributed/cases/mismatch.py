"""Ranks that add up the sums of different layers get an error. Run on two ranks."""

import contextlib
import copy
import gc
import warnings
from unittest import mock

import pytest
import torch
from batch_norm_case import check, make_layer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode
from whole_batch import batches
from worlds import ALL_MUST_COMPILE, skip_through_peer_memory

import syncnorm
from syncnorm._distributed import mismatch as marks


class Net(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.stem, self.left, self.right = nn.Linear(3, 3), norm(3), norm(3)
        self.head = norm(3)

    def forward(self, x, is_swapped=False):
        first, second = (self.right, self.left) if is_swapped else (self.left, self.right)
        return self.head(second(first(self.stem(x)).relu())).square().sum()


@contextlib.contextmanager
def mismatch(job, message="layer '(left|right)'.*dropped at random"):
    """A GPU's comes at the next call of a layer, which in the block may be anywhere or nowhere."""
    with warnings.catch_warnings(), pytest.raises(syncnorm.RankMismatchError, match=message):
        warnings.simplefilter("ignore")
        if job.device.type == "cpu":
            yield
        else:
            with mock.patch.object(marks, "poll"):  # So both ranks get equally far.
                yield
                torch.cuda.synchronize()
            syncnorm.SyncBatchNorm(3, device=job.device)(torch.ones(2, 3, device=job.device))


def assert_only_a_swap_is_named(job, model):
    x = torch.randn(4, 3, device=job.device)
    for has_backward in (True, False):
        with torch.set_grad_enabled(has_backward):
            for _ in range(2):
                loss = model(x)
                has_backward and loss.backward()
            before = copy.deepcopy(model.state_dict())
            with mismatch(job):
                model(x, job.rank == 1)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def converted(job):
    return syncnorm.convert_sync_batchnorm(Net().to(job.device))


def case_converted(job):
    assert_only_a_swap_is_named(job, converted(job))


def case_built_from_our_layers(job):
    net = Net(syncnorm.SyncBatchNorm).to(job.device)
    assert_only_a_swap_is_named(job, DistributedDataParallel(net))
    assert_only_a_swap_is_named(job, copy.deepcopy(net))


def case_built_from_our_layers_and_sharded(job):
    mesh, x = init_device_mesh(job.device.type, (job.ranks,)), torch.randn(4, 3, device=job.device)
    for wrap in (
        lambda net: fully_shard(net, mesh=mesh),
        lambda net: FullyShardedDataParallel(net, device_id=job.device),
    ):
        model = wrap(Net(syncnorm.SyncBatchNorm).to(job.device))
        model(x).backward()
        with mismatch(job):
            model(x, job.rank == 1)


def case_patched(job):
    syncnorm.patch()
    try:
        net = Net(nn.SyncBatchNorm).to(job.device)
        holder = nn.ModuleDict({"mine": net} if job.rank else {})
        assert_only_a_swap_is_named(job, DistributedDataParallel(net))
        del holder
    finally:
        syncnorm.unpatch()


def case_patched_and_hidden_from_the_garbage_collector(job):
    syncnorm.patch()
    try:
        model = DistributedDataParallel(Net(nn.SyncBatchNorm).to(job.device))
        gc.freeze()
        assert_only_a_swap_is_named(job, model)
    finally:
        gc.unfreeze()
        syncnorm.unpatch()


def case_fused(job):
    assert_only_a_swap_is_named(job, syncnorm.fuse_activations(converted(job)))


def case_compiled(job):
    for backend, affine in (
        ("eager", True),
        ("aot_eager", True),
        ("inductor", True),
        ("inductor", False),
    ):
        torch.compiler.reset()
        net = Net(lambda width, affine=affine: nn.BatchNorm1d(width, affine=affine)).to(job.device)
        model = torch.compile(syncnorm.convert_sync_batchnorm(net), backend=backend)
        assert_only_a_swap_is_named(job, model)


def case_under_a_dispatch_mode(job):
    net = converted(job)
    with FlopCounterMode(display=False):
        assert_only_a_swap_is_named(job, net)


def case_layers_whose_input_needs_no_gradient_with_masks_and_in_float64(job):
    net, x = converted(job).double(), torch.randn(4, 3, device=job.device, dtype=torch.float64)
    with mismatch(job, f"layer '{('left', 'right')[job.rank]}'"):
        (net.left, net.right)[job.rank](x, mask=x[:, 0] < 1)
    assert net.left.num_batches_tracked == net.right.num_batches_tracked == 0


def case_backward_passes_in_another_order(job):
    net, x = converted(job), torch.randn(4, 3, device=job.device, requires_grad=True)
    losses = net.left(x).sum(), net.right(x).sum()
    with mismatch(job):
        losses[job.rank].backward()


def case_one_rank_skips_backward(job):
    skip_through_peer_memory("a direction that differs ends the group, as cases/peer.py shows")
    net, x = converted(job), torch.randn(4, 3, device=job.device, requires_grad=True)
    loss, before = net.left(x).sum(), copy.deepcopy(net.state_dict())
    with mismatch(job, "layer 'left'"):
        net.left(x) if job.rank else loss.backward()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def case_calls_that_depend_on_the_batch_and_their_cure(job):
    """As in ghost batch norm. Rank 1 has a single sample, and so some empty chunks."""
    net, plain = syncnorm.convert_sync_batchnorm(Net().to(job.device)), Net().to(job.device)
    parts = torch.randn(7, 3).to(job.device).split(6)
    with mismatch(job), torch.no_grad():
        y = torch.cat([net.left(chunk) for chunk in parts[job.rank].split(3)])
        net.right(y)
        job.rank and job.device.type == "cuda" and net.right(y)  # The other's last call.
    chunks = [part.tensor_split(2) for part in parts]
    for mine, together in zip(chunks[job.rank], zip(*chunks, strict=True), strict=True):
        exact = plain.head.double()(torch.cat(together).double()).split([*map(len, together)])
        torch.testing.assert_close(net.head(mine), exact[job.rank].float())


def case_extra_models_and_unnamed_layers_are_no_alarm(job):
    extras = [copy.deepcopy(converted(job)) for _ in range(2 * job.rank)]
    net, x = converted(job), torch.randn(4, 3, device=job.device, requires_grad=True)
    (extras[0] if extras else net)(x).backward()
    named = syncnorm.convert_sync_batchnorm(nn.Sequential(make_layer(3, job.device)))[0]
    for needs_grad in (True, False):
        layer = (make_layer(3, job.device), named)[job.rank]
        check(layer, batches(job, 0, torch.float32), job.rank, needs_grad=needs_grad)


def case_two_ddp_models_of_which_one_rank_holds_one_in_another_module(job):
    nets = [Net(syncnorm.SyncBatchNorm).to(job.device) for _ in range(2)]
    holder = nn.ModuleDict({"mine": nets[1]} if job.rank == 0 else {})
    models = [DistributedDataParallel(net) for net in nets]
    syncnorm.convert_sync_batchnorm(holder)
    for model in models * 2:
        model(torch.randn(4, 3, device=job.device)).backward()
    assert nets[1].head.num_batches_tracked == 2


def case_layers_that_share_a_weight_on_a_compiled_rank_and_an_eager_one(job):
    skip_through_peer_memory(ALL_MUST_COMPILE)
    torch.compiler.reset()
    net = converted(job)
    net.right.weight = net.left.weight
    model = torch.compile(net, backend="aot_eager") if job.rank else net
    model(torch.randn(4, 3, device=job.device)).backward()
    assert net.head.num_batches_tracked == 1


def case_parakeet_with_layer_drop(job):
    transformers = pytest.importorskip("transformers", reason="needs the stacks extra")
    if job.device.type == "cuda":
        pytest.skip("the stall that follows would end the process")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "subsampling_conv_channels": 4}
    config = transformers.ParakeetEncoderConfig(
        num_hidden_layers=24, num_attention_heads=2, **sizes
    )
    net = syncnorm.convert_sync_batchnorm(transformers.ParakeetEncoder(config))
    torch.manual_seed(job.rank)
    with mismatch(job, "conv.norm'.*LayerDrop"):
        for _ in range(3):
            net(torch.randn(2, 32, 80)).last_hidden_state.sum().backward()

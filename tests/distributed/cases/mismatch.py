"""Ranks that add up the sums of different layers are told. Run on two ranks."""

import contextlib
import copy
import gc
import time
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode
from worlds import world

import syncnorm


class Net(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.stem, self.left, self.right = nn.Linear(3, 3), norm(3), norm(3)

    def forward(self, x, is_swapped=False):
        first, second = (self.right, self.left) if is_swapped else (self.left, self.right)
        return second(first(self.stem(x)).relu()).square().sum()


@contextlib.contextmanager
def mismatches(job):
    """Gives a list, which at the end holds the messages."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
        if job.device.type == "cuda":  # No further call comes, so the watchdog must speak.
            torch.cuda.synchronize()
            time.sleep(2)
    found += [str(w.message) for w in caught if w.category is syncnorm.RankMismatchWarning]


def assert_only_a_swap_is_named(job, model):
    x = torch.randn(4, 3, device=job.device)
    for swaps in (False, True):
        with mismatches(job) as found:
            model(x, swaps and job.rank == 1).backward()
        assert bool(found) == swaps
    assert all("'left'" in each or "'right'" in each for each in found)
    assert "dropped at random" in found[0]


def converted(job):
    return syncnorm.convert_sync_batchnorm(Net().to(job.device))


def case_converted(job):
    assert_only_a_swap_is_named(job, converted(job))


def case_built_from_our_layers(job):
    assert_only_a_swap_is_named(job, Net(syncnorm.SyncBatchNorm).to(job.device))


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
    for backend in ("aot_eager", "inductor"):
        torch.compiler.reset()
        net = Net(syncnorm.SyncBatchNorm).to(job.device)
        assert_only_a_swap_is_named(job, torch.compile(net, backend=backend))


def case_under_a_dispatch_mode(job):
    net = converted(job)
    with FlopCounterMode(display=False):
        assert_only_a_swap_is_named(job, net)


def case_layers_whose_input_needs_no_gradient(job):
    net = converted(job)
    with mismatches(job) as found:
        (net.left, net.right)[job.rank](torch.randn(4, 3, device=job.device)).sum().backward()
    assert f"layer '{('left', 'right')[job.rank]}'" in found[0]


def case_extra_models_and_unnamed_layers_are_no_alarm(job):
    extras = [copy.deepcopy(converted(job)) for _ in range(2 * job.rank)]
    net, x = converted(job), torch.randn(4, 3, device=job.device, requires_grad=True)
    alone = syncnorm.SyncBatchNorm(3, device=job.device)
    with mismatches(job) as found:
        (extras[0] if extras else net)(x).backward()
        (alone, net.left)[job.rank](x).sum().backward()
    assert not found


def case_parakeet_with_layer_drop(job):
    transformers = pytest.importorskip("transformers", reason="needs the stacks extra")
    if job.device.type == "cuda":
        pytest.skip("the stall that follows would end the process")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "subsampling_conv_channels": 4}
    config = transformers.ParakeetEncoderConfig(
        num_hidden_layers=24, num_attention_heads=2, **sizes
    )
    net = syncnorm.convert_sync_batchnorm(transformers.ParakeetEncoder(config))
    with world(job, timeout=3), mismatches(job) as found:
        torch.manual_seed(job.rank)
        with contextlib.suppress(RuntimeError):  # The rank that drops fewer is left waiting.
            for _ in range(3):
                net(torch.randn(2, 32, 80)).last_hidden_state.sum().backward()
    assert "conv.norm'" in found[0] and "LayerDrop" in found[0]

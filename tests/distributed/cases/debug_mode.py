"""Debug mode explains what would otherwise hang, or mix statistics. Run on three ranks."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from batch_norm_case import check, make_layer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from whole_batch import assert_same_state, batches, conv_net, train_beside

import syncnorm
from syncnorm._torch.distributed import store_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = (syncnorm.SyncBatchNorm(3) for _ in range(3))

    def forward(self, x, branch="left"):
        return getattr(self, branch)(self.stem(x)).sum()


def warm_net(job):
    """After one step, so that no rank is late from compiling."""
    net, x = Net().to(job.device), batches(job, 0, torch.float32)[job.rank]
    with syncnorm.debug(net):
        net(x).backward()
    dist.all_reduce(torch.zeros(1, device=job.device))
    if job.device.type == "cuda":
        torch.cuda.synchronize()
    return net, x


@contextmanager
def mismatch(model, *fragments, timeout=2):
    with (
        pytest.raises(syncnorm.RankMismatchError) as raised,
        syncnorm.debug(model, timeout=timeout),
    ):
        yield
    for fragment in (*fragments, "syncnorm.local", "throw_on_early_termination"):
        assert fragment in str(raised.value), str(raised.value)


def case_ranks_in_step_train_as_ever_and_the_store_does_not_grow(job):
    net, reference = syncnorm.convert_sync_batchnorm(conv_net(job.device)), conv_net(job.device)
    model, store, keys = DistributedDataParallel(net), store_of(dist.group.WORLD), []
    with syncnorm.debug(model):
        for _ in range(2):
            train_beside(job, model, reference, steps=3)
            keys.append(store.num_keys())
        train_beside(job, model, reference, steps=1)
    assert keys[0] == keys[1]
    assert_same_state(net, reference)


def case_only_rank_0_validates_in_training_mode(job):
    net, x = warm_net(job)
    if job.rank == 0:
        with mismatch(
            net, "rank 0: at layer 'stem', forward, 3 channels", "ranks 1, 2: did not arrive"
        ):
            net(x)


def case_only_rank_0_validates_through_ddp(job):
    net, x = warm_net(job)
    model = DistributedDataParallel(net)
    if job.rank == 0:
        with mismatch(model, "DDP's buffer broadcast, ahead of layer 'stem'"), torch.no_grad():
            model(x)


def case_branches_through_layers_of_equal_width(job):
    net, x = warm_net(job)
    with mismatch(net, "ranks 0, 2: at layer 'left'", "rank 1: at layer 'right'", timeout=30):
        net(x, "right" if job.rank == 1 else "left")


def case_one_rank_runs_out_of_data(job):
    net, x = warm_net(job)
    if job.rank != 2:
        with mismatch(net, "rank 2: did not arrive; last seen at layer 'left', backward"):
            net(x)


def case_one_rank_is_in_eval_mode(job):
    net, x = warm_net(job)
    if job.rank == 1:
        with syncnorm.debug(net):
            net.eval()(x)
    else:
        with mismatch(net, "layer 'stem', forward", "rank 1: did not arrive"):
            net(x)


def case_one_rank_skips_backward(job):
    net, x = warm_net(job)
    places = "rank 0: at layer 'stem', forward", "ranks 1, 2: at layer 'left', backward"
    with mismatch(net, *places, timeout=30):
        for _ in range(2):
            loss = net(x)
            if job.rank != 0:
                loss.backward()


def case_compiled_model(job):
    net, x = warm_net(job)
    model = torch.compile(net, backend="aot_eager")
    model(x).backward()
    with mismatch(net, "rank 1: at layer 'right'", timeout=60):
        model(x, "right" if job.rank == 1 else "left")


def case_subgroup(job):
    layer = make_layer(3, job.device, process_group=dist.new_group([1, 2]))
    model, parts = nn.ModuleDict({"head": layer}), batches(job, 0, torch.float32)[1:]
    if job.rank > 0:
        with syncnorm.debug(model):
            check(layer, parts, job.rank - 1)
    if job.rank == 2:
        with mismatch(model, "rank 1: did not arrive", "rank 2: at layer 'head'"):
            layer(parts[0])


def case_join_is_the_cure_for_uneven_data(job):
    model = DistributedDataParallel(syncnorm.convert_sync_batchnorm(conv_net(job.device)))
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        for step in range(1 + job.rank):
            model(batches(job, step)[job.rank]).sum().backward()
    assert model.module[1].num_batches_tracked == 1

"""Who takes part, and on which communicator. Run on four ranks."""

import gc
import os
import socket
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from batch_norm_case import check, make_layer
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel
from whole_batch import assert_same_state, batches, conv_net, loss_of, train_beside
from worlds import meet, world

import syncnorm
from syncnorm._distributed import groups
from syncnorm._distributed.routing import exchange_of
from syncnorm._torch.distributed import set_timeout


def carrier(job):
    return exchange_of(groups.DEFAULT, job.device.index if job.device.type == "cuda" else -1).group


def check_among(job, ranks, call=None, **options):
    parts, layer = batches(job, 0, torch.float32), make_layer(3, job.device, **options)
    calls = {"call": lambda x, residual: call(layer)(x)} if call else {}
    check(layer, [parts[rank] for rank in ranks], ranks.index(job.rank), **calls)


def pair_of(job):
    return [job.rank & 2, job.rank & 2 | 1]


def case_own_and_shared_give_the_same_bits(job):
    states = []
    for setting in (" Own ", "SHARED"):
        with world(job, setting), torch.backends.cudnn.flags(enabled=True, deterministic=True):
            net, reference = (
                syncnorm.convert_sync_batchnorm(conv_net(job.device)),
                conv_net(job.device),
            )
            train_beside(job, DistributedDataParallel(net), reference)
            assert_same_state(net, reference)
            assert (carrier(job) is dist.group.WORLD) == (setting == "SHARED")
            states.append(net.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def case_own_group_ends_with_the_default_one_and_a_graph_finds_the_next(job):
    torch.compiler.reset()
    compiled, made = torch.compile(lambda layer, x: layer(x), backend="aot_eager"), []
    for setting, ranks in ("own", [0, 1, 2, 3]), ("2", pair_of(job)):
        with world(job, setting):
            check_among(job, ranks, lambda layer: lambda x: compiled(layer, x))
            made.append(weakref.ref(carrier(job)))
    gc.collect()
    assert [group() for group in made] == [None, None]


def case_later_groups_keep_their_names_though_only_some_ranks_have_ours(job):
    names = []
    for has_layers in (False, job.rank < 2):  # As in the first stage of a pipeline.
        with world(job, "2"):
            if has_layers:
                check_among(job, [0, 1])
            later = [dist.new_group(use_local_synchronization=local) for local in (False, True)]
            for group in later:
                dist.all_reduce(ones := torch.ones(1, device=job.device), group=group)
                assert ones == 4
            names.append([group.group_name for group in later])
    assert names[0] == names[1]


def case_groups_of_two_and_of_one(job):
    bound = {"device_id": job.device} if job.device.type == "cuda" else {}
    with world(job, "2", **bound):
        check_among(job, pair_of(job))
        check_among(job, [0, 1, 2, 3], process_group=dist.group.WORLD)
    with world(job, "1"):
        check_among(job, [job.rank])


def case_nodes_by_torchrun_and_by_host_name(job):
    layout = {"LOCAL_RANK": str(job.rank % 2), "LOCAL_WORLD_SIZE": "2"}
    with world(job, "node"), mock.patch.dict(os.environ, layout):
        check_among(job, pair_of(job))
    with world(job, "node"), mock.patch.dict(os.environ):
        del os.environ["LOCAL_WORLD_SIZE"]
        with mock.patch.object(socket, "gethostname", lambda: f"host {job.rank % 2}"):
            check_among(job, [job.rank % 2, job.rank % 2 + 2])


def case_checkpoint_holds_the_first_groups_running_statistics(job):
    with world(job, "2"):
        net, reference = syncnorm.convert_sync_batchnorm(conv_net(job.device)), conv_net(job.device)
        model, parts = DistributedDataParallel(net), batches(job, 0)
        for _ in range(2):
            loss_of(model(parts[job.rank])).backward()
            reference(torch.cat(parts[:2]))
        if job.rank == 0:
            assert_same_state(net, reference)
        del model


def case_size_that_does_not_divide_moves_nothing(job):
    with world(job, "3"):
        layer = syncnorm.SyncBatchNorm(3, device=job.device)
        with pytest.raises(ValueError, match=r"SYNCNORM_GROUP is 3.*world size of 4"):
            layer(batches(job, 0, torch.float32)[0])
        assert layer.num_batches_tracked == 0


def case_all_share_if_one_rank_asks_to(job):
    with world(job, "shared" if job.rank == 2 else "own"):
        check_among(job, [0, 1, 2, 3])
        assert carrier(job) is dist.group.WORLD


def case_ranks_that_want_other_members_are_told(job):
    """Whether they come first, and so have already found each other, or last."""
    for late in ((2, 3), (0, 1)):
        with world(job, "own" if job.rank < 2 else "2", timeout=20):
            time.sleep(0.5 * (job.rank in late))
            if job.rank < 2:
                with pytest.raises(ValueError, match="the same on all ranks"):
                    check_among(job, [0, 1, 2, 3])
            else:
                check_among(job, [2, 3])


def case_bad_input_and_tracing_on_one_rank_wait_for_nobody(job):
    with world(job):
        if job.rank == 0:
            with pytest.raises(ValueError, match="channels"):
                make_layer(4, job.device)(batches(job, 0, torch.float32)[0])
            with FakeTensorMode():
                make_layer(3, job.device)(torch.empty(2, 3, device=job.device)).sum().backward()
        meet(job)
        check_among(job, [0, 1, 2, 3])


def case_pipeline_with_two_ranks_to_a_stage(job):
    if job.device.type == "cuda":
        pytest.skip("torch's pipelines want a GPU for each rank")
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage, replica = divmod(job.rank, 2)
    reference, parts = conv_net(job.device), batches(job, 0, sizes=[4])[:2]
    layers = slice(3, None) if stage else slice(3)
    with world(job, "2"):
        pipe, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        net, x = syncnorm.convert_sync_batchnorm(conv_net(job.device)[layers]), parts[replica]
        # Without examples, the stage would run an extra batch to find its shapes.
        examples = x[:2], torch.zeros(2, 8, 6, 6).to(x).requires_grad_(), x[:2, :2].clone()
        inputs, outputs = examples[stage], examples[stage + 1].requires_grad_()
        mine = PipelineStage(net, stage, 2, job.device, inputs, outputs, group=pipe)
        schedule = ScheduleGPipe(mine, 2, lambda output, _: loss_of(output))
        schedule.step(target=x) if stage else schedule.step(x)
        del mine, schedule, pipe
    for halves in zip(*(each.chunk(2) for each in parts), strict=True):
        reference(torch.cat(halves))
    assert_same_state(net, reference[layers])


def case_rank_that_never_reaches_the_first_layer(job):
    with world(job):
        net = nn.ModuleDict({"stem": nn.BatchNorm1d(3)}).to(job.device)
        net = syncnorm.convert_sync_batchnorm(net)
        if job.rank != 3:
            message = r"(?s)\[3\] did not reach layer 'stem'.*within 1 s.*SYNCNORM_GROUP=shared"
            with (
                mock.patch("syncnorm._torch.distributed.timeout_of", lambda _: 1),
                pytest.raises(syncnorm.RankMismatchError, match=message),
            ):
                net.stem(torch.randn(4, 3, device=job.device))
        assert net.stem.num_batches_tracked == 0


def case_rank_with_one_batch_fewer_on_gloo(job):
    if job.device.type == "cuda":
        pytest.skip("on NCCL the watchdog ends the job")
    if torch.__version__ < "2.9":
        pytest.skip("this torch's gloo keeps the timeout that it was made with")
    for broadcasts in (True, False):
        with world(job):
            net = syncnorm.convert_sync_batchnorm(conv_net(job.device))
            model, x = (
                DistributedDataParallel(net, broadcast_buffers=broadcasts),
                batches(job, 0)[0],
            )
            for _ in range(2):
                loss_of(model(x)).backward()
            set_timeout(dist.group.WORLD, timedelta(seconds=1))
            start = time.monotonic()
            if job.rank != 0:
                with pytest.raises(RuntimeError, match=r"(?s)layer '1'.*usual causes.*join"):
                    model(x)
            assert time.monotonic() - start < 20
            del model


class Managed(dist.ProcessGroup):
    """Like torchft's group, it has no store and torch does not know it."""

    def allreduce(self, tensors, options):
        return dist.group.WORLD.allreduce(tensors, options)

    def getBackendName(self):
        return "managed-nccl"


def case_group_without_a_store(job):
    check_among(job, [0, 1, 2, 3], process_group=Managed(job.rank, job.ranks))

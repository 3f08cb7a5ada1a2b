"""A join with torch's and our own features. Run on three ranks."""

import copy
import warnings
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from oracle import assert_close
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from uneven_data import check_epochs, ddp_net, run_epoch, run_reference, sgd
from whole_batch import assert_same_state, batches, conv_net, loss_of
from worlds import meet, world

import syncnorm
from syncnorm._torch.distributed import set_timeout

EPOCHS = [1, 3, 2], [3, 0, 2]


def case_joins_own_options_and_a_step_afterwards(job):
    model = ddp_net(job)
    assert syncnorm.joinable(model) is model
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        check_epochs(job, model, EPOCHS, divide_by_initial_world_size=False)
        loss_of(model(batches(job, 0)[job.rank])).backward()
        check_epochs(job, ddp_net(job), [[2, 2, 2]], enable=False)
    model = ddp_net(job)
    with pytest.raises(RuntimeError, match="exhausted"):
        run_epoch(job, model, 1 + job.rank, model.join(throw_on_early_termination=True))


def case_no_sync(job):
    check_epochs(job, ddp_net(job), [[2, 6, 4], [4, 0, 2]], every=2)


def case_fused(job):
    model = ddp_net(job, syncnorm.fuse_activations)
    check_epochs(job, model, EPOCHS)
    assert job.rank == 1 or syncnorm.fusion_report(model.module)["1"] == "fused: relu"


def case_compiled(job):
    for backend in ("aot_eager", "inductor"):
        torch.compiler.reset()
        model = ddp_net(job, lambda net, b=backend: torch.compile(net, backend=b, fullgraph=True))
        check_epochs(job, model, EPOCHS, model.module._orig_mod)
    model = ddp_net(job)
    compiled = syncnorm.joinable(torch.compile(model, backend="aot_eager"))
    check_epochs(job, model, EPOCHS, call=compiled)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        x = checkpoint(self[1], self[0](x), use_reentrant=True)
        return checkpoint(nn.Sequential(*[*self][2:]), x, use_reentrant=False)


def case_checkpointing(job):
    check_epochs(job, ddp_net(job, lambda net: Checkpointed(*net)), EPOCHS)


def case_masks(job):
    lengths, layer = EPOCHS[0], syncnorm.SyncBatchNorm(3, device=job.device, dtype=torch.float64)
    model = DistributedDataParallel(layer)
    reference = nn.BatchNorm2d(3, device=job.device, dtype=torch.float64)
    with model.join():
        for step in range(lengths[job.rank]):
            x = batches(job, step)[job.rank]
            mask = (torch.arange(6, device=job.device) < 4).expand(len(x), 6, 6)
            model(x, mask=mask).sum().backward()
    for step in range(3):
        reference(
            torch.cat(
                [x[..., :4] for x, n in zip(batches(job, step), lengths, strict=True) if step < n]
            )
        )
    assert_same_state(layer, reference)


def case_two_models(job):
    whole, reference = syncnorm.convert_sync_batchnorm(conv_net(job.device)), conv_net(job.device)
    halves = [DistributedDataParallel(part) for part in (whole[:3], whole[3:])]
    both = nn.Sequential(*halves)
    for lengths in EPOCHS:  # A finished rank shadows the models one after the other.
        with Join(halves):
            for step in range(lengths[job.rank]):
                for half in halves:
                    x = batches(job, step)[job.rank]
                    loss_of(
                        half(x if half is halves[0] else x.repeat(1, 3, 1, 1)[:, :8])
                    ).backward()
                sgd(both).step(), both.zero_grad()
        for step in range(3):
            x = torch.cat([x for x, n in zip(batches(job, step), lengths, strict=True) if step < n])
            losses = loss_of(reference[:3](x)), loss_of(reference[3:](x.repeat(1, 3, 1, 1)[:, :8]))
            (sum(losses) / job.ranks).backward()
            sgd(reference).step(), reference.zero_grad()
    assert_same_state(whole, reference)


def case_teacher_outside_ddp_that_runs_first(job):
    model, lengths = ddp_net(job), EPOCHS[0]
    teacher, reference = copy.deepcopy(model.module), conv_net(job.device)

    def call(x):
        with torch.no_grad():
            teacher(x)
        return model(x)

    check_epochs(job, model, [lengths], call=call)
    for step in range(lengths[job.rank]):
        reference(
            torch.cat([x for x, n in zip(batches(job, step), lengths, strict=True) if step < n])
        )
    assert_same_state(teacher, reference)


def case_teacher_beside_a_model_without_norms_and_a_join_that_stops_all(job):
    teacher = syncnorm.convert_sync_batchnorm(conv_net(job.device))
    model = syncnorm.joinable(DistributedDataParallel(conv_net(job.device)[6]))
    for stops_all in (False, True):
        join = model.join(throw_on_early_termination=stops_all)
        with pytest.raises(RuntimeError, match="exhausted") if stops_all else nullcontext():
            run_epoch(job, model, 1 + job.rank, join, call=lambda x: model(teacher[:6](x).detach()))
    assert teacher[1].num_batches_tracked == 1 + job.rank + min(2, 1 + job.rank)


def case_subgroups(job):
    """Ranks 0 and 2 are one group, and rank 1 another."""
    teams, lengths = ([0, 2], [1]), [1, 2, 3]
    group = [dist.new_group(team) for team in teams][job.rank % 2]
    net = syncnorm.convert_sync_batchnorm(conv_net(job.device), group)
    model = DistributedDataParallel(net, broadcast_buffers=False)
    run_epoch(job, model, lengths[job.rank])
    reference = conv_net(job.device)
    for step in range(3):
        for team in teams:
            if parts := [batches(job, step)[rank] for rank in team if step < lengths[rank]]:
                for norm in (reference[1], reference[4]):  # The last rank's statistics are kept.
                    norm.track_running_stats = 2 in team
                (loss_of(reference(torch.cat(parts))) / job.ranks).backward()
        sgd(reference).step(), reference.zero_grad()
    assert_same_state(net, reference)


def case_each_setting_of_the_group(job):
    for setting in ("shared", "node", "3"):
        with world(job, setting):
            check_epochs(job, ddp_net(job), [[0, 2, 1], [2, 1, 2]])


def case_patched_and_in_debug_mode(job):
    syncnorm.patch()
    try:
        model = DistributedDataParallel(
            nn.SyncBatchNorm.convert_sync_batchnorm(conv_net(job.device))
        )
        with syncnorm.debug(model):
            check_epochs(job, model, EPOCHS)
    finally:
        syncnorm.unpatch()


def case_accelerate(job):
    accelerate = pytest.importorskip("accelerate", reason="needs the stacks extra")
    if job.device.type == "cuda":
        pytest.skip("it wants a GPU for each rank")
    accelerator, model, reference = (
        accelerate.Accelerator(cpu=True),
        ddp_net(job),
        conv_net("cpu"),
    )
    accelerator.state.distributed_type = (
        accelerate.DistributedType.MULTI_GPU
    )  # It joins only there.
    run_epoch(job, model, EPOCHS[0][job.rank], accelerator.join_uneven_inputs([model], False))
    run_reference(job, reference, EPOCHS[0])
    assert_same_state(model.module, reference)


def case_error_inside_leaves_all_ranks_synchronised_afterwards(job):
    model = ddp_net(job)
    with pytest.raises(KeyError), model.join():
        raise KeyError
    parts = batches(job, 0)
    exact = conv_net(job.device)(torch.cat(parts)).split([len(x) for x in parts])[job.rank]
    assert_close(model.module(parts[job.rank]), exact, "the output", tolerance=1e-9)


def case_layer_with_ranks_outside_the_join_is_refused(job):
    pair = dist.new_group([0, 1])
    if job.rank < 2:
        with pytest.raises(RuntimeError, match="layer '1' is synchronised with ranks that are not"):
            run_epoch(job, ddp_net(job, process_group=pair), 1)


def case_graph_that_holds_the_group_is_refused_on_every_rank(job):
    if job.device.type != "cuda":
        pytest.skip("needs a GPU")
    model, x, graph = ddp_net(job), batches(job, 0)[job.rank], torch.cuda.CUDAGraph()
    other = copy.deepcopy(model.module)
    other(x)
    if job.rank == 1:
        with torch.no_grad(), torch.cuda.graph(graph):
            other(x)
    with pytest.raises(RuntimeError, match="on rank 1, a CUDA graph has captured"):
        run_epoch(job, model, job.rank)
    del graph
    torch.cuda.synchronize()


def case_rank_that_stops_answering_ends_the_others_within_the_timeout(job):
    if job.device.type == "cuda" or torch.__version__ < "2.9":
        pytest.skip("the finished rank waits in torch's own loop, whose timeout must be gloo's")
    with world(job):
        model = ddp_net(job)
        with pytest.raises((RuntimeError, KeyError)) as raised, model.join():
            loss_of(model(batches(job, 0)[job.rank])).backward()
            meet(job)
            set_timeout(dist.group.WORLD, timedelta(seconds=2))
            if job.rank == 1:
                raise KeyError
            if job.rank == 2:
                model(batches(job, 1)[job.rank])
        assert job.rank != 2 or "did not reach the join's next step, or its end, within 2 s" in str(
            raised.value
        )
        del model, raised


def case_bad_arguments(job):
    with pytest.raises(TypeError, match="ddp must be a DistributedDataParallel"):
        syncnorm.joinable(conv_net(job.device))
    model = DistributedDataParallel(conv_net(job.device))
    model.module[1] = nn.SyncBatchNorm(8)
    with pytest.raises(ValueError, match="layer '1' of ddp is torch's own"):
        syncnorm.joinable(model)

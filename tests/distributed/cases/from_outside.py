"""`patch(convert=True)`, and conversion of layers with a forward of their own. Run on two ranks."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from odd_norms import ByHand, odd_net, parametrised, with_instance_forward
from oracle import assert_close
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from whole_batch import assert_same_state, batches, conv_net, loss_of, reference_backward
from worlds import world

import syncnorm

MORE = [
    lambda c: parametrised(nn.BatchNorm2d(c)),
    lambda c: with_instance_forward(nn.BatchNorm2d(c)),
]


@contextlib.contextmanager
def converting(**options):
    """Gives what this rank prints."""
    torch.compiler.reset()
    syncnorm.patch(convert=True, **options)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            yield said
    finally:
        syncnorm.unpatch()


def assert_said(job, said, *lines):
    found = [line for line in said.getvalue().splitlines() if line.startswith("syncnorm:")]
    assert found == [f"syncnorm: {line}" for line in lines if job.rank == 0], found


def follow(job, model, net, reference, steps=2):
    """The reference is one process with the whole batch. No DDP wraps it, so it stays plain."""
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (net, reference)]
    for step in range(steps):
        parts = batches(job, step)
        loss_of(model(parts[job.rank])).backward(), reference_backward(reference, parts)
        for each in optimisers:
            each.step(), each.zero_grad()


def check_follows(job, model, net, reference):
    follow(job, model, net, reference)
    assert_same_state(net, reference)


def case_every_kind_of_layer_on_both_routes(job):
    for is_converted in (False, True):
        with contextlib.nullcontext() if is_converted else converting():
            net, reference = odd_net(job.device, MORE), odd_net(job.device, MORE)
            classes = [type(each).__name__ for each in net.modules()]
            model = DistributedDataParallel(
                syncnorm.convert_sync_batchnorm(net) if is_converted else net
            )
            check_follows(job, model, net, reference)
            x = batches(job, 5)[0]
            assert_close(net.eval()(x), reference.eval()(x), tolerance=1e-9)
            syncnorm.revert_sync_batchnorm(net)
            assert classes == [type(each).__name__ for each in net.modules()]
        assert [{*vars(m)} for m in net.modules()] == [{*vars(m)} for m in reference.modules()]


def case_timms_layers_with_activations(job):
    layers = pytest.importorskip("timm.layers", reason="needs the stacks extra")
    more = [layers.BatchNormAct2d, lambda c: layers.BatchNormAct2d(c, act_layer=nn.ELU)]
    with converting() as said:
        net, reference = odd_net(job.device, more), odd_net(job.device, more)
        check_follows(job, DistributedDataParallel(net), net, reference)
        with pytest.raises(AssertionError, match="4D input"):
            net[-3](torch.ones(2, 4, 3).to(net[0].weight))
    assert_said(job, said, "7 of 7 batch norms are synchronised, and 1 are fused")


def case_fused_compiled_and_checkpointed(job):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = checkpoint(self[1], self[0](x), use_reentrant=True)
            return checkpoint(nn.Sequential(*[*self][2:]), x, use_reentrant=False)

    with converting(fuse=True):
        for make in (conv_net, odd_net):
            net = make(job.device)
            check_follows(job, DistributedDataParallel(net), net, make(job.device))
            assert make is odd_net or syncnorm.fusion_report(net)["1"] == "fused: relu"
    with converting():
        net, reference = odd_net(job.device), odd_net(job.device)
        is_whole = torch.__version__ >= "2.12"  # Before, `unflatten` under a mode breaks the graph.
        compiled = torch.compile(net, backend="aot_eager", fullgraph=is_whole)
        for each in (compiled, reference):  # A graph from before the wrap must not be used after.
            each(batches(job, 0)[job.rank].clone()), each.load_state_dict(each.state_dict())
        net.load_state_dict(odd_net(job.device).state_dict())
        check_follows(job, DistributedDataParallel(compiled), net, odd_net(job.device))
        net = Checkpointed(*odd_net(job.device))
        check_follows(job, DistributedDataParallel(net), net, odd_net(job.device))


def case_join_masked_and_local(job):
    with converting():
        net, reference, parts = conv_net(job.device)[:2], conv_net(job.device)[:2], batches(job, 0)
        model, x = DistributedDataParallel(net), parts[job.rank]
        with model.join(), syncnorm.masked(model, (torch.arange(6) < 4).expand(len(x), 6, 6)):
            for _ in range(1 + job.rank):
                model(x).sum().backward()
        for whole in (torch.cat(parts), parts[1]):
            reference[1](reference[0](whole)[..., :4])
        assert_same_state(net, reference)
        if job.rank == 0:
            with syncnorm.local(model):
                assert_close(net(x), reference(x))
        assert pickle.dumps(net[1]).count(b"mask") == 0


def case_copies_are_local_and_files_do_not_name_us(job):
    with converting(fuse=True):
        net, x = odd_net(job.device, MORE[1:]), batches(job, 0)[job.rank]
        model = DistributedDataParallel(net)
        model(x).sum().backward()
        assert b"syncnorm" not in pickle.dumps(net) + pickle.dumps(model)
        if job.rank == 0:  # A collective would stall.
            for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
                assert_close(twin(x), odd_net(job.device, MORE[1:])(x))
            assert "SyncBatchNorm" not in copy.copy(net[1])(net[0](x)).grad_fn.name()
        with pytest.raises(ValueError, match="expected 4D input"):
            net[1](x[0])


def case_unpatch_leaves_every_class_as_it_was(job):
    net = odd_net(job.device)
    classes = {cls for each in net.modules() for cls in type(each).__mro__}

    def members():
        return {
            (c, k, id(v))
            for c in classes
            for k, v in vars(c).items()
            if k[:2] != "__" or callable(v)
        }

    before = members()
    with converting(fuse=True):
        DistributedDataParallel(net)(batches(job, 0)[job.rank]).sum().backward()
    assert members() == before


def case_layers_take_the_group_of_their_wrapper(job):
    group, _ = dist.new_subgroups(1)
    mesh = init_device_mesh(job.device.type, (job.ranks, 1), mesh_dim_names=("model", "data"))
    with converting():
        for wrap in (
            lambda net: DistributedDataParallel(net, process_group=group),
            lambda net: fully_shard(net, mesh=mesh["data"]),
        ):
            x = batches(job, 0)[job.rank]
            assert_close(wrap(conv_net(job.device))(x), conv_net(job.device)(x))


def case_both_fsdps(job):
    mesh = init_device_mesh(job.device.type, (job.ranks,))

    def second(net):
        fully_shard(net[3], mesh=mesh)
        return fully_shard(net, mesh=mesh)

    for wrap in (second, lambda n: FullyShardedDataParallel(n, device_id=job.device)):
        for fuses in (False, True):
            with converting(fuse=fuses) as said:
                model, reference = wrap(net := conv_net(job.device)), conv_net(job.device)
                follow(job, model, model, reference)
                assert_close(net[4].running_var, reference[4].running_var, tolerance=1e-9)
                fused = sum(
                    each.startswith("fused") for each in syncnorm.fusion_report(net).values()
                )
            lines = [each for each in said.getvalue().splitlines() if each.startswith("syncnorm:")]
            if job.rank == 0:
                assert lines[0].endswith(
                    f"2 of 2 batch norms are synchronised, and {fused} are fused"
                )
                assert len(lines) == 1 + (fuses and fused < 2), lines


def case_layer_that_fsdp_has_sharded_is_converted(job):
    mesh, net = init_device_mesh(job.device.type, (job.ranks,)), conv_net(job.device)
    fully_shard(net[1], mesh=mesh), fully_shard(net, mesh=mesh)
    before, reference = type(net[1]), conv_net(job.device)
    follow(job, syncnorm.convert_sync_batchnorm(net), net, reference)
    assert_close(net[1].running_var, reference[1].running_var, tolerance=1e-9)
    assert isinstance(net[1], syncnorm.SyncBatchNorm)
    assert type(syncnorm.revert_sync_batchnorm(net)[1]) is before


def case_status_comes_after_the_first_training_pass_and_names_what_is_left(job):
    with converting() as said:
        net = nn.Sequential(*conv_net(job.device), ByHand(2).to(job.device, torch.float64))
        model, x = DistributedDataParallel(net), batches(job, 0)[job.rank]
        with torch.no_grad():
            model.eval()(x)
        assert_said(job, said)
        model.train(), net[4].eval()
        for _ in range(2):
            model(x).sum().backward()
    assert_said(
        job,
        said,
        "1 of 3 batch norms are synchronised, and 0 are fused",
        "not synchronised: '7' (its forward calls neither F.batch_norm nor torch.batch_norm)",
    )


def case_status_under_a_wrapper_that_we_cannot_see(job):
    """As DeepSpeed's engine."""
    with world(job), converting(fuse=True) as said:
        net = nn.SyncBatchNorm.convert_sync_batchnorm(conv_net(job.device))
        follow(job, net, net, conv_net(job.device))
    reason = "neither DDP nor FSDP has wrapped the model: call fuse_activations"
    lines = (
        "2 of 2 batch norms are synchronised, and 0 are fused",
        f"not fused: '1', '4' ({reason})",
    )
    assert_said(job, said, *lines)


def case_scripted_layers_are_named_and_copies_can_be_scripted(job):
    if torch.__version__ >= "2.16":
        pytest.skip("this torch has no TorchScript")
    with converting() as said:
        model, x = DistributedDataParallel(conv_net(job.device)), batches(job, 0)[job.rank]
        scripted = DistributedDataParallel(torch.jit.script(copy.deepcopy(model.module)))
        assert_close(scripted(x), conv_net(job.device)(x))
    counts = "0 of 2 batch norms are synchronised, and 0 are fused"
    assert_said(job, said, counts, "not synchronised: '1', '4' (it is in TorchScript)")


def case_checkpoint_inside_a_forward_of_its_own_is_refused(job):
    class Inside(nn.BatchNorm1d):
        def forward(self, x):
            call = lambda x: nn.functional.batch_norm(x, None, None, training=True)  # noqa: E731
            return checkpoint(call, x, use_reentrant=True)

    layer = syncnorm.convert_sync_batchnorm(Inside(3))
    with pytest.raises(RuntimeError, match="Put the checkpoint around the layer"):
        layer(torch.ones(2, 3, requires_grad=True))


def case_one_rank_overflows_under_a_loss_scaler(job):
    for momentum in (0.1, None):
        with converting():
            net, reference = conv_net(job.device, torch.float32), conv_net(job.device)
            for each in (*net, *reference):
                each.momentum = momentum
            model, optimiser = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), lr=0)
            scaler = torch.amp.GradScaler(job.device.type, 8.0)
            for step in range(3):
                parts = batches(job, step, torch.float32)
                with torch.autocast(job.device.type, torch.float16):
                    loss = loss_of(
                        model(parts[job.rank] * (1e9 if step * job.rank == 1 else 1)).float()
                    )
                scaler.scale(loss).backward(), scaler.step(optimiser), scaler.update()
                optimiser.zero_grad()
                if step != 1:
                    reference(torch.cat(parts).double())
        assert scaler.get_scale() == 4 and net[1].num_batches_tracked == (3 if momentum else 2)
        mine = torch.cat([net[1].running_mean, net[4].running_var])
        assert_close(
            mine, torch.cat([reference[1].running_mean, reference[4].running_var]), tolerance=5e-3
        )
        dist.all_gather(everyones := [torch.empty_like(mine) for _ in range(job.ranks)], mine)
        assert all(torch.equal(mine, each) for each in everyones)

"""Training across ranks: DDP and its options, FSDP2, double backward, copies and files."""

import copy
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from batch_norm_case import check, compare, expect, make_layer
from oracle import assert_close, channels_last, random
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from whole_batch import (
    assert_same_state,
    batches,
    conv_net,
    loss_of,
    reference_backward,
    train_beside,
)

import syncnorm


def converted(job, *group, dtype=torch.float64):
    return syncnorm.convert_sync_batchnorm(conv_net(job.device, dtype), *group)


def assert_same_gradients(model, reference, tolerance=1e-10):
    for (name, ours), exact in zip(model.named_parameters(), reference.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        assert_close(gradient, exact.grad, name, tolerance=tolerance)


def case_fifty_steps_follow_one_process(job):
    def follow(net):
        reference = conv_net(job.device)
        losses = train_beside(job, DistributedDataParallel(net), reference, steps=50)
        dist.all_reduce(losses)
        assert (losses[0] - losses[1]).abs().max() / job.ranks < 1e-6
        assert_same_state(net, reference, 1e-6)

    follow(converted(job))
    with pytest.raises(AssertionError):
        follow(conv_net(job.device))


def case_ddp_options(job):
    for options in [
        {"static_graph": True},
        {"find_unused_parameters": True},
        {"broadcast_buffers": False},
    ]:
        net, reference = syncnorm.fuse_activations(converted(job)), conv_net(job.device)
        train_beside(job, DistributedDataParallel(net, **options), reference)
        assert_same_state(net, reference)


def case_no_sync(job):
    model, reference = DistributedDataParallel(converted(job)), conv_net(job.device)
    for step, context in enumerate([model.no_sync, nullcontext]):
        with context():
            loss_of(model(batches(job, step)[job.rank])).backward()
        reference_backward(reference, batches(job, step))
    assert_same_gradients(model, reference)


def case_group_of_its_own_from_a_device_mesh(job):
    mesh = init_device_mesh(job.device.type, (1, job.ranks), mesh_dim_names=("model", "data"))
    net, reference = converted(job, mesh.get_group("data")), conv_net(job.device)
    train_beside(job, DistributedDataParallel(net), reference)
    assert_same_state(net, reference)


def case_fsdp2(job):
    model, reference, parts = converted(job), conv_net(job.device), batches(job, 0)
    syncnorm.fuse_activations(model)
    for part in (model[1], model):
        fully_shard(part, mesh=init_device_mesh(job.device.type, (job.ranks,)))
    loss_of(model(parts[job.rank])).backward()
    reference_backward(reference, parts)
    assert_same_gradients(model, reference)


def case_fsdp2_layer_called_outside_its_root(job):
    tail = syncnorm.FusedDropoutResidualLayerNorm(6, device=job.device)
    model = torch.nn.Sequential(make_layer(3, job.device), tail)
    fully_shard(model, mesh=init_device_mesh(job.device.type, (job.ranks,)))
    for layer in model:
        with pytest.raises(TypeError, match="weight is a DTensor, but input is not"):
            layer(batches(job, 0, torch.float32)[job.rank])
    assert model[0].num_batches_tracked == 0


def case_layer_norms_under_sequence_parallel(job):
    mesh = init_device_mesh(job.device.type, (job.ranks,))
    whole = random(3, 2 * job.ranks, 8, dtype=torch.float64, device=job.device)
    theirs = torch.nn.LayerNorm(8, device=job.device, dtype=torch.float64)
    exact = theirs(whole)
    exact.sin().sum().backward()
    fused = syncnorm.FusedDropoutResidualLayerNorm(8, device=job.device, dtype=torch.float64)
    for layer in (fused, syncnorm.convert_layer_norm(copy.deepcopy(theirs))):
        layer.zero_grad()
        layer = parallelize_module(layer, mesh, SequenceParallel())
        output = layer(whole.chunk(job.ranks, 1)[job.rank]).full_tensor()
        output.sin().sum().backward()
        assert_close(output, exact)
        assert_close(layer.weight.grad.full_tensor(), theirs.weight.grad)


def case_converted_layer_norms_under_both_fsdps(job):
    def make():
        return torch.nn.Sequential(
            conv_net(job.device), torch.nn.LayerNorm(6), torch.nn.RMSNorm(6)
        ).to(job.device, torch.float64)

    for wrap in (
        lambda m: fully_shard(m, mesh=init_device_mesh(job.device.type, (job.ranks,))),
        lambda m: FullyShardedDataParallel(m, device_id=job.device),
    ):
        model = wrap(syncnorm.convert_layer_norm(syncnorm.convert_sync_batchnorm(make())))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "syncnorm")
            losses = train_beside(job, model, make())
        dist.all_reduce(losses)
        assert_close(losses[0] / job.ranks, losses[1] / job.ranks, tolerance=1e-10)


def case_reverting_after_fully_shard(job):
    mesh, parts = init_device_mesh(job.device.type, (job.ranks,)), batches(job, 0)
    model, reference = fully_shard(converted(job), mesh=mesh), conv_net(job.device)
    assert_close(syncnorm.revert_sync_batchnorm(model)(parts[0]), reference(parts[0]))
    model = converted(job)
    fully_shard(model[4], mesh=mesh)
    with pytest.raises(ValueError, match=r"layer '4'.* fully_shard"):
        syncnorm.revert_sync_batchnorm(model)
    assert type(model[1]) is syncnorm.SyncBatchNorm


def case_fsdp1(job):
    model, reference = converted(job), conv_net(job.device)
    wrapped = FullyShardedDataParallel(model, device_id=job.device, use_orig_params=True)
    train_beside(job, wrapped, reference)
    with FullyShardedDataParallel.summon_full_params(wrapped):
        assert_same_state(model, reference)


def case_checkpointing_and_local(job):
    parts = batches(job, 0)
    for reentrant in (True, False):
        layer = make_layer(3, job.device, torch.float64)

        def call(x, layer=layer, reentrant=reentrant, **_):
            return checkpoint(lambda x: layer(x) * torch.ones_like(x), x, use_reentrant=reentrant)

        x = parts[job.rank].clone().requires_grad_()
        with syncnorm.local(layer):
            check(layer, [x], call=call)
            output = call(x)
        check(layer, parts, job.rank, call=call)
        with pytest.raises(RuntimeError, match=r"syncnorm\.local"):
            output.sum().backward()
        output = call(x)
        with syncnorm.local(layer), pytest.raises(RuntimeError, match=r"syncnorm\.local"):
            output.sum().backward()

        def with_a_local_pass_between(x, layer=layer, call=call, **_):
            output, before = call(x), copy.deepcopy(layer.state_dict())
            with syncnorm.local(layer), torch.no_grad():
                layer(x)
            for name, buffer in layer.named_buffers():
                buffer.data.copy_(before[name])
            return output

        check(layer, parts, job.rank, call=with_a_local_pass_between)
        in_local = syncnorm.local(layer)(layer.forward)
        check(
            layer,
            [x],
            call=lambda x, f=in_local, r=reentrant, **_: checkpoint(f, x, use_reentrant=r),
        )


def case_ranks_with_different_hooks_and_gradients(job):
    """Rank 0 offloads its activations, and rank 1's gradient has no memory."""
    layer, parts = (
        make_layer(3, job.device),
        [channels_last(x) for x in batches(job, 0, torch.float32)],
    )
    grads = [random(*parts[0].shape, device=job.device, seed=5), torch.zeros_like(parts[1])]
    exact, _ = expect(layer, parts, grads)
    x = parts[job.rank].clone().requires_grad_()
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if job.rank == 0 else nullcontext():
        output = layer(x)
    ((output * grads[0]) if job.rank == 0 else output.sgn()).sum().backward()
    compare(layer, exact, job.rank, x, output)


def case_fsdp2_with_bfloat16_weights_and_float32_buffers(job):
    layer, parts = make_layer(3, job.device), batches(job, 0, torch.bfloat16)
    exact, grads = expect(layer, parts)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    fully_shard(layer, mesh=init_device_mesh(job.device.type, (job.ranks,)), mp_policy=policy)
    layer.set_force_sum_reduction_for_comms(True)  # Asked for an average, gloo in torch 2.8 sums.
    output = layer(parts[job.rank])
    output.backward(grads[job.rank])
    assert output.dtype == torch.bfloat16 and layer.running_var.dtype == torch.float32
    assert_close(output, exact.output[job.rank])
    assert_close(layer.running_var, exact.running_var)
    average = sum(exact.grad_weight) / job.ranks
    assert_close(layer.weight.grad.full_tensor(), average, dtype=torch.bfloat16)


def case_checkpointing(job):
    for reentrant in (True, False):
        net, reference, parts = converted(job), conv_net(job.device), batches(job, 0)
        x = parts[job.rank].clone().requires_grad_()
        loss_of(checkpoint_sequential(net, 3, x, use_reentrant=reentrant)).backward()
        reference_backward(reference, parts)
        average_gradients(job, net)
        assert_same_gradients(net, reference)
        assert_same_state(net, reference)


def average_gradients(job, model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(job.ranks))


def case_gradient_penalty(job):
    def penalise(model, x, share):
        (gradient,) = torch.autograd.grad(loss_of(model(x.requires_grad_())), x, create_graph=True)
        (gradient.square().sum() * share).backward()

    for sizes in [(2, 5), (4, 0)]:
        net, reference = syncnorm.fuse_activations(converted(job)), conv_net(job.device)
        parts = batches(job, 0, sizes=sizes)
        penalise(net, parts[job.rank].clone(), 1)
        penalise(reference, torch.cat(parts), 1 / job.ranks)
        for parameter in net.parameters():  # torch gives an empty batch's convolutions none.
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
        average_gradients(job, net)
        assert_same_gradients(net, reference)


class Split(torch.autograd.Function):
    """This rank's rows of a tensor that all ranks hold; with `Join`, each other's backward."""

    @staticmethod
    def forward(ctx, whole):
        return whole.chunk(dist.get_world_size())[dist.get_rank()].clone()

    @staticmethod
    def backward(ctx, gradient):
        return Join.apply(gradient)


class Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        pieces = [part.new_empty(part.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(pieces, part.contiguous())
        return torch.cat(pieces)

    @staticmethod
    def backward(ctx, gradient):
        return Split.apply(gradient)


def case_gradgradcheck(job):
    layer = make_layer(2, job.device, torch.float64)
    whole = random(2 * job.ranks, 2, dtype=torch.float64, device=job.device).requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda x: Join.apply(layer(Split.apply(x), activation="silu")), [whole], fast_mode=True
    )


def case_eval_and_local_start_no_collective(job):
    """Only rank 0 runs these, so a collective would pair with the last call's and spoil it."""
    layer, inputs = make_layer(3, job.device, torch.float64), batches(job, 0)
    if job.rank == 0:
        check(copy.deepcopy(layer).eval(), inputs[:1])
        check(make_layer(3, job.device, track_running_stats=False).eval(), inputs[:1])
        with syncnorm.local(layer):
            check(layer, inputs[:1])
    check(layer, inputs, job.rank)


def case_ema_copy_and_update_bn(job):
    average, reference = AveragedModel(converted(job, dist.group.WORLD)), conv_net(job.device)
    assert average.module[1].process_group is dist.group.WORLD
    update_bn([batches(job, step)[job.rank] for step in range(3)], average)
    update_bn([torch.cat(batches(job, step)) for step in range(3)], reference)
    assert_same_state(average.module, reference)


def case_loaded_layer_never_syncs_over_another_group(job):
    group, _ = dist.new_subgroups(1)
    file = io.BytesIO()
    torch.save(make_layer(3, job.device, process_group=group), file)
    layer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    inputs = [batches(job, 0)[job.rank]]
    check(layer.eval(), inputs)
    with pytest.raises(RuntimeError, match=rf"saved with a process_group \(ranks \[{job.rank}\]\)"):
        layer.train()(inputs[0])
    check(syncnorm.convert_sync_batchnorm(layer, group), inputs)


def case_autocast_with_grad_scaler(job):
    net, reference = converted(job, dtype=torch.float32), conv_net(job.device)
    model, parts = DistributedDataParallel(net), batches(job, 0, torch.float32)
    scaler = torch.amp.GradScaler(job.device.type, 1024)
    with torch.autocast(job.device.type, torch.float16):
        loss = loss_of(model(parts[job.rank]).float())
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(net.parameters()))
    reference_backward(reference, parts)
    assert_same_gradients(net, reference, 0.05)


def case_step_needs_no_host_sync(job):
    if job.device.type != "cuda":
        pytest.skip("only a GPU can be waited for")
    net = syncnorm.fuse_activations(converted(job))
    net[1].momentum = None
    tail = syncnorm.SyncBatchNorm(2, inplace=True), syncnorm.FusedDropoutResidualLayerNorm(6, p=0.1)
    model = DistributedDataParallel(
        torch.nn.Sequential(syncnorm.SyncBatchNorm(3), net, *tail).to(job.device, torch.float64)
    )
    x = batches(job, 0)[job.rank]
    try:
        for mode in ("default", "default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            loss_of(model(x)).backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            x.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def case_copies_of_a_patched_layer_made_inside_local_synchronise(job):
    layer = make_layer(3, job.device, torch.float64, cls=torch.nn.SyncBatchNorm)
    with syncnorm.local(layer):
        twins = copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
        assert b"syncnorm" not in pickle.dumps(layer)
    syncnorm.patch()
    try:
        for twin in twins:
            check(twin, batches(job, 0), job.rank, call=lambda x, twin=twin, **_: twin(x))
    finally:
        syncnorm.unpatch()


def case_nested_checkpoints_on_another_thread_after_local(job):
    """That thread numbers the inner checkpoint's node itself, with a number from the stay."""
    layer, parts = make_layer(3, job.device, torch.float64), batches(job, 0)

    def nested(x):
        return checkpoint(lambda x: checkpoint(layer, x, use_reentrant=True), x, use_reentrant=True)

    def forward(x):
        with syncnorm.local(layer):
            for _ in range(50):
                x * 1
        return nested(x)

    x = parts[job.rank].clone().requires_grad_()
    exact, grads = expect(layer, parts)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        output = first.submit(forward, x).result()
        second.submit(output.backward, grads[job.rank]).result()
    assert_close(x.grad, exact.grad_input[job.rank])

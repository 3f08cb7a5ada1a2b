"""torch.compile across ranks."""

import re
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from batch_norm_case import check, compare, expect, make_layer, random_mask
from oracle import assert_close, random
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from whole_batch import (
    assert_same_state,
    batches,
    conv_net,
    fused_net,
    loss_of,
    reference_backward,
    train_beside,
)
from worlds import ALL_MUST_COMPILE, skip_through_peer_memory


def case_full_graph_inside_ddp_with_dynamic_shapes(job):
    net, reference = fused_net(job), conv_net(job.device)
    model = DistributedDataParallel(torch.compile(net, fullgraph=True, dynamic=True))
    train_beside(job, model, reference, steps=1, sizes=(4, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        train_beside(job, model, reference, steps=2, sizes=(7, 4))
    assert_same_state(net, reference)


def case_compile_around_ddp(job):
    net, reference = fused_net(job), conv_net(job.device)
    # Buckets so small that the compiler splits the graph at them.
    with mock.patch.object(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1000):
        model = torch.compile(DistributedDataParallel(net, bucket_cap_mb=0.002))
        train_beside(job, model, reference)
    assert_same_state(net, reference)


def check_branches(job, branch, is_merged, dtype=torch.float32):
    """The layers have one width, so collectives in another order would mix them silently."""
    torch.compiler.reset()
    layers = nn.ModuleList(make_layer(16, job.device, dtype) for _ in range(3))
    inputs = [
        [
            random(
                (2000, 10, 300)[(i + 2 * rank) % 3], 16, device=job.device, seed=rank, mean=3 * i
            ).to(dtype)
            for rank in range(2)
        ]
        for i in range(3)
    ]
    expected = [expect(layer, parts) for layer, parts in zip(layers, inputs, strict=True)]
    mine = [parts[job.rank].clone().requires_grad_() for parts in inputs]

    def forward(*tensors):
        return [branch(layer, x) for layer, x in zip(layers, tensors, strict=True)]

    def step():
        outputs = torch.compile(forward, fullgraph=True)(*mine)
        torch.autograd.backward(outputs, [grads[job.rank] for _, grads in expected])
        return outputs

    outputs, code = run_and_get_code(step)
    for layer, x, output, (exact, _) in zip(layers, mine, outputs, expected, strict=True):
        compare(layer, exact, job.rank, x, output)
    calls = [
        re.findall(r"^ +(?:\w+ = )?torch\.ops\.(\w+\.\w+)", text, re.MULTILINE) for text in code
    ]
    assert len(calls) == 2 and is_merged == all(name.startswith("syncnorm") for name in calls[1]), (
        calls
    )
    assert is_merged == (calls[0] == ["syncnorm.sync_batch_norm_forward_updating"] * 3), calls


def scaled(layer, x):
    return layer(x * 2 / 2) * 2 / 2


def case_branches_whose_shapes_differ_by_rank(job):
    check_branches(job, scaled, is_merged=True)


def case_float64_branches_take_both_rounds_in_one_op(job):
    check_branches(job, scaled, is_merged=True, dtype=torch.float64)


def case_checkpointed_branches_whose_shapes_differ_by_rank(job):
    check_branches(
        job, lambda *call: checkpoint(scaled, *call, use_reentrant=False), is_merged=True
    )


def case_branches_beside_functional_collectives(job):
    def branch(layer, x):
        """The other collective is as large as the layer's, and adds up to 1, in both directions."""
        share = x.new_full((33,), job.rank, dtype=torch.float64) + x.detach().sum().isnan()
        return Scale.apply(scaled(layer, x), funcol.all_reduce(share, "sum", dist.group.WORLD))

    check_branches(job, branch, is_merged=False)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ones):
        ctx.save_for_backward(ones)
        return x * ones.mean().to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        halves = ctx.saved_tensors[0] / 2 + grad.sum().isnan()
        return grad * funcol.all_reduce(halves, "sum", dist.group.WORLD).mean().to(grad.dtype), None


def case_two_layers_on_one_input_meet_a_rank_that_is_not_compiled(job):
    first, second = (make_layer(4, job.device) for _ in range(2))
    parts = [random(3, 4, 5, device=job.device, seed=rank, mean=rank) for rank in range(2)]

    def both(x):
        return (first(x) + second(x)) / 2

    exact, grads = expect(first, parts)
    x = parts[job.rank].clone().requires_grad_()
    output = (torch.compile(both, fullgraph=True) if job.rank else both)(x)
    output.backward(grads[job.rank])
    assert_close(output, exact.output[job.rank])
    assert_close(x.grad, exact.grad_input[job.rank])


def case_compiled_blocks_under_fsdp2(job):
    net, reference, parts = fused_net(job), conv_net(job.device), batches(job, 0)
    model = nn.Sequential(net[:3], net[3:])
    for part in (*model, model):
        if part is not model:
            part.forward = torch.compile(part.forward, fullgraph=True)
        fully_shard(part, mesh=init_device_mesh(job.device.type, (job.ranks,)))
    loss_of(model(parts[job.rank])).backward()
    reference_backward(reference, parts)
    for ours, exact in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), exact.grad, tolerance=1e-10)


def case_rank_that_is_empty_or_needs_no_input_gradient(job):
    for samples in (0, 3):
        layer = make_layer(4, job.device)
        parts = [random(n, 4, 5, device=job.device, seed=n) for n in (6, samples)]
        call = torch.compile(layer, fullgraph=True)
        check(layer, parts, job.rank, needs_grad=job.rank == 0, call=call, activation="relu")


def case_backward_in_sight_makes_a_collective_only_where_some_rank_needs_one(job):
    """Rank 1 is eager, and only its input to the second layer needs a gradient."""
    skip_through_peer_memory(ALL_MUST_COMPILE)
    layers = nn.ModuleList(make_layer(4, job.device) for _ in range(2))
    parts = [random(3, 4, 5, device=job.device, seed=rank, mean=rank) for rank in range(2)]
    exact, grads = expect(layers[0], parts)
    inputs = [parts[job.rank].clone().requires_grad_(bool(i and job.rank)) for i in range(2)]

    def both(x, y):
        """The gradient passes the other collective first."""
        ones = x.new_ones(33, dtype=torch.float64)
        return Scale.apply(torch.stack([layers[0](x), layers[1](y)]), ones)

    def step():
        outputs = (both if job.rank else torch.compile(both, fullgraph=True))(*inputs)
        outputs.backward(torch.stack([grads[job.rank]] * 2))
        return outputs

    torch.compiler.reset()
    outputs, code = run_and_get_code(step)
    assert job.rank or re.search(r"all_reduce_?\.default\(.*@syncnorm@", code[-1])
    for layer, x, output in zip(layers, inputs, outputs, strict=True):
        compare(layer, exact, job.rank, x, output)


def case_masks(job):
    torch.compiler.reset()
    layer = make_layer(4, job.device)
    parts = [random(n, 4, 5, device=job.device, seed=n) for n in (6, 3)]
    masks, call = [random_mask(x) for x in parts], torch.compile(layer, fullgraph=True)
    check(layer, parts, job.rank, residuals=parts, masks=masks, call=call)

"""torch.compile across ranks."""

from unittest import mock

import torch
from batch_norm_case import check, expect, make_layer
from oracle import assert_close, random
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from whole_batch import assert_same_state, conv_net, fused_net, train_beside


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


def case_branches_whose_shapes_differ_by_rank(job):
    """The two layers have one width, so collectives in another order would mix them silently."""
    layers = nn.ModuleList(make_layer(16, job.device) for _ in range(2))
    inputs = [
        [
            random(
                (2000, 10)[(branch + rank) % 2], 16, device=job.device, seed=rank, mean=3 * branch
            )
            for rank in range(2)
        ]
        for branch in range(2)
    ]
    expected = [expect(layer, parts) for layer, parts in zip(layers, inputs, strict=True)]
    mine = [parts[job.rank].clone().requires_grad_() for parts in inputs]
    outputs = torch.compile(
        lambda a, b: (layers[0](a * 1) * 1, layers[1](b * 1) * 1), fullgraph=True
    )(*mine)
    torch.autograd.backward(outputs, [grads[job.rank] for _, grads in expected])
    for x, output, (exact, _) in zip(mine, outputs, expected, strict=True):
        assert_close(output, exact.output[job.rank])
        assert_close(x.grad, exact.grad_input[job.rank])


def case_rank_that_is_empty_or_needs_no_input_gradient(job):
    for samples in (0, 3):
        layer = make_layer(4, job.device)
        parts = [random(n, 4, 5, device=job.device, seed=n) for n in (6, samples)]
        call = torch.compile(layer, fullgraph=True)
        check(layer, parts, job.rank, needs_grad=job.rank == 0, call=call, activation="relu")

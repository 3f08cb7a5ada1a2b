"""CUDA graphs across NCCL ranks."""

import os
from contextlib import nullcontext

import torch
from batch_norm_case import compare, expect, make_layer
from oracle import random
from torch.nn.parallel import DistributedDataParallel
from train import GraphedStep
from whole_batch import (
    assert_same_state,
    batches,
    conv_net,
    fused_net,
    loss_of,
    reference_backward,
    train_beside,
)

os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"


def case_whole_ddp_step(job):
    net, reference = fused_net(job), conv_net(job.device)
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.05) for m in (net, reference))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        model = DistributedDataParallel(net)

        def step(x, _):
            ours.zero_grad()
            loss_of(model(x)).backward()
            ours.step()

        graphed = GraphedStep(step)
        for index in range(GraphedStep.EAGER_STEPS + 4):
            parts = batches(job, index)
            graphed(parts[job.rank], parts[job.rank])
            theirs.zero_grad()
            reference_backward(reference, parts)
            theirs.step()
        assert_same_state(net, reference)


def case_empty_rank_inside_a_graph(job):
    layer, graph = make_layer(6, job.device), torch.cuda.CUDAGraph()
    parts = [random(n, 6, 30, 30, device=job.device) for n in (8, 0, 3, 1)[: job.ranks]]
    exact, grads = expect(layer, parts)
    make_layer(6, job.device)(parts[job.rank].clone().requires_grad_()).sum().backward()
    x = parts[job.rank].clone().requires_grad_()
    with torch.cuda.graph(graph):
        output = layer(x)
        output.backward(grads[job.rank])
    graph.replay()
    compare(layer, exact, job.rank, x, output)


def case_captured_layer_whose_input_needs_no_gradient_meets_an_eager_one(job):
    layer, graph = make_layer(6, job.device), torch.cuda.CUDAGraph()
    parts = [random(3, 6, 5, device=job.device, seed=rank) for rank in range(job.ranks)]
    exact, grads = expect(layer, parts)
    make_layer(6, job.device)(parts[job.rank]).sum().backward()
    with torch.cuda.graph(graph) if job.rank else nullcontext():
        output = layer(parts[job.rank])
        output.backward(grads[job.rank])
    if job.rank:
        graph.replay()
    compare(layer, exact, job.rank, parts[job.rank], output)


def case_make_graphed_callables(job):
    net, reference = fused_net(job), conv_net(job.device)
    torch.cuda.make_graphed_callables(net, (batches(job, 0)[job.rank],))
    net.load_state_dict(reference.state_dict())  # The warm-up passes have counted as batches.
    train_beside(job, DistributedDataParallel(net), reference)
    assert_same_state(net, reference)


def case_reduce_overhead(job):
    net, reference = fused_net(job), conv_net(job.device)
    model = DistributedDataParallel(torch.compile(net, fullgraph=True, mode="reduce-overhead"))
    train_beside(job, model, reference, steps=5)
    assert_same_state(net, reference)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.compiler.reset()  # NCCL does not shut down while a graph holds one of its collectives.

"""Fuses a copy of a model, counts what is left unfused, and compares it with the original."""

import copy
import random as python_random
import re
from contextlib import nullcontext

import numpy
import torch
from oracle import assert_close, random
from torch.utils.checkpoint import checkpoint

import syncnorm


def fuse(original, **options):
    converted = syncnorm.convert_sync_batchnorm(copy.deepcopy(original))
    return syncnorm.fuse_activations(converted, **options)


def main_output(result):
    if torch.is_tensor(result):
        return result
    return next(result[name] for name in ("out", "logits", "last_hidden_state") if name in result)


def autograd_nodes(output):
    todo, seen = [output.grad_fn], set()
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo += [before for before, _ in node.next_functions]
    return seen


def open_places(model, x):
    """Counted in autograd's graph of a real run: the activations behind a norm, or its sum."""
    output = main_output(model(x.clone()))  # Older torch frees a Python function's node with it.
    seen = autograd_nodes(output)

    def is_behind_norm(node, through_add=True):
        names = [(before, before.name()) for before, _ in node.next_functions if before]
        return any(
            "BatchNorm" in name or (through_add and "Add" in name and is_behind_norm(before, False))
            for before, name in names
        )

    activation = "Relu|LeakyRelu|Hardtanh|Silu|Hardswish|Gelu|Mish"
    return sum(bool(re.match(activation, node.name())) and is_behind_norm(node) for node in seen)


def assert_same_results(model, original, x, tolerance=1e-10, modes=(True, False)):
    """Outputs, all gradients and running statistics, in training and then in eval mode."""
    for training in modes:
        results = []
        for each in (model, original):
            torch.manual_seed(0), python_random.seed(int(x.numel())), numpy.random.seed(0)
            each.train(training).zero_grad()
            leaf = x.clone().requires_grad_()
            output = main_output(each(leaf.clone()))
            output.backward(random(*output.shape, seed=3).to(output))
            gradients = [p.grad.flatten() for p in each.parameters() if p.grad is not None]
            state = [value.flatten() for value in each.state_dict().values()]
            flat = (torch.cat([x.new_zeros(1), *tensors]) for tensors in (gradients, state))
            results.append([output, leaf.grad, *flat])
        for name, ours, exact in zip(
            ["output", "input gradient", "gradients", "state"], *results, strict=True
        ):
            assert_close(ours, exact, name, tolerance=tolerance)
    assert list(model.state_dict()) == list(original.state_dict())


def global_hook():
    return torch.nn.modules.module.register_module_forward_hook(lambda *_: None)


def checkpointed_gradient(model, x, watched_pass, watch):
    """The input's, with the context `watch()` around only one of the two passes."""
    leaf = x.clone().requires_grad_()
    with watch() if watched_pass == "first" else nullcontext():
        output = checkpoint(model, leaf, use_reentrant=False)
    with watch() if watched_pass == "second" else nullcontext():
        output.backward(random(*output.shape, seed=3).to(output))
    return leaf.grad

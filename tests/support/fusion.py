"""Fuses a copy of a model, counts its fused calls, and compares it with the original."""

import copy
from unittest import TestCase, mock

import torch
from oracle import assert_close, random

import syncnorm


def fuse(original):
    """Returns the fused copy and the lines that were logged."""
    with TestCase().assertLogs("syncnorm", "INFO") as log:
        model = syncnorm.fuse_activations(syncnorm.convert_sync_batchnorm(copy.deepcopy(original)))
    return model, [record.getMessage() for record in log.records]


def fused_calls(model, x):
    cls = syncnorm.SyncBatchNorm
    with mock.patch.object(cls, "forward", autospec=True, side_effect=cls.forward) as forward:
        model(x)
    return sum(call.kwargs.get("activation") is not None for call in forward.call_args_list)


def assert_same_results(model, original, x, tolerance=1e-10):
    """Outputs, all gradients and running statistics, in training and then in eval mode."""
    for training in (True, False):
        results = []
        for each in (model, original):
            torch.manual_seed(0)
            each.train(training).zero_grad()
            leaf = x.clone().requires_grad_()
            output = each(leaf.clone())
            output = output["out"] if isinstance(output, dict) else output
            output.backward(random(*output.shape, seed=3).to(output))
            gradients = [p.grad.flatten() for p in each.parameters() if p.grad is not None]
            state = torch.cat(
                [x.new_zeros(1), *(value.flatten() for value in each.state_dict().values())]
            )
            results.append([output, leaf.grad, torch.cat([x.new_zeros(1), *gradients]), state])
        for name, ours, exact in zip(
            ["output", "input gradient", "gradients", "state"], *results, strict=True
        ):
            assert_close(ours, exact, name, tolerance=tolerance)
    assert list(model.state_dict()) == list(original.state_dict())

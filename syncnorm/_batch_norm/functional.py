"""Batch norm's one entrance: checks the arguments, and picks the group and the backend."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _distributed
from .._known_calls import KnownCalls
from .._torch_private import direct_apply, in_backward
from .._tracing import is_unwatched, needs_torch_ops
from . import backend, layout, ops
from .autograd import SyncBatchNormFunction
from .checks import check_activation, check_arguments
from .cpu import activate
from .steps import Options, Steps

_apply = direct_apply(SyncBatchNormFunction)
_known_calls: KnownCalls[Steps] = KnownCalls()


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    process_group: Any = None,
    num_batches_tracked: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    inplace: bool = False,
    skip_nonfinite: bool = False,
) -> Tensor:
    """`activation(batch_norm(input) + residual)`, with the statistics of all ranks together.

    In training, every rank of the group must make the call, and the running statistics and
    `num_batches_tracked` are updated in place. See `SyncBatchNorm` for the arguments.
    """
    for_backward = torch.is_grad_enabled()
    options = Options(
        training, momentum, eps, activation, negative_slope, inplace, skip_nonfinite, for_backward
    )
    group = _distributed.resolve(process_group) if training else None
    running = running_mean, running_var, num_batches_tracked if training else None
    return batch_norm(input, weight, bias, residual, running, options, group, None)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
    group: "_distributed.Group | None",
    name: str | None,
) -> Tensor:
    is_eager = is_unwatched(input)
    if is_eager and not in_backward():
        steps = _known_calls.find((input, weight, bias, residual, *running), options)
        if steps is not None:
            return _apply(input, weight, bias, residual, (steps, options, group, name, running))

    if needs_torch_ops(input):
        return _with_torch_ops(input, weight, bias, residual, running, options, group)
    if is_dynamo_compiling() and group is not None and _distributed.watcher is not None:
        return torch.compiler.disable(batch_norm, reason="syncnorm's debug mode runs eagerly")(
            input, weight, bias, residual, running, options, group, name
        )
    check_arguments(input, weight, bias, residual, running, options)
    has_one_value = input.numel() == input.shape[1]
    if options.training and has_one_value and (group is None or group.size() == 1):
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
        )

    weight = None if weight is None else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    mean, var, batches = running
    if mean is not None and var is not None and not (mean.is_contiguous() and var.is_contiguous()):
        copies = mean.contiguous(), var.contiguous(), batches
        output = batch_norm(input, weight, bias, residual, copies, options, group, name)
        if options.training:
            mean.copy_(copies[0])
            var.copy_(copies[1])
        return output

    if not is_eager:
        call = ops, options, None if input.is_meta else group, name, running
        output = SyncBatchNormFunction.apply(input, weight, bias, residual, call)
    else:
        x = layout.dense(input)
        if residual is not None:
            residual = layout.match(residual, x)
        steps = backend.select(x, weight, bias, mean, var, residual is not None, options)
        if not (options.inplace or has_one_value):  # Their checks look at more than the tensors.
            _known_calls.add((x, weight, bias, residual, *running), options, steps)
        if options.training and in_backward():
            running = None, None, None  # Checkpointing repeats a forward that has been counted.
        output = _apply(x, weight, bias, residual, (steps, options, group, name, running))
    return input.copy_(output) if options.inplace and output is not input else output


def _with_torch_ops(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
    group: "_distributed.Group | None",
) -> Tensor:
    mean, var, _ = running
    if group is not None or (options.training and mean is not None):
        raise RuntimeError(
            "torch.export, ONNX export, torch.jit.trace, torch.fx and torch.func cannot "
            "synchronise a SyncBatchNorm or update its running statistics. Call model.eval() "
            "first, or for local batch norm use syncnorm.revert_sync_batchnorm(model)"
        )
    check_activation(options.activation, options.negative_slope)
    output = F.batch_norm(input, mean, var, weight, bias, options.training, 0.0, options.eps)
    if residual is not None:
        output = output + residual
    return activate(output, options.activation, options.negative_slope)

"""Batch norm in torch's own differentiable ops: for tracers, transforms and double backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from .._distributed.exchange import DOUBLE_BACKWARD, Exchange
from .._gate import strided
from .._torch.tensors import write
from .activations import ACTIVATIONS, activate
from .algorithm import Gradients
from .call import Inputs, Needs, Options, Saved
from .masks import keep_valid, normalise_valid
from .plan import Plan


def forward(inputs: Inputs, options: Options) -> Tensor:
    """On this rank alone."""
    residual, batches, share = inputs.residual, inputs.num_batches_tracked, options.momentum
    valid = None if inputs.mask is None else inputs.mask.unsqueeze(1)
    if batches is not None:  # First, as torch.func may refuse this write, and allows the others.
        batches.add_(1)
        share = 1 / float(batches) if share is None else share
    drafts = inputs
    if options.training and options.skip_nonfinite and inputs.running_mean is not None:
        mean, var = (_copy_of(each, inputs.input) for each in inputs.running[:2])
        drafts = inputs._replace(running_mean=mean, running_var=var)
    try:
        output = _normalise(drafts, options, valid, share or 0.0)
        if drafts is not inputs:
            _keep_if_finite(inputs, drafts, is_whole=options.momentum is None)
    except Exception:
        if batches is not None:
            batches.sub_(1)
        raise
    if residual is not None:
        output = output + residual
    return activate(keep_valid(valid, output), options.activation, options.negative_slope)


def _copy_of(running: Tensor, input: Any) -> Any:
    """fx records only the ops that have one of its values."""
    if isinstance(input, Proxy) and not isinstance(running, Proxy):
        return input.new_empty(running.shape, dtype=running.dtype).copy_(running)
    return running.clone()


def _keep_if_finite(inputs: Inputs, drafts: Inputs, is_whole: bool) -> None:
    (mean, var, batches), (new_mean, new_var, _) = inputs.running, drafts.running
    finite = new_mean.isfinite() & new_var.isfinite()
    if is_whole:
        finite = finite.all()
        write(batches, batches - (~finite).long())
    for old, new in (mean, new_mean), (var, new_var):
        write(old, torch.where(finite, new.detach(), old))


def _normalise(inputs: Inputs, options: Options, valid: Tensor | None, share: float) -> Tensor:
    if valid is not None and options.training:
        return normalise_valid(inputs, valid, share, options.eps)
    input, weight, bias, _, _, mean, var, _ = inputs
    x = keep_valid(valid, input)
    return F.batch_norm(x, mean, var, weight, bias, options.training, share, options.eps)


class _AllReduce(torch.autograd.Function):
    """`anchors` keep this node in the graph of a rank whose sums need no gradient."""

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, exchange: Exchange, identity: int, *anchors: Tensor | None
    ) -> Tensor:
        ctx.call = exchange, identity, len(anchors)
        copy = sums.clone(memory_format=torch.contiguous_format)
        return exchange.all_reduce_alone(copy, DOUBLE_BACKWARD, identity)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        exchange, identity, anchors = ctx.call
        return _AllReduce.apply(gradient, exchange, identity), None, None, *[None] * anchors


def backward(
    plan: Plan,
    grad_output: Tensor,
    saved: Saved,
    statistics: Tensor,
    needs: Needs,
    exchange: Exchange | None,
    identity: int,
    is_constant: bool,
) -> Gradients:
    """In float64. The statistics are constant if no rank's input needs a gradient."""
    options, input, weight, bias = plan.spec.options, saved.input, saved.weight, saved.bias
    if input is None:
        raise RuntimeError(
            "double backward (create_graph=True) and batched gradients need the input, which "
            "inplace=True has overwritten: use inplace=False"
        )
    channels = input.shape[1]
    dims = [0, *range(2, input.dim())]
    shape = [channels] + [1] * (input.dim() - 2)
    valid = None if saved.mask is None else saved.mask.bool().unsqueeze(1)

    def means(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        count: Any = input.numel() // channels if valid is None else valid.sum()
        if exchange is not None:
            sums = torch.cat([first, second, first.new_zeros(1) + count])
            sums = _AllReduce.apply(sums, exchange, identity, weight, bias)
            first, second, count = sums[:channels], sums[channels:-1], sums[-1].detach()
        count = count + (count == 0)
        return (first / count).view(shape), (second / count).view(shape)

    x, g = (keep_valid(valid, each).double() for each in (input, strided(grad_output)))
    if options.training:
        mean, mean_square = (statistics[:-1] / statistics[-1].floor().clamp(min=1)).view(2, *shape)
        if not is_constant:
            x = keep_valid(valid, x - mean)  # Keeps the digits.
            mean, mean_square = means(x.sum(dims), x.square().sum(dims))
        is_centred = is_constant and plan.spec.is_centred
        variance = mean_square if is_centred else (mean_square - mean.square()).clamp(min=0)
    else:
        mean, variance = statistics.view(2, *shape)
    inv_std = (variance + options.eps).rsqrt()
    normalised = (x - mean) * inv_std
    gain = 1.0 if weight is None else weight.double().view(shape)

    if saved.open_bits is not None:
        assert options.activation is not None
        closed = _closed(plan, saved, statistics)
        g = ACTIVATIONS[options.activation].let_through(g, closed, options.negative_slope)
    elif options.activation is not None:
        value = normalised * gain + (0.0 if bias is None else bias.double().view(shape))
        value = value if saved.residual is None else value + keep_valid(valid, saved.residual)
        g = ACTIVATIONS[options.activation].backward(g, value, options.negative_slope)

    grad_bias, grad_weight = g.sum(dims), (g * normalised).sum(dims)
    centred = g
    if options.training and not is_constant:
        mean_g, mean_product = means(grad_bias, grad_weight)
        centred = g - mean_g - normalised * mean_product
    # Autograd casts each gradient to the type of its tensor.
    gradients = keep_valid(valid, centred * gain * inv_std), grad_weight, grad_bias, g
    return tuple(value if needed else None for value, needed in zip(gradients, needs, strict=True))


@torch.no_grad()
def _closed(plan: Plan, saved: Saved, statistics: Tensor) -> Tensor:
    """Only the steps know the order of the bits. They change a gradient of ones where closed."""
    spec = plan.spec
    ones = torch.empty_strided(spec.shape, spec.strides, dtype=spec.types.input, device=spec.device)
    ones = ones.fill_(1)
    ones, saved = plan.admit_backward(ones, saved)
    g = plan.steps.backward_stats(ones, saved, statistics, Needs(*[False] * 4), 0).g
    assert g is not None
    return g != 1

"""Batch norm in torch's own differentiable ops: for tracers, transforms and double backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from .._distributed.exchange import DOUBLE_BACKWARD, Exchange
from .._engine.checks import check_call, check_tensor
from .._engine.gate import strided
from .._engine.norm import Norm, Spec, accumulator
from .._engine.plan import argument_names
from .._torch.tensors import write
from .activations import ACTIVATIONS, activate
from .call import MASK_SHAPE, Inputs, Options, check_activation, is_centred
from .first_pass import counted_once
from .pool import Pool


def keep_valid(valid: Tensor | None, values: Tensor) -> Tensor:
    """By choice, not by a product: what stands at a position that does not count may be NaN."""
    return values if valid is None else torch.where(valid, values, 0)


def forward(
    norm: Norm, inputs: Inputs, options: Options, is_synchronised: bool, is_recorded: bool
) -> Tensor:
    input, mask = inputs.input, inputs.mask
    if options.training and not options.tracks:
        inputs = inputs.without_running()
    if not is_recorded:
        check_call(norm, inputs, options, not is_synchronised)
    if is_synchronised:
        raise RuntimeError(
            "torch.export, ONNX export, torch.jit.trace, torch.func, forward-mode AD and DTensors "
            "cannot synchronise a SyncBatchNorm. Call model.eval() first, or for this rank's batch "
            "alone run inside `with syncnorm.local(model):`"
        )
    if is_recorded:  # A tracer's sizes are not numbers.
        check_activation(options.activation, options.negative_slope)
        if isinstance(input, Tensor) and mask is not None:
            shape = input.shape[0], *input.shape[2:]
            check_tensor("mask", mask, shape, (torch.bool,), input.device, MASK_SHAPE)
    else:
        inputs = counted_once(inputs, options, False)
    if not options.inplace:
        return _on_one_rank(inputs, options)
    return input.copy_(_on_one_rank(inputs._replace(input=input.clone()), options))


def _on_one_rank(inputs: Inputs, options: Options) -> Tensor:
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
    if residual is not None and not options.adds_last:
        output = output + residual
    output = activate(keep_valid(valid, output), options.activation, options.negative_slope)
    if options.pool:
        return Pool(*options.pool).apply(output)
    return output + residual if residual is not None and options.adds_last else output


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
    """`F.batch_norm` on the valid positions, in ops whose shapes are fixed."""
    input, weight, bias, _, _, running_mean, running_var, _ = inputs
    x, eps = keep_valid(valid, input), options.eps
    if valid is None or not options.training:
        return F.batch_norm(
            x, running_mean, running_var, weight, bias, options.training, share, eps
        )
    dims, shape = [0, *range(2, input.dim())], [-1] + [1] * (input.dim() - 2)
    x, count = x.to(accumulator(input.dtype)), valid.sum()
    mean = x.sum(dims) / count.clamp(min=1)
    deviation = keep_valid(valid, x - mean.view(shape))
    squares = deviation.square().sum(dims)
    if running_mean is not None and running_var is not None:
        unbiased = squares / (count - 1).clamp(min=1)
        for old, new, least in (running_mean, mean, 1), (running_var, unbiased, 2):
            old.copy_(torch.where(count >= least, (1 - share) * old + share * new.detach(), old))
    output = deviation * (squares / count.clamp(min=1) + eps).rsqrt().view(shape)
    output = output if weight is None else output * weight.view(shape)
    return (output if bias is None else output + bias.view(shape)).to(input.dtype)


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


def incoming_gradient(given: Any, spec: Spec, with_twin: bool = True) -> Tensor:
    """At the activation's output: before the pool, and of both branches of a fork."""
    gradient, twin = strided(given.grad_output), getattr(given, "grad_twin", None)
    if spec.options.pool:
        return Pool(*spec.options.pool).spread(gradient, given.choices, spec.shape)
    return gradient + strided(twin) if with_twin and twin is not None else gradient


def backward(plan: Any, saved: Any, needs: Sequence[bool], ranks: Any) -> Sequence[Tensor | None]:
    """In float64. The statistics are constant if no rank's input needs a gradient."""
    options, input, weight, bias = plan.spec.options, saved.input, saved.weight, saved.bias
    (exchange, identity, is_constant), statistics = ranks, saved.statistics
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

    incoming = incoming_gradient(saved, plan.spec)
    x, g = (keep_valid(valid, each).double() for each in (input, incoming))
    if options.training:
        mean, mean_square = (statistics[:-1] / statistics[-1].floor().clamp(min=1)).view(2, *shape)
        if not is_constant:
            x = keep_valid(valid, x - mean)  # Keeps the digits.
            mean, mean_square = means(x.sum(dims), x.square().sum(dims))
        is_variance = is_constant and is_centred(plan.spec)
        variance = mean_square if is_variance else (mean_square - mean.square()).clamp(min=0)
    else:
        mean, variance = statistics.view(2, *shape)
    inv_std = (variance + options.eps).rsqrt()
    normalised = (x - mean) * inv_std
    gain = 1.0 if weight is None else weight.double().view(shape)

    if saved.open_bits is not None:
        assert options.activation is not None
        closed = _closed(plan, saved)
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
    grad_residual = incoming if options.adds_last else g
    gradients = keep_valid(valid, centred * gain * inv_std), grad_weight, grad_bias, grad_residual
    return tuple(value if needed else None for value, needed in zip(gradients, needs, strict=True))


@torch.no_grad()
def _closed(plan: Any, saved: Any) -> Tensor:
    """Only the steps know the order of the bits. They change a gradient of ones where closed."""
    spec, count = plan.spec, plan.spec.norm.differentiable
    part = plan.part((False, False, False, True), (True, False)[:count])
    ones = torch.ones(spec.shape, dtype=spec.types.input, device=spec.device)
    rest = (getattr(saved, name) for name in argument_names(spec.norm, False)[count:])
    return part.run(part.gate.admit((*(ones, None)[:count], *rest)), None, 0)[3] != 1

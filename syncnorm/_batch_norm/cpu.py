"""Batch norm's steps in plain torch: the twins of the CUDA kernels."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._distributed import mismatch
from .._engine.norm import Call, Spec, accumulator
from . import layout
from .activations import ACTIVATIONS, activate
from .call import activates_sum, is_centred, passes_on_g, warn_of_lost_channel
from .formulas import incoming_gradient, keep_valid
from .pool import Pool

# Elements per piece: temporaries that stay in cache, against the cost of each torch call.
_PIECE = 1 << 19
_OTHER_DIMS = (0, 2)


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values.to(accumulator(like.dtype)).view(-1, 1)


def _count(values: Tensor, mask: Tensor | None) -> int:
    """Of the elements in each channel."""
    return values.numel() // values.shape[1] if mask is None else int(mask.sum())


def _pack(flags: Tensor) -> Tensor:
    bits = F.pad(flags.view(torch.uint8), (0, -flags.numel() % 8)).view(-1, 8)
    return (bits << torch.arange(8, dtype=torch.uint8, device="cpu")).sum(1, dtype=torch.uint8)


def _unpack(packed: Tensor, like: Tensor) -> Tensor:
    bits = packed.view(-1, 1) >> torch.arange(8, dtype=torch.uint8, device="cpu") & 1
    return bits.view(torch.bool).as_strided(like.shape, like.stride())


class _Channels:
    """Per-channel values, as in kernels/batch_norm/channel.cuh."""

    def __init__(self, x: Tensor, statistics: Tensor, given: Any, spec: Spec) -> None:
        self.options = options = spec.options
        weight, bias = given.weight, given.bias
        self.mean, self.variance = statistics[: 2 * x.shape[1]].view(2, -1)
        if options.training:
            count = statistics[-1].floor().clamp(min=1)
            self.mean = self.mean / count
            self.variance = self.variance / count
            if not is_centred(spec):
                self.variance = (self.variance - self.mean**2).clamp(min=0)
        gain = torch.ones_like(self.mean) if weight is None else weight.double()
        shift = torch.zeros_like(self.mean) if bias is None else bias.double()
        inv_std = (self.variance + options.eps).rsqrt()
        self.centre = _column(self.mean, x)
        self.remainder = self.mean - self.centre.view(-1)
        self.scale = _column(gain * inv_std, x)
        self.offset = _column(shift - self.remainder * gain * inv_std, x)
        self.unit = inv_std
        if options.inplace:
            info = torch.finfo(x.dtype)

            def is_within_rounding(steps: float) -> Tensor:
                return gain.abs() <= (steps * info.eps * shift.abs()).clamp(min=info.tiny)

            self.lost = is_within_rounding(1)
            self.bias = _column(shift, x)
            self.remainder = torch.zeros_like(shift)
            self.unit = torch.where(is_within_rounding(0.25), 0, 1 / gain)

    def apply(self, deviation: Tensor) -> Tensor:
        return (deviation * self.scale).add_(self.offset)

    def deviation(self, saved: Tensor) -> Tensor:
        """The normalised value is (deviation - remainder) * unit."""
        if not self.options.inplace:
            return saved - self.centre
        saved = saved.to(self.bias.dtype)
        if self.options.activation is not None:
            saved = F.leaky_relu(saved, 1 / self.options.negative_slope)
        return saved - self.bias

    def before_activation(
        self, gradient: Tensor, values: Tensor, deviation: Tensor, extra: Tensor | None = None
    ) -> Tensor:
        """The gradient at the activation's input. `extra` is the closed lanes, or the residual."""
        gradient, slope = gradient.to(deviation.dtype), self.options.negative_slope
        if self.options.activation is None:
            return gradient
        activation = ACTIVATIONS[self.options.activation]
        if extra is not None and extra.dtype == torch.bool:
            return activation.let_through(gradient, extra, slope)
        value = values if self.options.inplace else self.apply(deviation)
        return activation.backward(gradient, value if extra is None else value.add_(extra), slope)


def _is_skipped(mean: Tensor, var: Tensor, batch: _Channels, count: float) -> bool:
    """A cumulative average takes a batch in all channels or in none, as they share its count."""
    values = batch.mean.to(mean.dtype), (batch.variance * count / max(count - 1, 1)).to(var.dtype)
    return batch.options.skip_nonfinite and not all(each.isfinite().all() for each in values)


def _update_running(
    mean: Tensor, var: Tensor, share: float, batch: _Channels, count: float
) -> None:
    unbiased = batch.variance * count / max(count - 1, 1)
    new_mean = ((1 - share) * mean.double() + share * batch.mean).to(mean.dtype)
    new_var = ((1 - share) * var.double() + share * unbiased).to(var.dtype)
    if batch.options.skip_nonfinite:
        finite = new_mean.isfinite() & new_var.isfinite()
        new_mean, new_var = new_mean.where(finite, mean), new_var.where(finite, var)
    # Through .data, as torch's batch norm leaves the version counters alone too.
    if count > 0:
        mean.data.copy_(new_mean)
    if count > 1:
        var.data.copy_(new_var)


def _pieces(spec: Spec, mask: Tensor | None, *tensors: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Matching (outer, channels, inner) views of the tensors, a few outer indices at a time."""
    outer, channels, inner = shape = layout.split(spec.shape, spec.strides)
    views = [t if t is None else t.as_strided(shape, (channels * inner, inner, 1)) for t in tensors]
    valid = None if mask is None else mask.as_strided((outer, 1, inner), (inner, inner, 1))
    step = max(1, _PIECE // (channels * inner))
    for start in range(0, outer, step):
        yield tuple(v if v is None else v[start : start + step] for v in (valid, *views))


def local_stats(call: Call, given: Any, made: Any) -> None:
    """Counts the batch, unless a later op does. Given the statistics of a first round, it squares x
    less their mean."""
    rough, (total, squares) = given.statistics, made.statistics.zero_()[:-1].view(2, -1)
    centre = 0.0 if rough is None else rough[: len(total)] / rough[-1].floor().clamp(min=1)
    for valid, x in _pieces(call.spec, given.mask, given.input):
        count = _count(x, valid)
        shift = keep_valid(valid, x).sum(_OTHER_DIMS, dtype=accumulator(x.dtype)) / max(count, 1)
        deviation = keep_valid(valid, x - shift.view(-1, 1))
        around, offset = deviation.sum(_OTHER_DIMS).double(), shift.double() - centre
        total += around + count * shift.double()
        squares += deviation.square_().sum(_OTHER_DIMS) + offset * (2 * around + count * offset)
    made.statistics[-1] = _count(given.input, given.mask) + mismatch.forward_mark(call.identity)
    if rough is None and given.num_batches_tracked is not None:
        given.num_batches_tracked.add_(1)


def affine(call: Call, given: Any, made: Any) -> None:
    """Compares the marks, and if they agree updates the running statistics, and normalises."""
    spec, options, statistics = call.spec, call.spec.options, given.statistics
    mean, var, batches = given.running_mean, given.running_var, given.num_batches_tracked
    if batches is not None and not call.is_whole:
        batches.add_(1)
    if not options.training:
        statistics = torch.cat([mean.double(), var.double()], out=made.statistics)
    elif not mismatch.agrees_in_forward(float(statistics[-1]), call.identity):
        if batches is not None:
            batches.sub_(1)
        raise mismatch.error(call.identity)
    channels = _Channels(given.input, statistics, given, spec)
    if options.training and mean is not None:
        count = float(statistics[-1].floor())
        if options.momentum is not None:
            _update_running(mean, var, options.momentum, channels, count)
        elif _is_skipped(mean, var, channels, count):
            batches.sub_(1)
        else:
            _update_running(mean, var, 1 / int(batches), channels, count)
    if options.inplace and spec.for_backward and channels.lost.any():
        warn_of_lost_channel(int(channels.lost.nonzero()[0]))

    output = given.input if made.output is None else made.output
    output = torch.empty_like(given.input) if options.pool else output
    closed = [torch.empty(0, dtype=torch.bool, device="cpu")]
    for valid, x, y, residual in _pieces(spec, given.mask, given.input, output, given.residual):
        value = channels.apply(x - channels.centre)
        if residual is not None and not options.adds_last:
            value += residual
        if made.open_bits is not None:
            closed.append(ACTIVATIONS[options.activation].is_closed(value).reshape(-1))  # type: ignore[misc]
        value = activate(value, options.activation, options.negative_slope)
        y.copy_(keep_valid(valid, value + residual if options.adds_last else value))
    if options.pool:
        for into, result in zip(
            (made.output, made.choices), Pool(*options.pool).choose(output), strict=True
        ):
            if into is not None:
                into.copy_(result)
    if made.open_bits is not None:
        made.open_bits.copy_(_pack(~torch.cat(closed)))


def _incoming(spec: Spec, given: Any, like: Tensor, with_twin: bool) -> Tensor:
    gradient = incoming_gradient(given, spec, with_twin)
    return (
        gradient if gradient.stride() == like.stride() else torch.empty_like(like).copy_(gradient)
    )


def backward_stats(call: Call, given: Any, made: Any) -> None:
    values, extra = given.output if given.input is None else given.input, given.residual
    channels = _Channels(values, given.statistics, given, call.spec)
    total, products = made.sums.zero_()[:-1].view(2, -1)
    made.sums[-1] = mismatch.backward_mark(call.identity)
    if given.open_bits is not None:
        extra = ~_unpack(given.open_bits, made.grad_output)
    tensors = values, _incoming(call.spec, given, values, True), made.grad_output, extra
    gives_g = passes_on_g(call.spec)
    for valid, x, dy, new_dy, more in _pieces(call.spec, given.mask, *tensors):
        deviation = keep_valid(valid, channels.deviation(x))
        g = keep_valid(valid, channels.before_activation(dy, x, deviation, more))
        if new_dy is not None:
            new_dy.copy_(g if gives_g else dy)
        total += g.sum(_OTHER_DIMS)
        products += deviation.mul_(g).sum(_OTHER_DIMS)
    products.sub_(channels.remainder * total).mul_(channels.unit)
    for gradient, sums in (made.grad_weight, products), (made.grad_bias, total):
        if gradient is not None:
            gradient.copy_(sums)


def backward_data(call: Call, given: Any, made: Any) -> None:
    spec, values = call.spec, given.output if given.input is None else given.input
    channels = _Channels(values, given.statistics, given, spec)
    if spec.options.training:
        compare_marks(call, given, made)
        mean_g, mean_product = (given.sums[:-1] / given.statistics[-1].floor()).view(2, -1)
        slope = mean_product * channels.unit
        constant = _column(mean_g - channels.remainder * slope, values)
        per_deviation = _column(slope, values)
    incoming = _incoming(spec, given, values, False)
    for valid, x, dy, dx in _pieces(spec, given.mask, values, incoming, made.grad_input):
        deviation = channels.deviation(x)
        g = dy if activates_sum(spec) else channels.before_activation(dy, x, deviation)
        if spec.options.training:
            g = (g - constant).sub_(deviation.mul_(per_deviation))
        torch.mul(g, channels.scale, out=dx)
        if valid is not None:
            dx.masked_fill_(~valid, 0)


def compare_marks(call: Call, given: Any, _: Any) -> None:
    if not mismatch.agrees_in_backward(float(given.sums[-1]), call.identity):
        raise mismatch.error(call.identity)

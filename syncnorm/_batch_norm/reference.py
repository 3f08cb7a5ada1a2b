"""The local steps in plain torch: the twin of the CUDA kernels. See `Steps` for the contract."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, float64

from .._checks import accumulator
from .._distributed import mismatch
from . import layout
from .activations import ACTIVATIONS, activate
from .call import (
    Inputs,
    LocalGradients,
    Needs,
    Saved,
    Spec,
    warn_of_lost_channel,
)
from .masks import keep_valid

# Elements per piece: temporaries that stay in cache, against the cost of each torch call.
_PIECE = 1 << 19
_OTHER_DIMS = (0, 2)


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values.to(accumulator(like.dtype)).view(-1, 1)


def _count(values: Tensor, mask: Tensor | None) -> int:
    """Of the elements in each channel."""
    return values.numel() // values.shape[1] if mask is None else int(mask.sum())


def _new_sums(tensor: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    channels = tensor.shape[1]
    sums = tensor.new_zeros(2 * channels + 1, dtype=float64)
    sums[-1] = _count(tensor, mask)
    return sums, sums[:channels], sums[channels:-1]


def _pack(flags: Tensor) -> Tensor:
    bits = F.pad(flags.view(torch.uint8), (0, -flags.numel() % 8)).view(-1, 8)
    return (bits << torch.arange(8, dtype=torch.uint8, device="cpu")).sum(1, dtype=torch.uint8)


def _unpack(packed: Tensor, like: Tensor) -> Tensor:
    bits = packed.view(-1, 1) >> torch.arange(8, dtype=torch.uint8, device="cpu") & 1
    return bits.view(torch.bool).as_strided(like.shape, like.stride())


class _Channels:
    """Per-channel values, as in kernels/batch_norm/channel.cuh."""

    def __init__(self, x: Tensor, statistics: Tensor, tensors: Inputs | Saved, spec: Spec) -> None:
        self.options = options = spec.options
        weight, bias = tensors.weight, tensors.bias
        self.mean, self.variance = statistics[: 2 * x.shape[1]].view(2, -1)
        if options.training:
            count = statistics[-1].floor().clamp(min=1)
            self.mean = self.mean / count
            self.variance = self.variance / count
            if not spec.is_centred:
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


class ReferenceSteps:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.options = spec, spec.options

    def _empty(self) -> Tensor:
        spec = self.spec
        return torch.empty_strided(spec.shape, spec.strides, dtype=spec.types.input, device="cpu")

    def _pieces(self, mask: Tensor | None, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        """Matching (outer, channels, inner) views of the tensors, a few outer indices at a time."""
        outer, channels, inner = shape = layout.split(self.spec.shape, self.spec.strides)
        views = [tensor.as_strided(shape, (channels * inner, inner, 1)) for tensor in tensors]
        valid = None if mask is None else mask.as_strided((outer, 1, inner), (inner, inner, 1))
        step = max(1, _PIECE // (channels * inner))
        for start in range(0, outer, step):
            yield tuple(v if v is None else v[start : start + step] for v in (valid, *views))

    def local_stats(self, inputs: Inputs, rough: Tensor | None, identity: int) -> Tensor:
        sums, total, squares = _new_sums(inputs.input, inputs.mask)
        centre = 0.0 if rough is None else rough[: len(total)] / rough[-1].floor().clamp(min=1)
        for valid, x in self._pieces(inputs.mask, inputs.input):
            count = _count(x, valid)
            shift = keep_valid(valid, x).sum(_OTHER_DIMS, dtype=accumulator(x.dtype)) / max(
                count, 1
            )
            deviation = keep_valid(valid, x - shift.view(-1, 1))
            around, offset = deviation.sum(_OTHER_DIMS).double(), shift.double() - centre
            total += around + count * shift.double()
            squares += deviation.square_().sum(_OTHER_DIMS) + offset * (2 * around + count * offset)
        sums[-1] += mismatch.forward_mark(identity)
        if rough is None and inputs.num_batches_tracked is not None:
            inputs.num_batches_tracked.add_(1)
        return sums

    def affine(
        self, inputs: Inputs, sums: Tensor | None, identity: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        spec, options = self.spec, self.options
        input, _, _, residual, mask, mean, var, batches = inputs
        if sums is not None and not mismatch.agrees_in_forward(float(sums[-1]), identity):
            if batches is not None:
                batches.sub_(1)
            raise mismatch.error(identity)
        statistics = sums
        if statistics is None:
            assert mean is not None and var is not None
            statistics = torch.cat([mean.double(), var.double()])
        channels = _Channels(input, statistics, inputs, spec)
        if sums is not None and mean is not None and var is not None:
            share = options.momentum
            if share is None:
                assert batches is not None
                share = 1 / int(batches)
            count = float(sums[-1].floor())
            if options.momentum is None and _is_skipped(mean, var, channels, count):
                assert batches is not None
                batches.sub_(1)
            else:
                _update_running(mean, var, share, channels, count)
        if options.inplace and spec.for_backward and channels.lost.any():
            warn_of_lost_channel(int(channels.lost.nonzero()[0]))

        output = input if spec.overwrites else self._empty()
        is_closed = ACTIVATIONS[options.activation or ""].is_closed if spec.saves_bits else None
        closed = [torch.empty(0, dtype=torch.bool, device=input.device)]
        added = [] if residual is None else [residual]
        for valid, x, y, *rest in self._pieces(mask, input, output, *added):
            value = channels.apply(x - channels.centre)
            if rest:
                value += rest[0]
            if is_closed is not None:
                closed.append(is_closed(value).reshape(-1))
            y.copy_(keep_valid(valid, activate(value, options.activation, options.negative_slope)))
        kept = statistics if spec.for_backward else sums
        return output, kept, _pack(~torch.cat(closed)) if spec.saves_bits else None

    def backward_stats(
        self,
        grad_output: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        identity: int,
    ) -> LocalGradients:
        values, weight, bias = saved.values, saved.weight, saved.bias
        channels = _Channels(values, statistics, saved, self.spec)
        sums, total, products = _new_sums(values, None)
        sums[-1] = mismatch.backward_mark(identity)
        whole_g, of_sum = self._empty() if self.spec.gives_g else None, []
        if whole_g is not None:
            extra = (
                saved.residual if saved.open_bits is None else ~_unpack(saved.open_bits, whole_g)
            )
            of_sum = [whole_g] if extra is None else [whole_g, extra]
        for valid, x, dy, *rest in self._pieces(saved.mask, values, grad_output, *of_sum):
            deviation = keep_valid(valid, channels.deviation(x))
            g = keep_valid(valid, channels.before_activation(dy, x, deviation, *rest[1:]))
            if rest:
                rest[0].copy_(g)
            total += g.sum(_OTHER_DIMS)
            products += deviation.mul_(g).sum(_OTHER_DIMS)
        products.sub_(channels.remainder * total).mul_(channels.unit)
        return LocalGradients(
            sums,
            products.to(weight.dtype, copy=True) if needs.weight and weight is not None else None,
            total.to(bias.dtype, copy=True) if needs.bias and bias is not None else None,
            whole_g,
        )

    def backward_data(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Tensor,
        sums: Tensor | None,
        identity: int,
    ) -> Tensor:
        values = saved.values
        channels = _Channels(values, statistics, saved, self.spec)
        if sums is not None:
            self.finish(sums, identity)
            mean_g, mean_product = (sums[:-1] / statistics[-1].floor()).view(2, -1)
            slope = mean_product * channels.unit
            constant = _column(mean_g - channels.remainder * slope, values)
            per_deviation = _column(slope, values)
        grad_input = self._empty()
        for valid, x, dy, dx in self._pieces(saved.mask, values, gradient, grad_input):
            deviation = channels.deviation(x)
            g = dy if self.spec.activates_sum else channels.before_activation(dy, x, deviation)
            if sums is not None:
                g = (g - constant).sub_(deviation.mul_(per_deviation))
            torch.mul(g, channels.scale, out=dx)
            if valid is not None:
                dx.masked_fill_(~valid, 0)
        return grad_input

    def finish(self, sums: Tensor, identity: int) -> None:
        if not mismatch.agrees_in_backward(float(sums[-1]), identity):
            raise mismatch.error(identity)

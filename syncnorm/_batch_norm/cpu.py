"""The local steps in plain torch: the twin of the CUDA kernels. See `Steps` for the contract."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, float64

from .._checks import accumulator
from . import layout
from .steps import PIECEWISE, Options, has_mask, warn_of_lost_channel

# Elements per piece: temporaries that stay in cache, against the cost of each torch call.
_PIECE = 1 << 19
_OTHER_DIMS = (0, 2)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching (outer, channels, inner) views of dense tensors, a few outer indices at a time."""
    outer, channels, inner = shape = layout.split(tensors[0].shape, tensors[0].stride())
    views = [tensor.as_strided(shape, (channels * inner, inner, 1)) for tensor in tensors]
    step = max(1, _PIECE // (channels * inner))
    for start in range(0, outer, step):
        yield tuple(view[start : start + step] for view in views)


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values.to(accumulator(like.dtype)).view(-1, 1)


def _new_sums(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    channels = tensor.shape[1]
    sums = tensor.new_zeros(2 * channels + 1, dtype=float64)
    sums[-1] = tensor.numel() // channels
    return sums, sums[:channels], sums[channels:-1]


def _pack(flags: Tensor) -> Tensor:
    bits = F.pad(flags.view(torch.uint8), (0, -flags.numel() % 8)).view(-1, 8)
    return (bits << torch.arange(8, dtype=torch.uint8, device="cpu")).sum(1, dtype=torch.uint8)


def _unpack(mask: Tensor, like: Tensor) -> Tensor:
    bits = mask.view(-1, 1) >> torch.arange(8, dtype=torch.uint8, device="cpu") & 1
    return bits.view(torch.bool).as_strided(like.shape, like.stride())


class _Channels:
    """Per-channel values, as in kernels/channel.cuh."""

    def __init__(
        self, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options
    ) -> None:
        self.options = options
        self.mean, self.variance = stats[: 2 * x.shape[1]].view(2, -1)
        if options.training:
            count = stats[-1].clamp(min=1)
            self.mean = self.mean / count
            self.variance = (self.variance / count - self.mean**2).clamp(min=0)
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
        self, gradient: Tensor, saved: Tensor, deviation: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        """The gradient at the activation's input. `gate` is the closed lanes or the residual."""
        activation = self.options.activation
        gradient = gradient.to(deviation.dtype)
        if activation is None:
            return gradient
        if activation not in PIECEWISE:
            value = self.apply(deviation) if gate is None else self.apply(deviation).add_(gate)
            sigmoid = value.sigmoid()
            return gradient * sigmoid * (1 + value * (1 - sigmoid))
        if gate is None:
            gate = (saved if self.options.inplace else self.apply(deviation)) <= 0
        leak = 0 if activation == "relu" else gradient * self.options.negative_slope
        return torch.where(gate, leak, gradient)


def local_stats(input: Tensor, num_batches_tracked: Tensor | None) -> Tensor:
    sums, total, squares = _new_sums(input)
    for (x,) in _pieces(input):
        count = x.shape[0] * x.shape[2]
        shift = x.sum(_OTHER_DIMS, dtype=accumulator(x.dtype)) / count
        deviation = x - shift.view(-1, 1)
        around, centre = deviation.sum(_OTHER_DIMS).double(), shift.double()
        piece_total = around + count * centre
        total += piece_total
        squares += deviation.square_().sum(_OTHER_DIMS) + centre * (around + piece_total)
    if num_batches_tracked is not None:
        num_batches_tracked.add_(1)
    return sums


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


def affine(
    input: Tensor,
    sums: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
    overwrite: bool,
    clear_mask: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    mean, var, batches = running
    if sums is None:
        assert mean is not None and var is not None
        stats = torch.cat([mean.double(), var.double()])
    else:
        stats = sums
    channels = _Channels(input, stats, weight, bias, options)
    if options.training and mean is not None and var is not None:
        share = options.momentum
        if share is None:
            assert batches is not None
            share = 1 / int(batches)
        _update_running(mean, var, share, channels, float(stats[-1]))
    if options.inplace and options.for_backward and channels.lost.any():
        warn_of_lost_channel(int(channels.lost.nonzero()[0]))

    output = input if overwrite else torch.empty_like(input)
    needs_mask = has_mask(residual, options.activation, options.for_backward)
    closed = [input.new_empty(0, dtype=torch.bool)]
    for x, y, *rest in _pieces(input, output, *([] if residual is None else [residual])):
        value = channels.apply(x - channels.centre)
        if rest:
            value += rest[0]
        if needs_mask:
            closed.append((value <= 0).reshape(-1))
        y.copy_(activate(value, options.activation, options.negative_slope))
    return output, stats, _pack(torch.cat(closed)) if needs_mask else None


def activate(value: Tensor, activation: str | None, negative_slope: float) -> Tensor:
    if activation == "leaky_relu":
        return F.leaky_relu(value, negative_slope)
    return value if activation is None else getattr(F, activation)(value)


def backward_stats(
    grad_output: Tensor,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    options: Options,
    needs_weight: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    channels = _Channels(saved, stats, weight, bias, options)
    sums, total, products = _new_sums(saved)
    grad_residual, gated = None, []
    if gate is not None:
        grad_residual = torch.empty_like(saved)
        gated = [_unpack(gate, saved) if options.activation in PIECEWISE else gate, grad_residual]
    for x, dy, *rest in _pieces(saved, grad_output, *gated):
        deviation = channels.deviation(x)
        g = channels.before_activation(dy, x, deviation, *rest[:1])
        if rest:
            rest[1].copy_(g)
        total += g.sum(_OTHER_DIMS)
        products += deviation.mul_(g).sum(_OTHER_DIMS)
    products.sub_(channels.remainder * total).mul_(channels.unit)
    return (
        sums,
        products.to(weight.dtype, copy=True) if needs_weight and weight is not None else None,
        total.to(bias.dtype, copy=True) if needs_bias and bias is not None else None,
        grad_residual,
    )


def backward_data(
    grad_output: Tensor,
    saved: Tensor,
    stats: Tensor,
    sums: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    gated: bool,
) -> Tensor:
    channels = _Channels(saved, stats, weight, bias, options)
    if sums is not None:
        mean_g, mean_product = (sums[:-1] / sums[-1]).view(2, -1)
        slope = mean_product * channels.unit
        constant = _column(mean_g - channels.remainder * slope, saved)
        per_deviation = _column(slope, saved)
    grad_input = torch.empty_like(saved)
    for x, dy, dx in _pieces(saved, grad_output, grad_input):
        deviation = channels.deviation(x)
        g = dy if gated else channels.before_activation(dy, x, deviation)
        if sums is not None:
            g = (g - constant).sub_(deviation.mul_(per_deviation))
        torch.mul(g, channels.scale, out=dx)
    return grad_input

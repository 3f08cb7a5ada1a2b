"""Batch norm's local steps on CUDA. See `Steps` for the contract.

Eager training is bound by the host, so all that follows from shape and type is worked out once.
"""

import functools
from typing import Any

import torch
from torch import Tensor, float32, float64

from .._batch_norm import layout
from .._batch_norm.steps import PIECEWISE, Options, Steps, has_mask
from .._torch_private import current_device, current_stream, empty_cuda
from .batch_norm_plan import THREADS, plan
from .batch_norm_programs import FIELDS, GEOMETRY, Variant, program
from .launch import Kernel, OnDevice, multiprocessors
from .lost_channel import alarm
from .scratch import scratch

_CACHED_LAUNCHERS = 2048  # About 1 kB each, against planning again.
_UNIT = (1,)


class _Kernels(dict[str, Kernel]):
    """The kernels of one variant and walk by name, each compiled when first needed."""

    def __init__(self, variant: Variant, walk: str, device: int) -> None:
        self._variant, self._walk, self._device = variant, walk, device

    def __missing__(self, name: str) -> Kernel:
        code, entry = program(name, self._variant), f"{name}_{self._walk}"
        self[name] = Kernel(code, entry, FIELDS[name], THREADS, self._device)
        return self[name]


_kernels = functools.cache(_Kernels)


class Launcher:
    def __init__(
        self, shape: torch.Size, strides: tuple[int, ...], device: int, *variant: Any
    ) -> None:
        self.dtype = variant[0]
        self.like_input = tuple(shape), strides, self.dtype
        self.channels = shape[1]
        self.like_sums = (2 * self.channels + 1,), _UNIT, float64
        self.device = device
        lanes = 16 // self.dtype.itemsize
        chosen = plan(*layout.split(shape, strides), lanes, multiprocessors(device))
        self.tiles, self.splits = chosen.tiles, chosen.splits
        self.partial_bytes = chosen.partial_bytes
        self.geometry = GEOMETRY.pack(*chosen.geometry)
        self.kernels = _kernels(Variant(*variant), chosen.walk, device)

    def local_stats(self, input: Tensor, num_batches_tracked: Tensor | None) -> Tensor:
        stream = current_stream(self.device)
        sums = empty_cuda(*self.like_sums)
        counters, partials, _held = scratch(self.device, stream, self.tiles, self.partial_bytes)
        self.kernels["local_stats"].launch(
            self.tiles,
            self.splits,
            stream,
            self.geometry,
            counters,
            partials,
            input.data_ptr(),
            sums.data_ptr(),
            0 if num_batches_tracked is None else num_batches_tracked.data_ptr(),
        )
        return sums

    def affine(
        self,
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
        _, momentum, eps, activation, slope, inplace, skip_nonfinite, for_backward = options
        output = input if overwrite else empty_cuda(*self.like_input)
        stats, mask, lost_channel = sums, None, 0
        if for_backward:
            if sums is None:
                stats = empty_cuda((2 * self.channels,), _UNIT, float64)
            if has_mask(residual, activation, for_backward):
                mask = empty_cuda((layout.mask_bytes(input),), _UNIT, torch.uint8)
                if clear_mask:
                    mask.zero_()
            if inplace:
                alarm().poll()
                lost_channel = alarm().address
        self.kernels["affine"].launch(
            self.tiles,
            self.splits,
            current_stream(self.device),
            self.geometry,
            0 if stats is None else stats.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            eps,
            slope,
            input.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            output.data_ptr(),
            0 if mask is None else mask.data_ptr(),
            0 if mean is None else mean.data_ptr(),
            0 if var is None else var.data_ptr(),
            batches.data_ptr() if momentum is None and batches is not None else 0,
            lost_channel,
            momentum or 0.0,
            1 if skip_nonfinite else 0,
        )
        return output, stats, mask

    def backward_stats(
        self,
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
        stream = current_stream(self.device)
        sums = empty_cuda(*self.like_sums)
        grad_weight = grad_bias = grad_residual = None
        if needs_weight and weight is not None:
            grad_weight = empty_cuda((self.channels,), _UNIT, weight.dtype)
        if needs_bias and bias is not None:
            grad_bias = empty_cuda((self.channels,), _UNIT, bias.dtype)
        residual = mask = 0
        if gate is not None:
            grad_residual = empty_cuda(*self.like_input)
            if options.activation in PIECEWISE:
                mask = gate.data_ptr()
            else:
                residual = gate.data_ptr()
        counters, partials, _held = scratch(self.device, stream, self.tiles, self.partial_bytes)
        self.kernels["backward_stats"].launch(
            self.tiles,
            self.splits,
            stream,
            self.geometry,
            counters,
            partials,
            stats.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            options.eps,
            options.negative_slope,
            grad_output.data_ptr(),
            saved.data_ptr(),
            residual,
            mask,
            sums.data_ptr(),
            0 if grad_weight is None else grad_weight.data_ptr(),
            0 if grad_bias is None else grad_bias.data_ptr(),
            0 if grad_residual is None else grad_residual.data_ptr(),
        )
        if options.inplace:
            alarm().poll()
        return sums, grad_weight, grad_bias, grad_residual

    def backward_data(
        self,
        grad_output: Tensor,
        saved: Tensor,
        stats: Tensor,
        sums: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: Options,
        gated: bool,
    ) -> Tensor:
        grad_input = empty_cuda(*self.like_input)
        self.kernels["backward_data"].launch(
            self.tiles,
            self.splits,
            current_stream(self.device),
            self.geometry,
            stats.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            options.eps,
            options.negative_slope,
            grad_output.data_ptr(),
            saved.data_ptr(),
            0 if sums is None else sums.data_ptr(),
            grad_input.data_ptr(),
        )
        return grad_input


_launcher = functools.lru_cache(_CACHED_LAUNCHERS)(Launcher)


def steps(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    has_residual: bool,
    options: Options,
) -> Steps:
    device = input.get_device()
    launcher = _launcher(
        input.shape,
        input.stride(),
        device,
        input.dtype,
        float32 if weight is None else weight.dtype,
        float32 if bias is None else bias.dtype,
        float32 if running_mean is None else running_mean.dtype,
        float32 if running_var is None else running_var.dtype,
        options.training,
        options.activation,
        has_residual,
        options.inplace,
    )
    return launcher if device == current_device() else OnDevice(launcher, device)

"""Batch norm's local steps as kernel launches. See `Steps` for the contract.

Eager training is bound by the host, so all that follows from the spec is worked out once.
"""

import functools

import torch
from torch import Tensor, float64

from ..._batch_norm import layout
from ..._batch_norm.call import Inputs, LocalGradients, Needs, Saved, Spec, Statistics
from ..._exchange.exchange import Ticket
from ..._torch import cuda
from ..runtime import arguments
from ..runtime.arguments import address
from ..runtime.launch import Kernel, launch_stream, multiprocessors
from ..runtime.scratch import COUNTERS, scratch
from . import programs, tiling
from .lost_channel import alarm
from .programs import Variant

_UNIT = (1,)


class _Kernels(dict[str, Kernel]):
    """The kernels of one variant and walk by name, each compiled when first needed."""

    def __init__(self, variant: Variant, walk: str, device: int) -> None:
        self._variant, self._walk, self._device = variant, walk, device

    def __missing__(self, name: str) -> Kernel:
        program, entry = programs.program(name, self._variant), f"{name}_{self._walk}"
        self[name] = Kernel(program, entry, programs.RECORDS[name], tiling.THREADS, self._device)
        return self[name]


_kernels = functools.cache(_Kernels)


class CudaSteps:
    def __init__(self, spec: Spec) -> None:
        dtype, self.device = spec.types.input, spec.device.index
        self.spec, self.options = spec, spec.options
        self.activates_sum, self.overwrites = spec.activates_sum, spec.overwrites
        self.like_input = spec.shape, spec.strides, dtype
        self.channels = (spec.shape[1],)
        self.like_sums = (2 * spec.shape[1] + 1,), _UNIT, float64
        self.like_bits = None
        if spec.saves_bits:
            size = layout.open_bits_bytes(*self.like_input, spec.device)
            self.like_bits = (size,), _UNIT, torch.uint8

        sizes = layout.split(spec.shape, spec.strides)
        chosen = tiling.choose(*sizes, 16 // dtype.itemsize, multiprocessors(self.device))
        assert chosen.splits == 1 or chosen.tiles <= COUNTERS
        self.grid, self.partial_bytes = (chosen.tiles, chosen.splits), chosen.partial_bytes
        self.geometry = arguments.layout(tiling.Geometry).pack(*chosen.geometry)
        self.has_spare_bits = sizes[2] != 1
        self.kernels = _kernels(Variant.of(spec), chosen.walk, self.device)

    def local_stats(self, inputs: Inputs, ticket: Ticket) -> Tensor:
        stream, sums = launch_stream(self.device), cuda.empty(*self.like_sums)
        counters, partials, _held = scratch(self.device, stream, self.partial_bytes)
        record = programs.LocalStats(
            geometry=self.geometry,
            slot=ticket[0],
            layer=ticket[1],
            counters=counters,
            partials=partials,
            input=inputs.input.data_ptr(),
            sums=sums.data_ptr(),
            num_batches_tracked=address(inputs.num_batches_tracked),
        )
        if ticket[0]:  # The time that it takes to compile must not count as a stall.
            self.kernels["affine"]
        self.kernels["local_stats"].launch(self.grid, stream, record)
        return sums

    def affine(
        self, inputs: Inputs, sums: Tensor | None, ticket: Ticket
    ) -> tuple[Tensor, Statistics, Tensor | None]:
        spec, options = self.spec, self.options
        output = inputs.input if self.overwrites else cuda.empty(*self.like_input)
        running, open_bits, lost_channel = None, None, 0
        if sums is None and spec.for_backward:
            running = cuda.empty((2 * spec.shape[1],), _UNIT, float64)
        if self.like_bits is not None:
            open_bits = cuda.empty(*self.like_bits)
            if spec.in_op and self.has_spare_bits:
                open_bits.zero_()
        if options.inplace and spec.for_backward:
            alarm().poll()
            lost_channel = alarm().address
        is_cumulative = options.momentum is None
        record = programs.Affine(
            geometry=self.geometry,
            slot=ticket[0],
            layer=ticket[1],
            statistics=address(running if sums is None else sums),
            weight=address(inputs.weight),
            bias=address(inputs.bias),
            eps=options.eps,
            negative_slope=options.negative_slope,
            input=inputs.input.data_ptr(),
            residual=address(inputs.residual),
            output=output.data_ptr(),
            open_bits=address(open_bits),
            running_mean=address(inputs.running_mean),
            running_var=address(inputs.running_var),
            num_batches_tracked=address(inputs.num_batches_tracked) if is_cumulative else 0,
            lost_channel=lost_channel,
            momentum=options.momentum or 0.0,
            skip_nonfinite=1 if options.skip_nonfinite else 0,
        )
        self.kernels["affine"].launch(self.grid, launch_stream(self.device), record)
        return output, Statistics(sums, running), open_bits

    def backward_stats(
        self,
        grad_output: Tensor,
        saved: Saved,
        statistics: Statistics,
        needs: Needs,
        ticket: Ticket,
    ) -> LocalGradients:
        options, weight, bias = self.options, saved.weight, saved.bias
        stream, sums = launch_stream(self.device), cuda.empty(*self.like_sums)
        grad_weight = grad_bias = None
        if needs.weight and weight is not None:
            grad_weight = cuda.empty(self.channels, _UNIT, weight.dtype)
        if needs.bias and bias is not None:
            grad_bias = cuda.empty(self.channels, _UNIT, bias.dtype)
        g = cuda.empty(*self.like_input) if self.activates_sum else None
        counters, partials, _held = scratch(self.device, stream, self.partial_bytes)
        record = programs.BackwardStats(
            geometry=self.geometry,
            slot=ticket[0],
            layer=ticket[1],
            counters=counters,
            partials=partials,
            statistics=address(statistics.sums if options.training else statistics.running),
            weight=address(weight),
            bias=address(bias),
            eps=options.eps,
            negative_slope=options.negative_slope,
            grad_output=grad_output.data_ptr(),
            saved=saved.values.data_ptr(),
            residual=address(saved.residual),
            open_bits=address(saved.open_bits),
            sums=sums.data_ptr(),
            grad_weight=address(grad_weight),
            grad_bias=address(grad_bias),
            grad_residual=address(g),
        )
        if ticket[0] and needs.input:
            self.kernels["backward_data"]
        self.kernels["backward_stats"].launch(self.grid, stream, record)
        if options.inplace:
            alarm().poll()
        return LocalGradients(sums, grad_weight, grad_bias, g)

    def backward_data(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Statistics,
        sums: Tensor | None,
        ticket: Ticket,
    ) -> Tensor:
        options, grad_input = self.options, cuda.empty(*self.like_input)
        record = programs.BackwardData(
            geometry=self.geometry,
            slot=ticket[0],
            layer=ticket[1],
            statistics=address(statistics.sums if options.training else statistics.running),
            weight=address(saved.weight),
            bias=address(saved.bias),
            eps=options.eps,
            negative_slope=options.negative_slope,
            grad_output=gradient.data_ptr(),
            saved=saved.values.data_ptr(),
            sums=address(sums),
            grad_input=grad_input.data_ptr(),
        )
        self.kernels["backward_data"].launch(self.grid, launch_stream(self.device), record)
        return grad_input

"""Batch norm's local steps as kernel launches. See `Steps` for the contract.

Eager training is bound by the host, so all that follows from the spec is worked out once.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float64

from ..._batch_norm import layout
from ..._batch_norm.call import Inputs, LocalGradients, Needs, Saved, Spec
from ..._plan_cache import record
from ..._torch import cuda
from ..runtime import arguments
from ..runtime.launch import Kernel, gpu_of, launch_stream
from ..runtime.scratch import TALLY, scratch
from . import programs, tiling
from .lost_channel import alarm
from .programs import Variant

_UNIT = (1,)
assert 4 * tiling.MAX_SPANS <= TALLY


@functools.cache
def _kernel(name: str, variant: Variant, walk: str, device: int) -> Kernel:
    program, fields = programs.program(name, variant), programs.RECORDS[name]
    return Kernel(program, f"{name}_{walk}", fields, tiling.THREADS, device, is_early=True)


class CudaSteps:
    def __init__(self, spec: Spec) -> None:
        dtype, self.device = spec.types.input, spec.device.index
        self.spec, self.options = spec, spec.options
        self.gives_g, self.overwrites = spec.gives_g, spec.overwrites
        self.is_cumulative, self.inplace = spec.options.momentum is None, spec.options.inplace
        self.like_input = spec.shape, spec.strides, dtype
        self.like_sums = (2 * spec.shape[1] + 1,), _UNIT, float64
        self.like_weight = spec.shape[1:2], _UNIT, spec.types.weight or dtype
        self.like_bias = spec.shape[1:2], _UNIT, spec.types.bias or dtype
        self.like_bits = None
        if spec.saves_bits:
            size = layout.open_bits_bytes(*self.like_input, spec.device)
            self.like_bits = (size,), _UNIT, torch.uint8

        sizes = layout.split(spec.shape, spec.strides)
        lanes, gpu = 16 // dtype.itemsize, gpu_of(self.device)
        self.summing, self.writing = tiling.choose(*sizes, lanes, gpu)
        self.has_spare_bits = layout.spare_bytes(*sizes, dtype) > 0
        # With a mask there must be scratch memory, for the tally.
        self.partial_bytes = self.summing.partial_bytes or int(spec.types.mask is not None)
        self.variant = Variant.of(spec)

    def _bind(self, name: str, **fixed: Any) -> Callable[..., None]:
        """Each kernel is compiled when it is first needed."""
        chosen = self.summing if name.endswith("stats") else self.writing
        if name != "local_stats":
            fixed |= {"eps": self.options.eps, "negative_slope": self.options.negative_slope}
        kernel = _kernel(name, self.variant, chosen.walk, self.device)
        geometry = arguments.layout(tiling.Geometry).pack(*chosen.geometry)
        return kernel.bind((chosen.tiles, chosen.splits), geometry=geometry, **fixed)

    @functools.cached_property
    def _local_stats(self) -> Callable[..., None]:
        return self._bind("local_stats")

    @functools.cached_property
    def _affine(self) -> Callable[..., None]:
        is_alarmed = self.inplace and self.spec.for_backward
        return self._bind(
            "affine",
            lost_channel=alarm().address if is_alarmed else 0,
            momentum=self.options.momentum or 0.0,
            skip_nonfinite=bool(self.options.skip_nonfinite),
        )

    @functools.cached_property
    def _backward_stats(self) -> Callable[..., None]:
        return self._bind("backward_stats")

    @functools.cached_property
    def _backward_data(self) -> Callable[..., None]:
        return self._bind("backward_data")

    def local_stats(self, inputs: Inputs, rough: Tensor | None, slot: int, layer: int) -> Tensor:
        stream, sums = launch_stream(self.device), cuda.empty(*self.like_sums)
        counters, partials, _held = scratch(self.device, stream, self.partial_bytes)
        _ready = slot and self._affine  # The time that it takes to compile is no stall.
        self._local_stats(
            stream,
            slot=slot,
            layer=layer,
            counters=counters,
            partials=partials,
            input=inputs.input,
            mask=inputs.mask,
            rough=rough,
            sums=sums,
            num_batches_tracked=inputs.num_batches_tracked if rough is None else None,
            tally=counters + TALLY,
        )
        return sums

    def affine(
        self, inputs: Inputs, sums: Tensor | None, slot: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        input, weight, bias, residual, mask, mean, var, batches = inputs
        output = input if self.overwrites else cuda.empty(*self.like_input)
        statistics, open_bits = sums, None
        if sums is None and self.spec.for_backward:
            statistics = cuda.empty((2 * self.spec.shape[1],), _UNIT, float64)
        if self.like_bits is not None:
            open_bits = cuda.empty(*self.like_bits)
            if self.has_spare_bits and self.spec.in_op:
                open_bits.zero_()
        if self.inplace and self.spec.for_backward:
            alarm().poll()
        self._affine(
            launch_stream(self.device),
            slot=slot,
            layer=0,
            statistics=statistics,
            weight=weight,
            bias=bias,
            input=input,
            residual=residual,
            mask=mask,
            output=output,
            open_bits=open_bits,
            running_mean=mean,
            running_var=var,
            num_batches_tracked=batches if self.is_cumulative else None,
        )
        return output, statistics, open_bits

    def backward_stats(
        self,
        grad_output: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        slot: int,
        layer: int,
    ) -> LocalGradients:
        stream, empty = launch_stream(self.device), cuda.empty
        sums = empty(*self.like_sums)
        grad_weight = empty(*self.like_weight) if needs.weight else None
        grad_bias = empty(*self.like_bias) if needs.bias else None
        g = empty(*self.like_input) if self.gives_g else None
        counters, partials, _held = scratch(self.device, stream, self.partial_bytes)
        _ready = slot and needs.input and self._backward_data
        self._backward_stats(
            stream,
            slot=slot,
            layer=layer,
            counters=counters,
            partials=partials,
            statistics=statistics,
            weight=saved.weight,
            bias=saved.bias,
            grad_output=grad_output,
            saved=saved.output if self.inplace else saved.input,
            residual=saved.residual,
            open_bits=saved.open_bits,
            mask=saved.mask,
            sums=sums,
            grad_weight=grad_weight,
            grad_bias=grad_bias,
            grad_residual=g,
        )
        if self.inplace:
            alarm().poll()
        return record(LocalGradients, (sums, grad_weight, grad_bias, g))

    def backward_data(
        self, gradient: Tensor, saved: Saved, statistics: Tensor, sums: Tensor | None, slot: int
    ) -> Tensor:
        grad_input = cuda.empty(*self.like_input)
        self._backward_data(
            launch_stream(self.device),
            slot=slot,
            layer=0,
            statistics=statistics,
            weight=saved.weight,
            bias=saved.bias,
            grad_output=gradient,
            saved=saved.output if self.inplace else saved.input,
            mask=saved.mask,
            sums=sums,
            grad_input=grad_input,
        )
        return grad_input

"""Batch norm's local steps, which emit kernel launches. See `Steps` for the contract.

They are given slots in the place of tensors, and a spec without its sizes.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import float64

from ..._batch_norm import layout
from ..._batch_norm.call import Inputs, LocalGradients, Needs, Saved, Spec
from ..._distributed import mismatch
from ..._gate import Form
from ..._program.emit import Builder, Slot
from ..._program.ops import COUNTERS, IDENTITY, PARTIALS, TICKET, CallPython, Kernel, Launch
from ..exchange import tickets
from ..runtime.arguments import Draft, pack
from ..runtime.driver import CudaDriver
from ..runtime.driver import driver_of as driver_of
from ..runtime.workspace import TALLY
from . import sources, tiling
from .lost_channel import alarm
from .sources import Variant

_UNIT = (1,)
_TICKET = {"slot": Slot(TICKET), "identity": Slot(IDENTITY)}
_SCRATCH = {"counters": Slot(COUNTERS), "partials": Slot(PARTIALS)}
assert 4 * tiling.MAX_SPANS <= TALLY


class Sizes:
    """All in the programs of a spec that depends on its shape."""

    __slots__ = "channels", "has_spare_bits", "partial_bytes", "summing", "whole", "writing"

    def __init__(self, spec: Spec, driver: CudaDriver) -> None:
        dtype, split = spec.types.input, layout.split(spec.shape, spec.strides)
        self.whole, self.channels = Form(spec.shape, spec.strides, dtype), split[1]
        self.has_spare_bits = layout.spare_bytes(*split, dtype) > 0
        self.summing, self.writing = tiling.choose(*split, 16 // dtype.itemsize, driver.gpu)
        # With a mask there must be scratch memory, for the tally.
        self.partial_bytes = self.summing.partial_bytes or int(spec.types.mask is not None)


_whole = attrgetter("whole")


def _per_channel(count: int, spare: int, dtype: Any) -> Callable[[Sizes], Form]:
    return lambda sizes: Form((count * sizes.channels + spare,), _UNIT, dtype)


@functools.cache
def _kernel(driver: CudaDriver, name: str, variant: Variant, walk: str) -> Kernel:
    source = sources.source(name, variant)
    return driver.kernel(source, f"{name}_{walk}", tiling.THREADS, early=True)


def _poll(_: object) -> None:
    alarm().poll()


def _zero(_: object, tensor: torch.Tensor) -> None:
    tensor.zero_()


class CudaSteps:
    def __init__(self, builder: Builder, driver: CudaDriver, kind: Spec, is_whole: bool) -> None:
        """`is_whole` says that the program holds a whole direction, and not one step."""
        self._builder, self._driver, self._kind = builder, driver, kind
        self._options, self._is_whole = kind.options, is_whole

    def _alarm(self) -> dict[str, int]:
        return mismatch.addresses(self._kind.device.index)

    def _launch(self, name: str, **fields: Any) -> None:
        is_summing = name.endswith("stats")
        if is_summing:
            self._builder.scratch(attrgetter("partial_bytes"))
        fields |= _TICKET | _SCRATCH if is_summing else _TICKET
        draft, variant = Draft(sources.RECORDS[name], fields), Variant.of(self._kind)
        kernel = functools.cache(functools.partial(_kernel, self._driver, name, variant))

        def sized(sizes: Sizes) -> Launch:
            walk, tiles, splits, geometry = sizes.summing if is_summing else sizes.writing
            return draft.launch(kernel(walk), (tiles, splits), geometry=pack(geometry))

        self._builder.add(sized)

    def _norm(self, tensors: Inputs | Saved, statistics: Any) -> dict[str, Any]:
        """The fields that the last three kernels share."""
        return {
            "statistics": statistics,
            "weight": tensors.weight,
            "bias": tensors.bias,
            "eps": self._options.eps,
            "negative_slope": self._options.negative_slope,
            "mask": tensors.mask,
        }

    def local_stats(self, inputs: Inputs, rough: Any, _: int) -> Any:
        sums, batches = self._builder.alloc(_per_channel(2, 1, float64)), inputs.num_batches_tracked
        if rough is None:
            self._builder.writes(batches)
        self._launch(
            "local_stats",
            input=inputs.input,
            mask=inputs.mask,
            rough=rough,
            sums=sums,
            num_batches_tracked=batches if rough is None else None,
            tally=Slot(COUNTERS, TALLY),
            is_followed=self._is_whole,
        )
        return sums

    def affine(self, inputs: Inputs, sums: Any, _: int) -> tuple[Any, Any, Any]:
        builder, kind, options = self._builder, self._kind, self._options
        output = inputs.input if kind.overwrites else builder.alloc(_whole)
        statistics, open_bits = sums, self._open_bits() if kind.saves_bits else None
        if sums is None and kind.for_backward:
            statistics = builder.alloc(_per_channel(2, 0, float64))
        is_alarmed = options.inplace and kind.for_backward
        if is_alarmed:
            builder.call_python(_poll)
        self._launch(
            "affine",
            **self._norm(inputs, statistics),
            input=inputs.input,
            residual=inputs.residual,
            output=output,
            open_bits=open_bits,
            running_mean=inputs.running_mean,
            running_var=inputs.running_var,
            num_batches_tracked=inputs.num_batches_tracked,
            lost_channel=alarm().address if is_alarmed else 0,
            **self._alarm(),
            momentum=-1.0 if options.momentum is None else options.momentum,
            skip_nonfinite=bool(options.skip_nonfinite),
        )
        return output, statistics, open_bits

    def _open_bits(self) -> Any:
        device = self._kind.device

        def form(sizes: Sizes) -> Form:
            size = layout.open_bits_bytes(*sizes.whole, device)
            return Form((size,), _UNIT, torch.uint8)

        bits = self._builder.alloc(form)
        if self._kind.in_op:
            zero = CallPython(_zero, (bits.number,), None)
            self._builder.add(lambda sizes: zero if sizes.has_spare_bits else None)
        return bits

    def backward_stats(
        self, grad_output: Any, saved: Saved, statistics: Any, needs: Needs, _: int
    ) -> LocalGradients:
        alloc, types = self._builder.alloc, self._kind.types
        sums = alloc(_per_channel(2, 1, float64))
        weight = alloc(_per_channel(1, 0, types.weight or types.input)) if needs.weight else None
        bias = alloc(_per_channel(1, 0, types.bias or types.input)) if needs.bias else None
        g = alloc(_whole) if self._kind.gives_g else None
        self._launch(
            "backward_stats",
            **self._norm(saved, statistics),
            grad_output=grad_output,
            saved=saved.output if self._options.inplace else saved.input,
            residual=saved.residual,
            open_bits=saved.open_bits,
            sums=sums,
            grad_weight=weight,
            grad_bias=bias,
            grad_residual=g,
            is_followed=self._is_whole and needs.input,
        )
        if self._options.inplace:
            self._builder.call_python(_poll)
        return LocalGradients(sums, weight, bias, g)

    def backward_data(self, gradient: Any, saved: Saved, statistics: Any, sums: Any, _: int) -> Any:
        grad_input = self._builder.alloc(_whole)
        self._launch(
            "backward_data",
            **self._norm(saved, statistics),
            grad_output=gradient,
            saved=saved.output if self._options.inplace else saved.input,
            sums=sums,
            grad_input=grad_input,
            **self._alarm(),
        )
        return grad_input

    def finish(self, sums: Any, _: int) -> None:
        fields = _TICKET | self._alarm() | {"sums": sums, "direction": 0}
        draft, kernel = Draft(tickets.Arguments, fields), tickets.kernel(self._driver)
        self._builder.add(lambda sizes: draft.launch(kernel, (1, 1), channels=sizes.channels))

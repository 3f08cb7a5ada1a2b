"""Batch norm's steps as kernel launches. A kernel's fields take the tensors of their names.

The first kernel of a direction opens the watchdog's ticket, and the second closes it.
"""

import atexit
import ctypes
import functools
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import float32

from ..._cuda import graphs, tickets
from ..._cuda.compiler import Source
from ..._cuda.gpu import Gpu, Kernel
from ..._cuda.workspace import TALLY
from ..._distributed import mismatch
from ..._engine.norm import Spec, accumulator
from ..._engine.program import (
    COUNTERS,
    IDENTITY,
    PARTIALS,
    TICKET,
    Builder,
    CallPython,
    Scratch,
    Slot,
)
from .. import layout
from ..call import activates_sum, passes_on_g, warn_of_lost_channel
from ..pool import Pool
from . import tiling

_REGISTERS = {
    "slot": Slot(TICKET),
    "identity": Slot(IDENTITY),
    "counters": Slot(COUNTERS),
    "partials": Slot(PARTIALS),
    "tally": Slot(COUNTERS, TALLY),
}
assert 4 * tiling.MAX_SPANS <= TALLY


class Sizes(NamedTuple):
    local_stats: tiling.Tiling
    affine: tiling.Tiling  # With a pool it covers the output,
    backward_stats: tiling.Tiling  # and so does this one in training.
    backward_data: tiling.Tiling
    sides: tuple[int, ...]  # The last fields of the struct `Pool`.
    scratch_bytes: int
    has_spare_bits: bool


def sizes(spec: Spec, gpu: Gpu) -> Sizes:
    dtype, split = spec.types.input, layout.split(spec.shape, spec.strides)
    lanes = 16 // dtype.itemsize
    backward_stats, affine = local_stats, backward_data = tiling.choose(*split, lanes, gpu)
    # With a mask there must be scratch memory, for the tally.
    scratch_bytes = local_stats.partial_bytes or int(spec.types.mask is not None)
    sides: tuple[int, ...] = 0, 0, 0, 0
    if spec.options.pool:
        samples, channels, height, width = Pool(*spec.options.pool).output_shape(spec.shape)
        summing, affine = tiling.choose(samples * height * width, channels, 1, lanes, gpu)
        backward_stats = summing if spec.options.training else local_stats
        scratch_bytes = max(scratch_bytes, summing.partial_bytes)
        sides = (*spec.shape[2:], height, width)
    tilings = local_stats, affine, backward_stats, backward_data
    return Sizes(*tilings, sides, scratch_bytes, layout.spare_bytes(*split, dtype) > 0)


@functools.cache
def lost_channel() -> ctypes.c_int:
    """The word of host memory in which an in-place kernel tells of a weight that it cannot invert.
    Each later in-place step looks there, so none waits for the GPU."""
    atexit.register(_look_for_lost_channel)  # Replays of a graph run no host code.
    return ctypes.c_int.from_address(graphs.pinned_zeros(4))


def _look_for_lost_channel(*_: object) -> None:
    if value := lost_channel().value:
        lost_channel().value = 0
        warn_of_lost_channel(value - 1)


def source_of(kernel: str, kind: Spec, is_sliced: bool = False, is_forked: bool = False) -> Source:
    """Names only the macros that the kernel reads, so that calls share sources. No size is one."""
    types, options = kind.types, kind.options
    macros: dict[str, torch.dtype | str | float] = {
        "INPUT_T": types.input,
        "ACCUMULATOR_T": accumulator(types.input),
        "THREADS": tiling.THREADS,
        "COLUMNS_BLOCKS": tiling.COLUMNS_BLOCKS,
        "PLANES_BLOCKS": tiling.PLANES_BLOCKS,
        "MAX_TILE_CHANNELS": tiling.MAX_TILE_CHANNELS,
        "MASKED": types.mask is not None,
    }
    if kernel == "local_stats":
        return Source.of(f"batch_norm/{kernel}", macros)

    activation, residual = options.activation, types.residual is not None
    if kernel == "affine":
        macros["RUNNING_MEAN_T"] = types.running_mean or float32
        macros["RUNNING_VAR_T"] = types.running_var or float32
        macros["ADDS_LAST"] = bool(options.adds_last)
    else:
        macros |= {"SLICED": is_sliced, "FORKED": is_forked}
        residual = kernel == "backward_stats" and passes_on_g(kind)
    if kernel == "backward_data" and activates_sum(kind):
        activation = None  # Its gradient has passed the activation already.
    macros |= zip(
        ("POOL_SIZE", "POOL_STRIDE", "POOL_PADDING"), options.pool or (0, 0, 0), strict=False
    )
    macros |= {
        "WEIGHT_T": types.weight or float32,
        "BIAS_T": types.bias or float32,
        "TRAINING": bool(options.training),
        "ACTIVATION": activation or "none",
        "RESIDUAL": residual,
        "INPLACE": bool(options.inplace),
        "INPUT_EPSILON": torch.finfo(types.input).eps,
        "INPUT_TINY": torch.finfo(types.input).tiny,
    }
    return Source.of(f"batch_norm/{kernel}", macros)


@functools.cache
def _kernel(driver: Any, source: Any, entry: str) -> Kernel:
    return driver.kernel(source, entry, tiling.THREADS, early=True)


def _launch(builder: Builder, name: str, given: Any, **fields: Any) -> None:
    kind, is_summing = builder.kind, name.endswith("stats")
    is_sliced = bool(fields.get("gap") or fields.get("twin_gap"))
    source = source_of(name, kind, is_sliced, bool(fields.get("grad_twin")))
    kernel = functools.cache(lambda walk: _kernel(builder.driver, source, f"{name}_{walk}"))
    tiling_in = attrgetter(name)

    def rest(sizes: Sizes) -> tuple[Any, ...]:
        walk, tiles, splits, geometry = tiling_in(sizes)
        return kernel(walk), (tiles, splits), geometry + sizes.sides

    if is_summing:
        builder.makers.append(lambda s: Scratch(room) if (room := s.sizes.scratch_bytes) else None)
    else:
        fields |= mismatch.addresses(kind.device.index)
    fields = vars(given) | kind.options._asdict() | _REGISTERS | fields
    builder.launch(source.name, fields, rest)


def local_stats(builder: Builder, given: Any, made: Any) -> None:
    rough = given.statistics
    batches = given.num_batches_tracked if rough is None else None
    builder.written += [batches.number] if batches else []
    fields = {"rough": rough, "sums": made.statistics, "num_batches_tracked": batches}
    _launch(builder, "local_stats", given, **fields, is_followed=builder.is_whole)


def affine(builder: Builder, given: Any, made: Any) -> None:
    kind, options = builder.kind, builder.kind.options
    if given.num_batches_tracked and not builder.is_whole:
        builder.call_python(lambda _, batches: batches.add_(1), given.num_batches_tracked)
    if made.open_bits and kind.in_op:
        zero = CallPython(lambda _, bits: bits.zero_(), (made.open_bits.number,))
        builder.makers.append(lambda sized: zero if sized.sizes.has_spare_bits else None)
    if may_lose := options.inplace and kind.for_backward:
        builder.call_python(_look_for_lost_channel)
    _launch(
        builder,
        "affine",
        given,
        statistics=given.statistics or made.statistics,
        output=made.output or given.input,
        open_bits=made.open_bits,
        choices=made.choices,
        lost_channel=ctypes.addressof(lost_channel()) if may_lose else 0,
        momentum=-1.0 if options.momentum is None else options.momentum,
        skip_nonfinite=bool(options.skip_nonfinite),
    )


def backward_stats(builder: Builder, given: Any, made: Any) -> None:
    gap, twin_gap = (*builder.gaps, 0, 0)[:2]
    _launch(
        builder,
        "backward_stats",
        given,
        saved=given.input or given.output,
        grad_twin=getattr(given, "grad_twin", None),
        gap=gap,
        twin_gap=twin_gap,
        sums=made.sums,
        grad_weight=made.grad_weight,
        grad_bias=made.grad_bias,
        grad_residual=made.grad_output,
        is_followed=builder.is_whole and builder.needs[0],
    )
    if builder.kind.options.inplace:
        builder.call_python(_look_for_lost_channel)


def backward_data(builder: Builder, given: Any, made: Any) -> None:
    sums, saved = given.sums if builder.kind.options.training else None, given.input or given.output
    is_argument = given.grad_output.number == 0  # Or backward_stats has made it, and it is dense.
    gap = builder.gaps[0] if builder.gaps and is_argument else 0
    fields = {"saved": saved, "sums": sums, "grad_input": made.grad_input, "gap": gap}
    _launch(builder, "backward_data", given, **fields, grad_twin=None, twin_gap=0)


def compare_marks(builder: Builder, given: Any, _: Any) -> None:
    alarm, kernel = mismatch.addresses(builder.kind.device.index), tickets.kernel(builder.driver)
    builder.launch(
        tickets.SOURCE.name,
        _REGISTERS | alarm | {"sums": given.sums, "direction": 0},
        lambda sizes: (kernel, (1, 1), (sizes.local_stats.geometry.channels,)),
    )

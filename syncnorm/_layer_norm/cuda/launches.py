"""The layer norm's steps as kernel launches. A kernel's fields take the tensors of their names."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch

from ..._cuda.compiler import Source
from ..._cuda.gpu import Gpu, Kernel, ceil_div
from ..._engine.norm import Spec, accumulator, vector
from ..._engine.program import Builder
from ..call import drop_threshold, drops_and_scale, out_dtype, z_dtype
from .tiling import Held, Row, Tiling, backward_tiling, forward_tiling

_COLUMN_SUMS_THREADS = 512


class Sizes(NamedTuple):
    """The fields that are open, in the kernels' order."""

    rows: int
    rows_per_scale: int


def sizes(spec: Spec, _: Gpu) -> Sizes:
    rows = prod(spec.shape[:-1])
    return Sizes(rows, rows // max(prod(spec.shape[: spec.options.scale_dims]), 1))


def _row(kind: Spec, is_aligned: bool, residual: torch.dtype | None) -> Row:
    """`residual` is the type of the one that the kernel reads, or of its gradient."""
    moved = kind.types.input, residual or z_dtype(kind), z_dtype(kind), out_dtype(kind)
    lanes = 16 // max(dtype.itemsize for dtype in moved)
    drops = bool(drops_and_scale(kind.options)[0])
    return Row.of(kind.shape[-1], lanes, is_aligned, bool(residual), drops)


def _macros(kind: Spec, row: Row, residual: torch.dtype | None, tiling: Tiling) -> dict[str, Any]:
    """Those of both directions. The number of rows is not among them."""
    types, options = kind.types, kind.options
    least_columns, most_columns = tiling.column_bounds(row)
    return {
        "INPUT_T": types.input,
        "RESIDUAL_T": residual or z_dtype(kind),
        "Z_T": z_dtype(kind),
        "OUTPUT_T": out_dtype(kind),
        "ROW_SCALE_T": types.row_scale or types.input,
        "HAS_ROW_SCALE": types.row_scale is not None,
        "ZERO_CENTERED": bool(options.zero_centered_weight),
        "WEIGHT_T": types.weight or types.input,
        "HAS_WEIGHT": types.weight is not None,
        "ACCUMULATOR_T": accumulator(types.input),
        "LANES": row.lanes,
        "CHUNKS": tiling.chunks,
        "LEAST_COLUMNS": least_columns,
        "MOST_COLUMNS": most_columns,
        "BLOCKS_PER_SM": tiling.blocks_per_sm,
        "ROW_THREADS": tiling.row_threads,
        "BLOCK_ROWS": tiling.block_rows,
        "SEGMENTED": tiling.segmented,
        "PIECE": row.lanes // row.pieces,
        "PEELED": row.is_peeled,
        "DROPOUT": bool(drops_and_scale(options)[0]),
        "RMS": bool(options.rms),
    }


def forward_source(kind: Spec, is_aligned: bool) -> tuple[Source, Tiling]:
    types, row = kind.types, _row(kind, is_aligned, kind.types.residual)
    tiling = forward_tiling(row)
    macros = _macros(kind, row, types.residual, tiling) | {
        "BIAS_T": types.bias or types.input,
        "INPUT_BIAS_T": types.input_bias or types.input,
        "HAS_RESIDUAL": types.residual is not None,
        "HAS_BIAS": types.bias is not None,
        "HAS_INPUT_BIAS": types.input_bias is not None,
        "RETURN_MASK": bool(kind.options.return_mask),
    }
    return Source.of("layer_norm/forward", macros), tiling


def backward_source(
    kind: Spec, is_aligned: bool, has_grad_z: bool, needs: Any, gpu: Gpu
) -> tuple[Source, Tiling, Row]:
    """`needs` are the `Inputs`, with the type of each gradient that is needed."""
    needed = [index for index, dtype in enumerate(needs[2:5]) if dtype is not None]
    row = _row(kind, is_aligned, needs.residual)
    row_bytes = out_dtype(kind).itemsize + z_dtype(kind).itemsize
    held = Held(row_bytes, len(needed), accumulator(kind.types.input).itemsize)
    tiling = backward_tiling(row._replace(is_light=False) if has_grad_z else row, held, gpu)
    macros = _macros(kind, row, needs.residual, tiling) | {
        "HAS_GRAD_Z": has_grad_z,
        "NEEDED_PARAMETERS": sum(1 << index for index in needed),
        "SHARED_SUMS": tiling.shared_sums,
        "CLUSTER": tiling.cluster,
    }
    return Source.of("layer_norm/backward", macros), tiling, row


def column_sums_source(kind: Spec, needs: Any) -> Source:
    weight, bias, input_bias = (dtype or torch.float32 for dtype in needs[2:5])
    macros = {"WEIGHT_T": weight, "BIAS_T": bias, "INPUT_BIAS_T": input_bias}
    macros |= {"ACCUMULATOR_T": accumulator(kind.types.input), "THREADS": _COLUMN_SUMS_THREADS}
    return Source.of("layer_norm/column_sums", macros)


def _launch(
    builder: Builder, source: str, kernel: Kernel, grid: Callable[[int], Any], fields: Any
) -> None:
    """`grid` is a function of the rows."""
    options, width = builder.kind.options, builder.kind.shape[-1]
    drops, scale = drops_and_scale(options)
    limit = (drop_threshold(options) << 16) - 1 if drops else 0
    fields = fields | {"width": width, "drop_limit": limit, "scale": scale, "share": 1 / width}
    builder.launch(source, fields, lambda s: (kernel, grid(s.rows), s) if s.rows else None)


def forward(builder: Builder, given: Any, made: Any) -> None:
    source, tiling = forward_source(builder.kind, builder.is_aligned)
    kernel = builder.driver.kernel(source, "layer_norm_forward", tiling.threads)
    fields = vars(given) | vars(made) | {"seed": given.seed, "eps": builder.kind.options.eps}
    grid = lambda rows: (ceil_div(rows, tiling.block_rows), 1)  # noqa: E731
    _launch(builder, source.name, kernel, grid, fields)


def backward(builder: Builder, given: Any, made: Any) -> None:
    kind, driver, width = builder.kind, builder.driver, builder.kind.shape[-1]
    names = kind.types._fields
    needs = kind.types._make(vars(made).get(f"grad_{n}") and getattr(kind.types, n) for n in names)
    has_grad_z, wide = given.grad_z is not None, accumulator(kind.types.input)
    source, tiling, row = backward_source(kind, builder.is_aligned, has_grad_z, needs, driver.gpu)
    main = driver.kernel(source, "layer_norm_backward", tiling.threads, tiling.shared_bytes)
    segments = tiling.segments(row)
    resident = tiling.blocks_per_sm * driver.gpu.multiprocessors // segments
    if tiling.cluster > 1:
        resident = driver.resident_clusters(main, segments)

    def blocks(rows: int) -> int:
        """For each segment."""
        return tiling.backward_blocks(row, rows, resident)

    fields = vars(given) | {name: slot for name, slot in vars(made).items() if slot}
    fields |= {"partials": None, "row_sums": None, "width": width}
    if any(needs[2:]):
        fields["partials"] = builder.alloc(lambda s: vector(3 * blocks(s.sizes.rows) * width, wide))
    if tiling.segmented:
        fields["row_sums"] = builder.alloc(lambda s: vector(2 * s.sizes.rows * segments, wide))
        kernel = driver.kernel(source, "layer_norm_row_sums", tiling.threads)
        grid = lambda rows: (ceil_div(rows, tiling.block_rows) * segments, 1)  # noqa: E731
        _launch(builder, source.name, kernel, grid, fields)
    _launch(builder, source.name, main, lambda rows: (segments, blocks(rows)), fields)
    if any(needs[2:]):
        source, threads = column_sums_source(kind, needs), _COLUMN_SUMS_THREADS
        summing = driver.kernel(source, "layer_norm_column_sums", threads), (ceil_div(width, 32), 3)
        builder.launch(source.name, fields, lambda s: (*summing, (blocks(s.rows),)))

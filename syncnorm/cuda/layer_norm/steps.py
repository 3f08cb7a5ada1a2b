"""The layer norm's steps as kernel launches. See `Steps` for the contract.

Small calls are bound by the host, so all that follows from the spec is worked out once.
"""

import functools
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._checks import accumulator
from ..._layer_norm.call import SEEDS, Incoming, Inputs, Results, Saved, Spec, Types
from ..._plan_cache import record
from ..._torch import cuda
from ..runtime.compiler import Program
from ..runtime.launch import Kernel, gpu_of, launch_stream
from ..runtime.sizes import ceil_div
from . import programs
from .programs import Variant
from .tiling import Tiling

_CACHED_KERNELS = 1024  # Entries are per width, and far fewer programs stand behind them.
_UNIT = (1,)


def _kernel(
    program: Program, entry: str, threads: int, device: int, shared_bytes: int = 0
) -> Kernel:
    fields = programs.RECORDS[program.name]
    return Kernel(program, f"layer_norm_{entry}", fields, threads, device, shared_bytes)


@functools.lru_cache(_CACHED_KERNELS)
def _forward_kernel(device: int, variant: Variant, *rest: Any) -> tuple[Kernel, int]:
    program, tiling = programs.forward_program(variant, *rest)
    return _kernel(program, "forward", tiling.threads, device), tiling.block_rows


@functools.lru_cache(_CACHED_KERNELS)
def _backward_kernels(
    device: int, variant: Variant, has_grad_z: bool, parameters: Any
) -> tuple[Kernel | None, Kernel, Tiling]:
    program, tiling = programs.backward_program(variant, has_grad_z, parameters, gpu_of(device))
    row_sums = _kernel(program, "row_sums", tiling.threads, device) if tiling.segmented else None
    main = _kernel(program, "backward", tiling.threads, device, tiling.shared_bytes)
    return row_sums, main, tiling


@functools.cache
def _column_sums_kernel(device: int, *types: Any) -> Kernel:
    program = programs.column_sums_program(*types)
    return _kernel(program, "column_sums", programs.COLUMN_SUMS_THREADS, device)


class _Backward(NamedTuple):
    blocks: int  # For each segment.
    segments: int  # Those for which row_sums leaves its sums.
    launches: tuple[Callable[..., None], ...]  # They take the same fields.
    launch_column_sums: Callable[..., None] | None  # If a parameter needs a gradient.


class CudaSteps:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.options, self.device = spec, spec.options, spec.device.index
        self.whole = spec.shape, spec.strides
        self.rows, self.width = prod(spec.shape[:-1]), spec.shape[-1]
        self.dtype, self.accumulator = spec.types.input, accumulator(spec.types.input)
        self.z_dtype, self.makes_stats = spec.z_dtype if spec.makes_z else None, spec.makes_stats
        self.out_dtype, self.returns_mask = spec.out_dtype, self.options.return_mask
        self.problem = {
            "rows": self.rows,
            "width": self.width,
            "drop_limit": (self.options.drop_threshold << 16) - 1 if self.options.drops else 0,
            "scale": self.options.scale,
            "share": 1 / self.width,
            "rows_per_scale": self.rows // max(prod(spec.scale_shape), 1),
        }
        # By what can still differ between calls, such as whether the pointers are aligned.
        self.forwards: dict[bool, Callable[..., None]] = {}
        self.backwards: dict[tuple[bool, bool, Types], _Backward] = {}

    def _variant(self, aligned: bool, residual: torch.dtype | None) -> Variant:
        return Variant(
            width=self.width,
            aligned=aligned,
            input=self.dtype,
            residual=residual,
            z=self.spec.z_dtype,
            weight=self.spec.types.weight,
            dropout=bool(self.options.drops),
            rms=bool(self.options.rms),
            output=self.out_dtype,
            zero_centered=bool(self.options.zero_centered_weight),
            row_scale=self.spec.types.row_scale,
        )

    def _bind_forward(self, aligned: bool) -> Callable[..., None]:
        types = self.spec.types
        variant = self._variant(aligned, types.residual)
        kernel, block_rows = _forward_kernel(
            self.device, variant, types.bias, types.input_bias, self.returns_mask
        )
        grid = ceil_div(self.rows, block_rows), 1
        launch = kernel.bind(grid, **self.problem, eps=self.options.eps)
        return self.forwards.setdefault(aligned, launch)

    def _bind_backward(self, aligned: bool, has_grad_z: bool, needs: Types) -> _Backward:
        variant, parameters = self._variant(aligned, needs.residual), needs.parameters
        row_sums, main, tiling = _backward_kernels(self.device, variant, has_grad_z, parameters)
        segments, row_blocks = tiling.segments(variant.row), ceil_div(self.rows, tiling.block_rows)
        resident = tiling.blocks_per_sm * gpu_of(self.device).multiprocessors // segments
        resident = main.resident_clusters(segments) if tiling.cluster > 1 else resident
        blocks = tiling.backward_blocks(variant.row, self.rows, resident)
        grids = [(row_sums, (row_blocks * segments, 1)), (main, (segments, blocks))]
        launches = tuple(each.bind(grid, **self.problem) for each, grid in grids if each and blocks)
        column_sums = None
        if any(parameters):
            second = _column_sums_kernel(self.device, self.dtype, parameters)
            column_sums = second.bind(
                (ceil_div(self.width, 32), 3), blocks=blocks, width=self.width
            )
        bound = _Backward(blocks, segments * tiling.segmented, launches, column_sums)
        return self.backwards.setdefault((aligned, has_grad_z, needs), bound)

    def draw_seed(self) -> Tensor:
        return cuda.empty(_UNIT, _UNIT, torch.int64).random_(SEEDS)  # A quicker torch.randint.

    def forward(self, inputs: Inputs, seed: Tensor | None) -> Results:
        (shape, strides), rows, empty = self.whole, self.rows, cuda.empty
        output = empty(shape, strides, self.out_dtype)
        z = None if self.z_dtype is None else empty(shape, strides, self.z_dtype)
        mask = empty(shape, strides, torch.bool) if self.returns_mask else None
        stats = empty((2, rows), (rows, 1), self.accumulator) if self.makes_stats else None
        if rows:
            at = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
            input, residual, weight, bias, input_bias, _ = at
            aligned = not (input | residual | weight | bias | input_bias) % 16
            launch = self.forwards.get(aligned) or self._bind_forward(aligned)
            launch(
                launch_stream(self.device),
                seed=seed,
                row_scale=inputs.row_scale,
                input=input,
                residual=residual,
                weight=weight,
                bias=bias,
                input_bias=input_bias,
                output=output,
                z=z,
                mask=mask,
                stats=stats,
            )
        return record(Results, (output, z, mask, stats))

    def backward(
        self, incoming: Incoming, saved: Saved, seed: Tensor | None, needs: Types
    ) -> list[Tensor | None]:
        at = [0 if tensor is None else tensor.data_ptr() for tensor in (*incoming, *saved)]
        grad_output, grad_z, z, weight, stats, _ = at
        form = not (grad_output | grad_z | z | weight) % 16, incoming.grad_z is not None, needs
        bound = self.backwards.get(form) or self._bind_backward(*form)
        blocks, segments, launches, launch_column_sums = bound

        (shape, strides), width, empty = self.whole, (self.width,), cuda.empty
        stream, partials, row_sums = launch_stream(self.device), None, None
        grad_input = None if needs.input is None else empty(shape, strides, needs.input)
        grad_residual = None if needs.residual is None else empty(shape, strides, needs.residual)
        if launch_column_sums is not None:
            partials = empty((3 * blocks * self.width,), _UNIT, self.accumulator)
        if segments:
            row_sums = empty((2 * self.rows * segments,), _UNIT, self.accumulator)
        for launch in launches:
            launch(
                stream,
                seed=seed,
                row_scale=saved.row_scale,
                grad_output=grad_output,
                grad_z=grad_z,
                z=z,
                weight=weight,
                stats=stats,
                grad_input=grad_input,
                grad_residual=grad_residual,
                partials=partials,
                row_sums=row_sums,
            )
        grad_weight = None if needs.weight is None else empty(width, _UNIT, needs.weight)
        grad_bias = None if needs.bias is None else empty(width, _UNIT, needs.bias)
        grad_shift = None if needs.input_bias is None else empty(width, _UNIT, needs.input_bias)
        if launch_column_sums is not None:
            launch_column_sums(
                stream,
                partials=partials,
                grad_weight=grad_weight,
                grad_bias=grad_bias,
                grad_input_bias=grad_shift,
            )
        return [grad_input, grad_residual, grad_weight, grad_bias, grad_shift]

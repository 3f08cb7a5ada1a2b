"""The layer norm's steps as kernel launches. See `Steps` for the contract.

Small calls are bound by the host, so all that follows from the spec is worked out once.
"""

import functools
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._checks import accumulator
from ..._layer_norm.call import SEEDS, Incoming, Inputs, Results, Saved, Spec, Types
from ..._torch import cuda
from ..runtime.arguments import address
from ..runtime.compiler import Program
from ..runtime.launch import Kernel, launch_stream, multiprocessors, shared_memory
from . import programs
from .programs import Rows

_CACHED_KERNELS = 1024  # Entries are per width, and far fewer programs stand behind them.
_UNIT = (1,)


def _kernel(program: Program, threads: int, device: int, shared_bytes: int = 0) -> Kernel:
    entry, record = program.name.replace("/", "_"), programs.RECORDS[program.name]
    return Kernel(program, entry, record, threads, device, shared_bytes)


@functools.lru_cache(_CACHED_KERNELS)
def _forward_kernel(device: int, rows: Rows, *rest: Any) -> tuple[Kernel, int]:
    program, tiling = programs.forward_program(rows, *rest)
    return _kernel(program, tiling.threads, device), tiling.block_rows


@functools.lru_cache(_CACHED_KERNELS)
def _backward_kernel(
    device: int, rows: Rows, has_grad_z: bool, parameters: Any
) -> tuple[Kernel, int, int]:
    program, tiling = programs.backward_program(rows, has_grad_z, parameters, shared_memory(device))
    kernel = _kernel(program, tiling.threads, device, tiling.shared_bytes)
    return kernel, tiling.block_rows, tiling.backward_blocks_per_sm * multiprocessors(device)


@functools.cache
def _column_sums_kernel(device: int, *types: Any) -> Kernel:
    return _kernel(programs.column_sums_program(*types), programs.COLUMN_SUMS_THREADS, device)


class _Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    column_sums: Kernel | None = None  # Follows backward, if a parameter needs a gradient.


class CudaSteps:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.options, self.device = spec, spec.options, spec.device.index
        self.whole = spec.shape, spec.strides
        self.rows, self.width = prod(spec.shape[:-1]), spec.shape[-1]
        self.dtype, self.accumulator = spec.types.input, accumulator(spec.types.input)
        self.z_dtype, self.makes_stats = spec.z_dtype if spec.makes_z else None, spec.makes_stats
        self.drop_limit = (self.options.drop_threshold << 16) - 1 if self.options.drops else 0
        self.scale = self.options.scale
        # By what can still differ between calls, such as whether the pointers are aligned.
        self.forwards: dict[bool, _Launch] = {}
        self.backwards: dict[tuple[bool, bool, Types], _Launch] = {}

    def _rows(self, aligned: bool, residual: torch.dtype | None) -> Rows:
        return Rows(
            width=self.width,
            aligned=aligned,
            input=self.dtype,
            residual=residual,
            z=self.spec.z_dtype,
            weight=self.spec.types.weight,
            dropout=bool(self.options.drops),
            rms=bool(self.options.rms),
        )

    def _choose_forward(self, aligned: bool) -> _Launch:
        types = self.spec.types
        rows, returns_mask = self._rows(aligned, types.residual), self.options.return_mask
        kernel, block_rows = _forward_kernel(
            self.device, rows, types.bias, types.input_bias, returns_mask
        )
        return self.forwards.setdefault(aligned, _Launch(kernel, -(-self.rows // block_rows)))

    def _choose_backward(self, aligned: bool, has_grad_z: bool, needs: Types) -> _Launch:
        rows, parameters, column_sums = self._rows(aligned, needs.residual), needs[2:], None
        kernel, block_rows, most = _backward_kernel(self.device, rows, has_grad_z, parameters)
        if any(parameters):
            column_sums = _column_sums_kernel(self.device, self.dtype, parameters)
        launch = _Launch(kernel, min(-(-self.rows // block_rows), most), column_sums)
        return self.backwards.setdefault((aligned, has_grad_z, needs), launch)

    def draw_seed(self) -> Tensor:
        return cuda.empty(_UNIT, _UNIT, torch.int64).random_(SEEDS)  # A quicker torch.randint.

    def forward(self, inputs: Inputs, seed: Tensor | None) -> Results:
        (shape, strides), rows, empty = self.whole, self.rows, cuda.empty
        output = empty(shape, strides, self.dtype)
        z = None if self.z_dtype is None else empty(shape, strides, self.z_dtype)
        mask = empty(shape, strides, torch.bool) if self.options.return_mask else None
        stats = empty((2, rows), (rows, 1), self.accumulator) if self.makes_stats else None
        if rows:
            input, residual, weight, bias, input_bias = map(address, inputs)
            aligned = not (input | residual | weight | bias | input_bias) % 16
            kernel, blocks, _ = self.forwards.get(aligned) or self._choose_forward(aligned)
            record = programs.Forward(
                rows=rows,
                width=self.width,
                drop_limit=self.drop_limit,
                scale=self.scale,
                share=1 / self.width,
                seed=address(seed),
                input=input,
                residual=residual,
                weight=weight,
                bias=bias,
                input_bias=input_bias,
                output=output.data_ptr(),
                z=address(z),
                mask=address(mask),
                stats=address(stats),
                eps=self.options.eps,
            )
            kernel.launch((blocks, 1), launch_stream(self.device), record)
        return Results(output, z, mask, stats)

    def backward(
        self, incoming: Incoming, saved: Saved, seed: Tensor | None, needs: Types
    ) -> list[Tensor | None]:
        grad_output, grad_z, z, weight, stats = map(address, (*incoming, *saved))
        form = not (grad_output | grad_z | z | weight) % 16, incoming.grad_z is not None, needs
        kernel, blocks, column_sums = self.backwards.get(form) or self._choose_backward(*form)

        (shape, strides), width, empty = self.whole, self.width, cuda.empty
        stream = launch_stream(self.device)
        grad_input = None if needs.input is None else empty(shape, strides, needs.input)
        grad_residual = None if needs.residual is None else empty(shape, strides, needs.residual)
        partials = None
        if column_sums is not None:
            partials = empty((3 * blocks * width,), _UNIT, self.accumulator)
        if blocks:
            record = programs.Backward(
                rows=self.rows,
                width=width,
                drop_limit=self.drop_limit,
                scale=self.scale,
                share=1 / width,
                seed=address(seed),
                grad_output=grad_output,
                grad_z=grad_z,
                z=z,
                weight=weight,
                stats=stats,
                grad_input=address(grad_input),
                grad_residual=address(grad_residual),
                partials=address(partials),
            )
            kernel.launch((blocks, 1), stream, record)
        grad_weight, grad_bias, grad_input_bias = [
            None if dtype is None else empty((width,), _UNIT, dtype) for dtype in needs[2:]
        ]
        if column_sums is not None:
            sums = programs.ColumnSums(
                partials=address(partials),
                grad_weight=address(grad_weight),
                grad_bias=address(grad_bias),
                grad_input_bias=address(grad_input_bias),
                blocks=blocks,
                width=width,
            )
            column_sums.launch((-(-width // 32), 3), stream, sums)
        return [grad_input, grad_residual, grad_weight, grad_bias, grad_input_bias]

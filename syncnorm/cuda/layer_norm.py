"""The layer norm's steps on CUDA. See `Steps` for the contract.

Small calls are bound by the host, so all that follows from shape and type is worked out once.
"""

import functools
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import accumulator
from .._layer_norm.steps import SEEDS, GradientTypes, Options, Steps, drop_threshold
from .._torch_private import current_device, current_stream, empty_cuda
from . import layer_norm_programs as programs
from .compiler import Program
from .launch import Kernel, OnDevice, multiprocessors, shared_memory
from .layer_norm_programs import FIELDS, Rows

_CACHED_KERNELS = 1024  # Entries are per width, and far fewer programs stand behind them.
_CACHED_LAUNCHERS = 1024  # About 2 kB each, against working out the grids again.
_UNIT = (1,)


def _kernel(program: Program, threads: int, device: int, shared_bytes: int = 0) -> Kernel:
    return Kernel(program, program.name, FIELDS[program.name], threads, device, shared_bytes)


@functools.lru_cache(_CACHED_KERNELS)
def _forward_kernel(device: int, rows: Rows, *rest: Any) -> tuple[Kernel, int]:
    program, plan = programs.forward_program(rows, *rest)
    return _kernel(program, plan.threads, device), plan.block_rows


@functools.lru_cache(_CACHED_KERNELS)
def _backward_kernel(
    device: int, rows: Rows, has_grad_z: bool, parameters: GradientTypes
) -> tuple[Kernel, int, int]:
    program, plan = programs.backward_program(rows, has_grad_z, parameters, shared_memory(device))
    most_blocks = plan.backward_blocks_per_sm * multiprocessors(device)
    return _kernel(program, plan.threads, device, plan.shared_bytes), plan.block_rows, most_blocks


@functools.cache
def _column_sums_kernel(device: int, *types: Any) -> Kernel:
    return _kernel(programs.column_sums_program(*types), programs.COLUMN_SUMS_THREADS, device)


class _Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    column_sums: Kernel | None = None  # Follows backward, if a parameter needs a gradient.


class Launcher:
    def __init__(
        self,
        shape: torch.Size,
        strides: tuple[int, ...],
        device: int,
        types: tuple[Any, ...],
        options: Options,
    ) -> None:
        self.shape, self.strides, self.device = tuple(shape), strides, device
        self.rows, self.width = prod(shape[:-1]), shape[-1]
        self.types, self.options = types, options
        self.dtype, self.accumulator = types[0], accumulator(types[0])
        drop_limit = (drop_threshold(options.p) << 16) - 1 if options.drops else 0
        self.problem = self.rows, self.width, drop_limit, options.scale, 1 / self.width
        # By what can still differ between calls, such as whether the pointers are aligned.
        self.forwards: dict[bool, _Launch] = {}
        self.backwards: dict[tuple[bool, bool, GradientTypes], _Launch] = {}

    def _rows(self, aligned: bool, residual: torch.dtype | None) -> Rows:
        o, weight = self.options, self.types[2]
        return Rows(self.width, aligned, self.dtype, residual, o.z_dtype, weight, o.drops, o.rms)

    def _plan_forward(self, aligned: bool) -> _Launch:
        rows = self._rows(aligned, self.types[1])
        kernel, block_rows = _forward_kernel(
            self.device, rows, *self.types[3:], self.options.wants_mask
        )
        return self.forwards.setdefault(aligned, _Launch(kernel, -(-self.rows // block_rows)))

    def _plan_backward(self, aligned: bool, has_grad_z: bool, types: GradientTypes) -> _Launch:
        rows, parameters, column_sums = self._rows(aligned, types[1]), types[2:], None
        kernel, block_rows, most = _backward_kernel(self.device, rows, has_grad_z, parameters)
        if any(parameters):
            column_sums = _column_sums_kernel(self.device, self.dtype, parameters)
        launch = _Launch(kernel, min(-(-self.rows // block_rows), most), column_sums)
        return self.backwards.setdefault((aligned, has_grad_z, types), launch)

    def draw_seed(self, input: Tensor) -> Tensor:
        return empty_cuda(_UNIT, _UNIT, torch.int64).random_(SEEDS)  # A quicker torch.randint.

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        input_bias: Tensor | None,
        seed: Tensor | None,
        options: Options,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        shape, strides, rows = self.shape, self.strides, self.rows
        output = empty_cuda(shape, strides, self.dtype)
        z = empty_cuda(shape, strides, options.z_dtype) if options.wants_z else None
        mask = empty_cuda(shape, strides, torch.bool) if options.wants_mask else None
        stats = empty_cuda((2, rows), (rows, 1), self.accumulator) if options.wants_stats else None
        if not rows:
            return output, z, mask, stats

        input_at = input.data_ptr()
        residual_at = 0 if residual is None else residual.data_ptr()
        weight_at = 0 if weight is None else weight.data_ptr()
        bias_at = 0 if bias is None else bias.data_ptr()
        input_bias_at = 0 if input_bias is None else input_bias.data_ptr()
        aligned = not (input_at | residual_at | weight_at | bias_at | input_bias_at) % 16
        kernel, blocks, _ = self.forwards.get(aligned) or self._plan_forward(aligned)
        kernel.launch(
            blocks,
            1,
            current_stream(self.device),
            *self.problem,
            0 if seed is None else seed.data_ptr(),
            input_at,
            residual_at,
            weight_at,
            bias_at,
            input_bias_at,
            output.data_ptr(),
            0 if z is None else z.data_ptr(),
            0 if mask is None else mask.data_ptr(),
            0 if stats is None else stats.data_ptr(),
            options.eps,
        )
        return output, z, mask, stats

    def backward(
        self,
        grad_output: Tensor,
        grad_z: Tensor | None,
        z: Tensor,
        weight: Tensor | None,
        stats: Tensor,
        seed: Tensor | None,
        options: Options,
        types: GradientTypes,
    ) -> list[Tensor | None]:
        grad_output_at, z_at = grad_output.data_ptr(), z.data_ptr()
        grad_z_at = 0 if grad_z is None else grad_z.data_ptr()
        weight_at = 0 if weight is None else weight.data_ptr()
        form = not (grad_output_at | grad_z_at | z_at | weight_at) % 16, grad_z is not None, types
        kernel, blocks, column_sums = self.backwards.get(form) or self._plan_backward(*form)

        shape, strides, width = self.shape, self.strides, self.width
        stream = current_stream(self.device)
        grad_input = None if types[0] is None else empty_cuda(shape, strides, types[0])
        grad_residual = None if types[1] is None else empty_cuda(shape, strides, types[1])
        partials_at = 0
        if column_sums is not None:
            partials = empty_cuda((3 * blocks * width,), _UNIT, self.accumulator)
            partials_at = partials.data_ptr()
        if blocks:
            kernel.launch(
                blocks,
                1,
                stream,
                *self.problem,
                0 if seed is None else seed.data_ptr(),
                grad_output_at,
                grad_z_at,
                z_at,
                weight_at,
                stats.data_ptr(),
                0 if grad_input is None else grad_input.data_ptr(),
                0 if grad_residual is None else grad_residual.data_ptr(),
                partials_at,
            )
        parameters = [None if t is None else empty_cuda((width,), _UNIT, t) for t in types[2:]]
        if column_sums is not None:
            column_sums.launch(
                -(-width // 32),
                3,
                stream,
                partials_at,
                *[0 if gradient is None else gradient.data_ptr() for gradient in parameters],
                blocks,
                width,
            )
        return [grad_input, grad_residual, *parameters]


_launcher = functools.lru_cache(_CACHED_LAUNCHERS)(Launcher)


def steps(input: Tensor, others: tuple[Tensor | None, ...], options: Options) -> Steps:
    device = input.get_device()
    types = input.dtype, *[None if tensor is None else tensor.dtype for tensor in others]
    launcher = _launcher(input.shape, input.stride(), device, types, options)
    return launcher if device == current_device() else OnDevice(launcher, device)

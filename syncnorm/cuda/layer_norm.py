"""The layer norm's two steps on CUDA. See `Steps` for the contract."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .._checks import accumulator
from .._layer_norm.steps import GradientTypes, Options, Steps, drop_threshold
from .._torch_private import current_device, current_stream, empty_cuda
from . import layer_norm_programs as programs
from .compiler import Program
from .launch import Kernel, OnDevice, multiprocessors
from .layer_norm_programs import FIELDS, Rows

_CACHED_KERNELS = 1024  # Entries are per width, and far fewer programs stand behind them.
_UNIT = (1,)


def steps(input: Tensor) -> Steps:
    device, this = input.get_device(), sys.modules[__name__]
    return this if device == current_device() else OnDevice(this, device)


def _kernel(program: Program, threads: int, device: int) -> Kernel:
    return Kernel(program, program.name, FIELDS[program.name], threads, device)


@functools.lru_cache(_CACHED_KERNELS)
def _forward_kernel(device: int, rows: tuple[Any, ...], *rest: Any) -> tuple[Kernel, int]:
    program, plan = programs.forward_program(Rows(*rows), *rest)
    return _kernel(program, plan.threads, device), plan.block_rows


@functools.lru_cache(_CACHED_KERNELS)
def _backward_kernel(device: int, rows: tuple[Any, ...], *rest: Any) -> tuple[Kernel, int, int]:
    program, plan = programs.backward_program(Rows(*rows), *rest)
    most_blocks = plan.backward_blocks_per_sm * multiprocessors(device)
    return _kernel(program, plan.threads, device), plan.block_rows, most_blocks


@functools.cache
def _column_sums_kernel(device: int, *types: Any) -> Kernel:
    return _kernel(programs.column_sums_program(*types), programs.COLUMN_SUMS_THREADS, device)


def forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_bias: Tensor | None,
    seed: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    p, scale, eps, rms, z_dtype, wants_z, wants_mask, wants_stats = options
    shape, strides = tuple(input.shape), input.stride()
    dtype, device = input.dtype, input.get_device()
    width = shape[-1]
    rows = input.numel() // width
    output = empty_cuda(shape, strides, dtype)
    z = empty_cuda(shape, strides, z_dtype) if wants_z else None
    mask = empty_cuda(shape, strides, torch.bool) if wants_mask else None
    stats = empty_cuda((2, rows), (rows, 1), accumulator(dtype)) if wants_stats else None
    if not rows:
        return output, z, mask, stats

    input_at = input.data_ptr()
    residual_at, residual_type = (
        (0, None) if residual is None else (residual.data_ptr(), residual.dtype)
    )
    weight_at, weight_type = (0, None) if weight is None else (weight.data_ptr(), weight.dtype)
    bias_at, bias_type = (0, None) if bias is None else (bias.data_ptr(), bias.dtype)
    shift_at, shift_type = (
        (0, None) if input_bias is None else (input_bias.data_ptr(), input_bias.dtype)
    )
    aligned = not (input_at | residual_at | weight_at | bias_at | shift_at) % 16
    kernel, block_rows = _forward_kernel(
        device,
        (width, aligned, dtype, residual_type, z_dtype, weight_type, seed is not None, rms),
        bias_type,
        shift_type,
        wants_mask,
    )
    kernel.launch(
        -(-rows // block_rows),
        1,
        current_stream(device),
        rows,
        width,
        0 if seed is None else (drop_threshold(p) << 16) - 1,
        scale,
        1 / width,
        0 if seed is None else seed.data_ptr(),
        input_at,
        residual_at,
        weight_at,
        bias_at,
        shift_at,
        output.data_ptr(),
        0 if z is None else z.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        0 if stats is None else stats.data_ptr(),
        eps,
    )
    return output, z, mask, stats


def backward(
    grad_output: Tensor,
    grad_z: Tensor | None,
    z: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    seed: Tensor | None,
    options: Options,
    types: GradientTypes,
) -> list[Tensor | None]:
    shape, strides, dtype, device = tuple(z.shape), z.stride(), grad_output.dtype, z.get_device()
    width = shape[-1]
    rows = z.numel() // width
    parameter_types = types[2:]
    grad_input = None if types[0] is None else empty_cuda(shape, strides, dtype)
    grad_residual = None if types[1] is None else empty_cuda(shape, strides, types[1])
    parameters = [None if t is None else empty_cuda((width,), _UNIT, t) for t in parameter_types]

    grad_output_at, z_at = grad_output.data_ptr(), z.data_ptr()
    grad_z_at = 0 if grad_z is None else grad_z.data_ptr()
    weight_at, weight_type = (0, None) if weight is None else (weight.data_ptr(), weight.dtype)
    aligned = not (grad_output_at | grad_z_at | z_at | weight_at) % 16
    kernel, block_rows, most_blocks = _backward_kernel(
        device,
        (width, aligned, dtype, types[1], z.dtype, weight_type, seed is not None, options.rms),
        grad_z is not None,
        parameter_types,
    )
    blocks = min(-(-rows // block_rows), most_blocks)
    stream = current_stream(device)
    partials = None
    if parameter_types != (None, None, None):
        partials = empty_cuda((3 * blocks * width,), _UNIT, stats.dtype)
    if rows:
        kernel.launch(
            blocks,
            1,
            stream,
            rows,
            width,
            0 if seed is None else (drop_threshold(options.p) << 16) - 1,
            options.scale,
            1 / width,
            0 if seed is None else seed.data_ptr(),
            grad_output_at,
            grad_z_at,
            z_at,
            weight_at,
            stats.data_ptr(),
            0 if grad_input is None else grad_input.data_ptr(),
            0 if grad_residual is None else grad_residual.data_ptr(),
            0 if partials is None else partials.data_ptr(),
        )
    if partials is not None:
        _column_sums_kernel(device, dtype, parameter_types).launch(
            -(-width // 32),
            3,
            stream,
            partials.data_ptr(),
            *[0 if gradient is None else gradient.data_ptr() for gradient in parameters],
            blocks,
            width,
        )
    return [grad_input, grad_residual, *parameters]

"""The layer norm's steps as custom ops, for torch.compile. See `Steps` for the contract.

An op cannot return None, so it returns a list of just the results that were asked for.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import accumulator
from .._custom_ops import define
from . import backend, cpu
from .steps import GradientTypes, Options, contiguous

# By torch's own op: in one of ours, two calls on one input would be merged and share a mask.
draw_seed = cpu.draw_seed


def _present(results: Iterable[Tensor | None]) -> list[Tensor]:
    return [result for result in results if result is not None]


def _spread(results: list[Tensor], wanted: Sequence[bool]) -> list[Any]:
    return [results[sum(wanted[:i])] if wanted[i] else None for i in range(len(wanted))]


def _run_forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_bias: Tensor | None,
    seed: Tensor | None,
    drops: bool,
    p: float,
    scale: float,
    eps: float,
    rms: bool,
    z_dtype: torch.dtype,
    wants_z: bool,
    wants_mask: bool,
    wants_stats: bool,
) -> list[Tensor]:
    options = Options(drops, p, scale, eps, rms, z_dtype, wants_z, wants_mask, wants_stats)
    x, residual, weight, bias, input_bias = contiguous(input, residual, weight, bias, input_bias)
    steps = backend.select(x, (residual, weight, bias, input_bias), options)
    return _present(steps.forward(x, residual, weight, bias, input_bias, seed, options))


def _fake_forward(input: Tensor, *arguments: Any) -> list[Tensor]:
    options = Options(*arguments[5:])
    results = [input.new_empty(input.shape)]
    if options.wants_z:
        results.append(input.new_empty(input.shape, dtype=options.z_dtype))
    if options.wants_mask:
        results.append(input.new_empty(input.shape, dtype=torch.bool))
    if options.wants_stats:
        rows = input.numel() // input.shape[-1]
        results.append(input.new_empty((2, rows), dtype=accumulator(input.dtype)))
    return results


_forward = define("layer_norm_forward", _run_forward, _fake_forward)


def forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_bias: Tensor | None,
    seed: Tensor | None,
    options: Options,
) -> Any:
    results = _forward(input, residual, weight, bias, input_bias, seed, *options)
    return _spread(results, (True, options.wants_z, options.wants_mask, options.wants_stats))


def _run_backward(
    grad_output: Tensor,
    grad_z: Tensor | None,
    z: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    seed: Tensor | None,
    p: float,
    scale: float,
    rms: bool,
    input_type: torch.dtype | None,
    residual_type: torch.dtype | None,
    weight_type: torch.dtype | None,
    bias_type: torch.dtype | None,
    input_bias_type: torch.dtype | None,
) -> list[Tensor]:
    options = Options(seed is not None, p, scale, 0.0, rms, z.dtype, False, False, False)
    types = input_type, residual_type, weight_type, bias_type, input_bias_type
    dy, grad_z, z, weight, stats = contiguous(grad_output, grad_z, z, weight, stats)
    steps = backend.select(dy, (None, weight, None, None), options)
    return _present(steps.backward(dy, grad_z, z, weight, stats, seed, options, types))


def _fake_backward(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    shapes = [grad_output.shape] * 2 + [grad_output.shape[-1:]] * 3
    wanted = zip(shapes, arguments[-5:], strict=True)
    return [grad_output.new_empty(shape, dtype=t) for shape, t in wanted if t is not None]


_backward = define("layer_norm_backward", _run_backward, _fake_backward)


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
    results = _backward(
        grad_output, grad_z, z, weight, stats, seed, options.p, options.scale, options.rms, *types
    )
    return _spread(results, [dtype is not None for dtype in types])

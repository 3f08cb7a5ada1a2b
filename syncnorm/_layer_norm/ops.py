"""The layer norm's steps as custom ops, for torch.compile. See `Steps` for the contract.

An op cannot return None, so it returns a list of just the results that were asked for. The seed
is drawn outside: drawn inside, two calls on one input would be merged and share a mask.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from .._checks import accumulator
from . import backend
from .steps import GradientTypes, Options, contiguous


def _present(results: Iterable[Tensor | None]) -> list[Tensor]:
    return [result for result in results if result is not None]


def _spread(results: list[Tensor], wanted: Sequence[bool]) -> list[Any]:
    return [results[sum(wanted[:i])] if wanted[i] else None for i in range(len(wanted))]


@custom_op("syncnorm::layer_norm_forward", mutates_args=())
def _forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_bias: Tensor | None,
    seed: Tensor | None,
    p: float,
    scale: float,
    eps: float,
    rms: bool,
    z_dtype: torch.dtype,
    wants_z: bool,
    wants_mask: bool,
    wants_stats: bool,
) -> list[Tensor]:
    options = Options(p, scale, eps, rms, z_dtype, wants_z, wants_mask, wants_stats)
    x, residual, weight, bias, input_bias = contiguous(input, residual, weight, bias, input_bias)
    return _present(backend.select(x).forward(x, residual, weight, bias, input_bias, seed, options))


@_forward.register_fake
def _(input: Tensor, *arguments: Any) -> list[Tensor]:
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


@custom_op("syncnorm::layer_norm_backward", mutates_args=())
def _backward(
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
    options = Options(p, scale, 0.0, rms, z.dtype, False, False, False)
    types = input_type, residual_type, weight_type, bias_type, input_bias_type
    dy, grad_z, z, weight, stats = contiguous(grad_output, grad_z, z, weight, stats)
    return _present(backend.select(z).backward(dy, grad_z, z, weight, stats, seed, options, types))


@_backward.register_fake
def _(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    shapes = [grad_output.shape] * 2 + [grad_output.shape[-1:]] * 3
    wanted = zip(shapes, arguments[-5:], strict=True)
    return [grad_output.new_empty(shape, dtype=t) for shape, t in wanted if t is not None]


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

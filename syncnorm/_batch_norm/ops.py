"""The local steps as custom ops, for torch.compile. See `Steps` for the contract.

The collectives stay outside the ops: Inductor keeps the order of those that it can see, and
would reorder hidden ones differently on ranks with different shapes. An op cannot return None
or one of its inputs, so an empty tensor stands for a result that is absent.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float64

from .._custom_ops import define
from .._torch_private import in_backward
from . import backend, layout
from .steps import PIECEWISE, Options, has_mask


def _options(
    training: bool, eps: float, activation: str | None, negative_slope: float, inplace: bool
) -> Options:
    return Options(training, 0.0, eps, activation, negative_slope, inplace, False, True)


def _formula(options: Options) -> tuple[float, str | None, float, bool]:
    return options.eps, options.activation, options.negative_slope, options.inplace


def _or_empty(result: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if result is None else result


def _fake_sums(input: Tensor) -> Tensor:
    return input.new_empty(2 * input.shape[1] + 1, dtype=float64)


def _pure_and_updating(
    name: str, run: Callable[..., Any], fake: Callable[..., Any], updates: tuple[str, ...]
) -> tuple[Any, Any]:
    """Inductor in torch 2.11 fails on an op whose mutable arguments are all None."""
    return define(name, run, fake), define(f"{name}_updating", run, fake, updates)


def _run_local_stats(input: Tensor, num_batches_tracked: Tensor | None) -> Tensor:
    input = layout.dense(input)
    options = _options(True, 0.0, None, 0.0, False)
    steps = backend.select(input, None, None, None, None, False, options)
    return steps.local_stats(input, None if in_backward() else num_batches_tracked)


_local_stats, _local_stats_updating = _pure_and_updating(
    "local_stats", _run_local_stats, lambda input, _: _fake_sums(input), ("num_batches_tracked",)
)


def local_stats(input: Tensor, num_batches_tracked: Tensor | None) -> Tensor:
    op = _local_stats if num_batches_tracked is None else _local_stats_updating
    return op(input, num_batches_tracked)


def _run_affine(
    input: Tensor,
    sums: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    num_batches_tracked: Tensor | None,
    momentum: float | None,
    eps: float,
    activation: str | None,
    negative_slope: float,
    inplace: bool,
    skip_nonfinite: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    training = sums is not None
    options = Options(
        training, momentum, eps, activation, negative_slope, inplace, skip_nonfinite, for_backward
    )
    input = layout.dense(input)
    residual = None if residual is None else layout.match(residual, input)
    if training and in_backward():
        running_mean = running_var = num_batches_tracked = None
    steps = backend.select(
        input, weight, bias, running_mean, running_var, residual is not None, options
    )
    running = running_mean, running_var, num_batches_tracked
    has_spare_bytes = input.stride(1) != 1  # An op's results must depend on its arguments alone.
    output, stats, mask = steps.affine(
        input, sums, weight, bias, residual, running, options, False, has_spare_bytes
    )
    stats = stats if for_backward and not training else None
    return output, _or_empty(stats, input), _or_empty(mask, input)


def _fake_affine(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    input, sums, _, _, residual, *_, activation, _, _, _, for_backward = arguments
    output, stats, mask = torch.empty_like(input), None, None
    if for_backward and sums is None:
        stats = input.new_empty(2 * input.shape[1], dtype=float64)
    if has_mask(residual, activation, for_backward):
        mask = input.new_empty(layout.mask_bytes(output), dtype=torch.uint8)
    return output, _or_empty(stats, input), _or_empty(mask, input)


_affine, _affine_updating = _pure_and_updating(
    "affine", _run_affine, _fake_affine, ("running_mean", "running_var")
)


def affine(
    input: Tensor,
    sums: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
    overwrite: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    op = _affine_updating if options.training and running[0] is not None else _affine
    output, stats, mask = op(input, sums, weight, bias, residual, *running, *options[1:])
    is_masked = has_mask(residual, options.activation, options.for_backward)
    return output, stats if sums is None else sums, mask if is_masked else None


def _run_backward_stats(
    grad_output: Tensor,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    needs_weight: bool,
    needs_bias: bool,
    training: bool,
    eps: float,
    activation: str | None,
    negative_slope: float,
    inplace: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options = _options(training, eps, activation, negative_slope, inplace)
    saved = layout.dense(saved)
    grad_output = layout.match(grad_output, saved)
    if gate is not None and activation not in PIECEWISE:
        gate = layout.match(gate, saved)
    steps = backend.select(saved, weight, bias, None, None, gate is not None, options)
    sums, grad_weight, grad_bias, gated = steps.backward_stats(
        grad_output, saved, stats, weight, bias, gate, options, needs_weight, needs_bias
    )
    return sums, _or_empty(grad_weight, saved), _or_empty(grad_bias, saved), _or_empty(gated, saved)


def _fake_backward_stats(*arguments: Any) -> tuple[Tensor, ...]:
    _, saved, _, weight, bias, gate, needs_weight, needs_bias, *_ = arguments
    results = ((weight, needs_weight), (bias, needs_bias), (saved, gate is not None))
    return _fake_sums(saved), *(
        torch.empty_like(like) if needed else saved.new_empty(0) for like, needed in results
    )


_backward_stats = define("backward_stats", _run_backward_stats, _fake_backward_stats)


def backward_stats(
    grad_output: Tensor,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    options: Options,
    needs_weight: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    tensors = grad_output, saved, stats, weight, bias, gate
    sums, grad_weight, grad_bias, gated = _backward_stats(
        *tensors, needs_weight, needs_bias, options.training, *_formula(options)
    )
    return (
        sums,
        grad_weight if needs_weight else None,
        grad_bias if needs_bias else None,
        None if gate is None else gated,
    )


def _run_backward_data(
    grad_output: Tensor,
    saved: Tensor,
    stats: Tensor,
    sums: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gated: bool,
    eps: float,
    activation: str | None,
    negative_slope: float,
    inplace: bool,
) -> Tensor:
    options = _options(sums is not None, eps, activation, negative_slope, inplace)
    saved = layout.dense(saved)
    return backend.select(saved, weight, bias, None, None, gated, options).backward_data(
        layout.match(grad_output, saved), saved, stats, sums, weight, bias, options, gated
    )


_backward_data = define(
    "backward_data", _run_backward_data, lambda grad_output, saved, *_: torch.empty_like(saved)
)


def backward_data(
    grad_output: Tensor,
    saved: Tensor,
    stats: Tensor,
    sums: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    gated: bool,
) -> Tensor:
    return _backward_data(grad_output, saved, stats, sums, weight, bias, gated, *_formula(options))


def _run_after(gradient: Tensor, sums: Tensor) -> Tensor:
    return gradient.clone()


_after = define("after", _run_after, lambda gradient, sums: torch.empty_like(gradient))


def after(gradients: tuple[Tensor | None, ...], sums: Tensor) -> tuple[Any, ...]:
    """The same gradients, made to depend on `sums`, so that its all-reduce is not dead code."""
    return tuple(None if gradient is None else _after(gradient, sums) for gradient in gradients)

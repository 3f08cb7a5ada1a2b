"""The fused layer norm's one entrance: checks the arguments, and decides what is computed."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._checks import check_eps, check_input, check_number, check_tensor
from .._known_calls import KnownCalls
from .._torch_private import direct_apply
from .._tracing import is_unwatched, needs_torch_ops
from . import backend, formulas, ops
from .autograd import Call, LayerNormFunction
from .steps import Options, contiguous

_apply = direct_apply(LayerNormFunction)
_known_calls: KnownCalls[Call] = KnownCalls()
_PER_COLUMN = "a value for each element of the input's last dimension"
_MAX_WIDTH = 2**30  # Columns are 32-bit in the kernels.


class _Settings(NamedTuple):
    p: float
    eps: float
    training: bool
    mode: str
    prenorm: bool
    residual_in_fp32: bool
    rms: bool
    return_mask: bool
    return_stats: bool


def check_settings(p: float, eps: float, mode: str) -> None:
    check_number("p", p, 0.0, 1.0, "a probability, from 0 to 1")
    check_eps(eps, allow_zero=True)
    if mode not in ("upscale_in_train", "downscale_in_infer"):
        raise ValueError(f"mode must be 'upscale_in_train' or 'downscale_in_infer'; got {mode!r}")


def dropout_residual_layer_norm(
    input: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    input_bias: Tensor | None = None,
    p: float = 0.0,
    eps: float = 1e-5,
    training: bool = True,
    mode: str = "upscale_in_train",
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    rms: bool = False,
    return_mask: bool = False,
    return_stats: bool = False,
) -> Any:
    """`layer_norm(z)` over the last dimension, for `z = residual + dropout(input + input_bias)`.

    Returns the output, or a tuple of: the output, `z` (`prenorm`), the boolean keep mask
    (`return_mask`), and the mean and rstd of each row (`return_stats`). See
    `FusedDropoutResidualLayerNorm` for the other arguments.
    """
    tensors = input, residual, weight, bias, input_bias
    # The fields of `_Settings`, as a plain tuple: it is quicker to make.
    settings = p, eps, training, mode, prenorm, residual_in_fp32, rms, return_mask, return_stats
    is_eager, key = is_unwatched(input), (settings, torch.is_grad_enabled())
    call = _known_calls.find(tensors, key) if is_eager else None
    if call is None:
        if needs_torch_ops(input):
            return _with_torch_ops(*tensors, _Settings(*settings))
        check_settings(p, eps, mode)
        _check_tensors(*tensors)
        tensors = contiguous(*tensors)
        call = _decide(tensors, _Settings(*settings), is_eager)
        if is_eager:
            _known_calls.add(tensors, key, call)

    seed = call.steps.draw_seed(input) if call.options.drops else None
    arguments = *tensors, (seed, call)
    outputs = _apply(*arguments) if is_eager else LayerNormFunction.apply(*arguments)

    if not (prenorm or return_mask or return_stats):
        return outputs[0]
    results = list(outputs[: 2 if prenorm else 1])
    if return_mask:
        results.append(outputs[-2 if return_stats else -1])
    if return_stats:
        results += outputs[-1].view(2, *input.shape[:-1]).unbind()
    return tuple(results)


def _check_tensors(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_bias: Tensor | None,
) -> None:
    check_input(input, 1, "(*, width)")
    shape, dtype, device = input.shape, input.dtype, input.device
    dtypes = dtype, torch.float32
    if not 0 < shape[-1] <= _MAX_WIDTH:
        raise ValueError(f"input's last dimension must have 1 to 2**30 elements; got {shape[-1]}")
    if residual is not None:
        allowed = dtypes
        if dtype is torch.float32 and not input.is_meta and torch.is_autocast_enabled(device.type):
            allowed = dtype, torch.get_autocast_dtype(device.type)
        check_tensor("residual", residual, shape, allowed, device, "the input's shape")
    for name, parameter in (("weight", weight), ("bias", bias), ("input_bias", input_bias)):
        if parameter is not None:
            check_tensor(name, parameter, (shape[-1],), dtypes, device, _PER_COLUMN)


def _dropout(s: _Settings) -> tuple[bool, float]:
    """Whether anything is dropped, and the scale of the elements that are kept."""
    drops = s.training and s.p > 2**-17  # A smaller p rounds to no draw of the 65536.
    if s.mode == "upscale_in_train":
        return drops, 1 / (1 - s.p) if drops and s.p < 1 else 1.0
    return drops, 1.0 if s.training else 1.0 - s.p


def _decide(tensors: tuple[Any, ...], s: _Settings, is_eager: bool) -> Call:
    """What forward and backward compute."""
    input, residual, _, _, input_bias = tensors
    drops, scale = _dropout(s)
    z_dtype = input.dtype if residual is None else residual.dtype
    z_dtype = torch.float32 if s.residual_in_fp32 else z_dtype
    is_added_to = residual is not None or input_bias is not None
    z_is_input = not (is_added_to or drops) and scale == 1 and z_dtype is input.dtype
    gradients = [t.dtype if t is not None and t.requires_grad else None for t in tensors]
    for_backward = torch.is_grad_enabled() and gradients != [None] * 5
    wants_z = s.prenorm or (for_backward and not z_is_input)
    wants_stats = for_backward or s.return_stats
    options = Options(drops, s.p, scale, s.eps, s.rms, z_dtype, wants_z, s.return_mask, wants_stats)
    steps: Any = backend.select(input, tensors[1:], options) if is_eager else ops

    # With nothing between them, the input and the residual have one gradient.
    is_shared = not drops and scale == 1 and gradients[0] == gradients[1]
    if is_shared:
        gradients[1] = None
    # Double backward reaches the inputs through z. torch.compile has none.
    returns_z = s.prenorm or (wants_z and not is_dynamo_compiling())
    return Call(steps, options, returns_z, s.return_stats, input.dtype, tuple(gradients), is_shared)


def _with_torch_ops(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_bias: Tensor | None,
    s: _Settings,
) -> Any:
    check_settings(s.p, s.eps, s.mode)
    drops, scale = _dropout(s)
    mask = torch.rand_like(input, dtype=torch.float32) >= s.p if drops else None
    z = formulas.dropout(input if input_bias is None else input + input_bias, mask, scale)
    z = z if residual is None else (z + residual).to(residual.dtype)
    z = z.float() if s.residual_in_fp32 else z.to(input.dtype) if residual is None else z
    results = [_normalise_with_torch_ops(z, weight, bias, s.eps, s.rms).to(input.dtype)]
    if s.prenorm:
        results.append(z)
    if s.return_mask:
        results.append(torch.ones_like(input, dtype=torch.bool) if mask is None else mask)
    if s.return_stats:
        stats = formulas.normalise(_widen(z), s.eps, s.rms)[1:]
        results += [each.squeeze(-1).detach() for each in stats]
    return results[0] if len(results) == 1 else tuple(results)


def _widen(z: Tensor) -> Tensor:
    return z.to(torch.promote_types(z.dtype, torch.float32))


def _normalise_with_torch_ops(
    z: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    z = _widen(z)
    if not rms and weight is not None:  # As one op, which runtimes have kernels for.
        shift = None if bias is None else bias.to(z.dtype)
        return F.layer_norm(z, weight.shape, weight.to(z.dtype), shift, eps)
    output = formulas.normalise(z, eps, rms)[0]
    output = output if weight is None else output * weight
    return output if bias is None else output + bias

"""The fused layer norm's one entrance: checks the arguments, and decides what is computed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import check_eps, check_input, check_number, check_tensor
from .._torch_private import direct_apply
from .._tracing import needs_custom_ops, needs_torch_ops
from . import backend, formulas, ops
from .autograd import LayerNormFunction
from .steps import Options

_apply = direct_apply(LayerNormFunction)
_PER_COLUMN = "a value for each element of the input's last dimension"
_MAX_WIDTH = 2**30  # Columns are 32-bit in the kernels.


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
    check_settings(p, eps, mode)
    drops = training and p > 2**-17  # A smaller p rounds to no draw of the 65536.
    if mode == "upscale_in_train":
        scale = 1 / (1 - p) if drops and p < 1 else 1.0
    else:
        scale = 1.0 if training else 1.0 - p

    if needs_torch_ops(input):
        mask = torch.rand_like(input, dtype=torch.float32) >= p if drops else None
        z = formulas.dropout(input if input_bias is None else input + input_bias, mask, scale)
        z = z if residual is None else (z + residual).to(residual.dtype)
        z = z.float() if residual_in_fp32 else z.to(input.dtype) if residual is None else z
        results = [_normalise_with_torch_ops(z, weight, bias, eps, rms).to(input.dtype)]
        if prenorm:
            results.append(z)
        if return_mask:
            results.append(torch.ones_like(input, dtype=torch.bool) if mask is None else mask)
        if return_stats:
            results += [s.squeeze(-1).detach() for s in formulas.normalise(_widen(z), eps, rms)[1:]]
        return results[0] if len(results) == 1 else tuple(results)

    check_input(input, 1, "(*, width)")
    shape, dtype, device = input.shape, input.dtype, input.device
    columns, dtypes = (shape[-1],), (dtype, torch.float32)
    if not 0 < shape[-1] <= _MAX_WIDTH:
        raise ValueError(f"input's last dimension must have 1 to 2**30 elements; got {shape[-1]}")
    input, z_dtype = input.contiguous(), dtype
    needs_grad = input.requires_grad
    if residual is not None:
        allowed: tuple[torch.dtype, ...] = dtypes
        if dtype is torch.float32 and not input.is_meta and torch.is_autocast_enabled(device.type):
            allowed = (dtype, torch.get_autocast_dtype(device.type))
        check_tensor("residual", residual, shape, allowed, device, "the input's shape")
        residual, z_dtype = residual.contiguous(), residual.dtype
        needs_grad |= residual.requires_grad
    if weight is not None:
        check_tensor("weight", weight, columns, dtypes, device, _PER_COLUMN)
        weight = weight.contiguous()
        needs_grad |= weight.requires_grad
    if bias is not None:
        check_tensor("bias", bias, columns, dtypes, device, _PER_COLUMN)
        bias = bias.contiguous()
        needs_grad |= bias.requires_grad
    if input_bias is not None:
        check_tensor("input_bias", input_bias, columns, dtypes, device, _PER_COLUMN)
        input_bias = input_bias.contiguous()
        needs_grad |= input_bias.requires_grad
    if residual_in_fp32:
        z_dtype = torch.float32

    for_backward = needs_grad and torch.is_grad_enabled()
    z_is_input = (
        residual is None and input_bias is None and not drops and scale == 1 and z_dtype is dtype
    )
    wants_z = prenorm or (for_backward and not z_is_input)
    options = Options(
        p, scale, eps, rms, z_dtype, wants_z, return_mask, for_backward or return_stats
    )
    # A tensor from torch's generator: it follows manual_seed, graph replays and checkpointing.
    seed = torch.randint(2**62, (1,), device=device) if drops else None
    if needs_custom_ops(input):
        call = ops, options, seed, prenorm, return_stats
        outputs = LayerNormFunction.apply(input, residual, weight, bias, input_bias, call)
    else:
        steps = backend.select(input)
        outputs = _apply(
            input, residual, weight, bias, input_bias, (steps, options, seed, prenorm, return_stats)
        )

    if not (prenorm or return_mask or return_stats):
        return outputs[0]
    results = list(outputs[: 2 if prenorm else 1])
    if return_mask:
        results.append(outputs[-2 if return_stats else -1])
    if return_stats:
        results += outputs[-1].view(2, *shape[:-1]).unbind()
    return tuple(results)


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

"""The fused layer-norm layer."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._engine.route import call
from .._torch.modules import tables
from .._torch.tracing import is_recorded, is_traced_inside_a_model, record_call
from .call import LEAST_P, check_settings
from .norm import LAYER_NORM

_LARGEST_EPS = 1e-4  # No dropout is as small.


class FusedDropoutResidualLayerNorm(nn.LayerNorm):
    """`layer_norm(z)` for `z = residual + dropout(input + input_bias)`, in one kernel.

    It is an `nn.LayerNorm` to tools that look for one, as to exempt it from weight decay. It has
    that layer's arguments too, but `p` comes second: give `eps` by name.

    Args:
        p: The probability of dropping an element.
        input_bias: Adds a parameter to the input: the bias of the linear layer before this one.
        mode: "upscale_in_train" divides by 1 - p in training, as torch does.
            "downscale_in_infer" multiplies by 1 - p in eval.
        prenorm: Returns (output, z), so that z can go on as the residual stream.
        residual_in_fp32: Makes z float32. Otherwise it has the residual's type.
        rms: RMSNorm: takes no mean off.
        zero_centered_weight: Scales by 1 + weight, and starts the weight at 0.
        out_dtype: The output's type. None is the input's.
    """

    __module__ = "syncnorm"  # Pickles name the public path.

    input_bias: nn.Parameter | None
    # Defaults for layers from a pickle that lacks them.
    zero_centered_weight = False
    out_dtype: torch.dtype | None = None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        p: float = 0.0,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        input_bias: bool = False,
        mode: str = "upscale_in_train",
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        rms: bool = False,
        zero_centered_weight: bool = False,
        out_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        check_settings(p, eps, mode, out_dtype)
        if 0 < p <= _LARGEST_EPS and eps == 1e-5:
            raise ValueError(
                f"p={p} looks like an eps: unlike nn.LayerNorm, this layer takes the dropout's p "
                "second. Give eps by name. If p is meant, set the attribute afterwards"
            )
        if 0 < p <= LEAST_P:
            warnings.warn(
                f"p={p} rounds to no dropout at all",
                stacklevel=2,
            )
        is_shape = isinstance(normalized_shape, Sequence)
        shape: tuple[Any, ...] = tuple(normalized_shape) if is_shape else (normalized_shape,)  # type: ignore[arg-type]
        if not shape or not all(hasattr(size, "__index__") and size > 0 for size in shape):
            raise ValueError(
                f"normalized_shape must be one or more positive integers; got {normalized_shape!r}"
            )
        self.normalized_shape = shape
        self.p = p
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.mode = mode
        self.prenorm = prenorm
        self.residual_in_fp32 = residual_in_fp32
        self.rms = rms
        self.zero_centered_weight = zero_centered_weight
        self.out_dtype = out_dtype
        present = elementwise_affine, elementwise_affine and bias, input_bias
        for name, exists in zip(("weight", "bias", "input_bias"), present, strict=True):
            values = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if exists else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        start = 0.0 if self.zero_centered_weight else 1.0
        for parameter, value in ((self.weight, start), (self.bias, 0.0), (self.input_bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, row_scale: Tensor | None = None
    ) -> Any:
        """`row_scale` multiplies the dropout's result, as drop-path does. It broadcasts over the
        rows, as (N, 1, 1) does for (N, T, C), and gets no gradient."""
        if isinstance(input, Proxy) and is_traced_inside_a_model(self, input):
            extras = {"residual": residual} | (
                {} if row_scale is None else {"row_scale": row_scale}
            )
            return record_call(self, FusedDropoutResidualLayerNorm.forward, _run, input, **extras)
        parameters, _ = tables(self)
        weight: Tensor | None = parameters["weight"] if "weight" in parameters else self.weight
        bias: Tensor | None = parameters["bias"] if "bias" in parameters else self.bias
        shift: Tensor | None = (
            parameters["input_bias"] if "input_bias" in parameters else self.input_bias
        )
        # The fields of `Options` and `Inputs`.
        options = (
            self.p, self.eps, self.training, self.mode, self.prenorm, self.residual_in_fp32,
            self.rms, False, False, self.zero_centered_weight, self.out_dtype,
        )  # fmt: skip
        inputs, shape = (input, residual, weight, bias, shift, row_scale), self.normalized_shape
        if weight is None or len(shape) > 1:  # Otherwise the weight's own check is enough.
            self._check_shapes(input, residual)
        if len(shape) > 1:
            flat = (
                *(t if t is None else torch.flatten(t, -len(shape)) for t in inputs[:5]),
                _flat_scale(row_scale, len(shape)),
            )
            results = layer_norm(flat, options)[: 2 if self.prenorm else 1]
            results = [each.unflatten(-1, shape) for each in results]
        else:
            try:
                results = layer_norm(inputs, options)
            except ValueError:
                self._check_shapes(input, None)
                raise
        return (results[0], results[1]) if self.prenorm else results[0]

    def _check_shapes(self, input: Tensor, residual: Tensor | None) -> None:
        shape = self.normalized_shape
        if not isinstance(input, Tensor) or is_recorded(input) or input.is_nested:
            return
        if input.shape[-len(shape) :] != shape:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, which does not end in "
                f"normalized_shape {shape}"
            )
        if isinstance(residual, Tensor) and residual.shape != input.shape:
            raise ValueError(
                f"residual has shape {tuple(residual.shape)}; expected {tuple(input.shape)}, "
                "the input's shape"
            )

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot compile a FusedDropoutResidualLayerNorm: use torch.export or "
            "torch.jit.trace"
        )

    def extra_repr(self) -> str:
        names = "prenorm", "residual_in_fp32", "rms", "zero_centered_weight", "out_dtype"
        flags = [f", {name}={getattr(self, name)}" for name in names if getattr(self, name)]
        return (
            f"{self.normalized_shape}, p={self.p}, eps={self.eps}, mode={self.mode!r}, "
            f"elementwise_affine={self.elementwise_affine}, "
            f"input_bias={self.input_bias is not None}{''.join(flags)}"
        )


def layer_norm(inputs: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Given the fields of `Inputs`, and those of `Options` up to `autocast`."""
    autocast = None
    if inputs[1] is not None:
        device = "cuda" if getattr(inputs[0], "is_cuda", False) is True else "cpu"
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return call(LAYER_NORM, inputs, (*options, autocast, 0))


def _flat_scale(row_scale: Any, dims: int) -> Any:
    """With one dimension for the `dims` that are normalised together."""
    if isinstance(row_scale, Tensor) and row_scale.dim() < dims:
        return row_scale.flatten()
    return row_scale.flatten(-dims) if isinstance(row_scale, (Tensor, Proxy)) else row_scale


def _run(layer: FusedDropoutResidualLayerNorm, input: Tensor, **extras: Any) -> Any:
    return FusedDropoutResidualLayerNorm.forward(layer, input, **extras)

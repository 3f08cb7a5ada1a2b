"""The fused layer-norm layer."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._torch.leaves import is_traced_inside_a_model, record_call
from .._torch.modules import tables
from .._torch.tracing import needs_torch_ops
from .checks import check_settings
from .functional import layer_norm


class FusedDropoutResidualLayerNorm(nn.Module):
    """`layer_norm(z)` for `z = residual + dropout(input + input_bias)`, in one kernel.

    The arguments are those of `nn.LayerNorm`, and:

    Args:
        p: The probability of dropping an element.
        input_bias: Adds a parameter to the input: the bias of the linear layer before this one.
        mode: "upscale_in_train" divides by 1 - p in training, as torch does.
            "downscale_in_infer" multiplies by 1 - p in eval.
        prenorm: Returns (output, z), so that z can go on as the residual stream.
        residual_in_fp32: Makes z float32. Otherwise it has the residual's type.
        rms: RMSNorm: takes no mean off.
    """

    __module__ = "syncnorm"  # Pickles name the public path.

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    input_bias: nn.Parameter | None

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_settings(p, eps, mode)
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
        present = elementwise_affine, elementwise_affine and bias, input_bias
        for name, exists in zip(("weight", "bias", "input_bias"), present, strict=True):
            values = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if exists else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0), (self.input_bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        if isinstance(input, Proxy) and is_traced_inside_a_model(self, input):
            return record_call(
                self, FusedDropoutResidualLayerNorm.forward, _run, input, residual=residual
            )
        parameters, _ = tables(self)
        weight: Tensor | None = parameters["weight"] if "weight" in parameters else self.weight
        bias: Tensor | None = parameters["bias"] if "bias" in parameters else self.bias
        shift: Tensor | None = (
            parameters["input_bias"] if "input_bias" in parameters else self.input_bias
        )
        # The fields of `Options` and `Inputs`.
        options = (
            self.p, self.eps, self.training, self.mode, self.prenorm, self.residual_in_fp32,
            self.rms, False, False,
        )  # fmt: skip
        inputs, shape = (input, residual, weight, bias, shift), self.normalized_shape
        if weight is None or len(shape) > 1:  # Otherwise the weight's own check is enough.
            self._check_shapes(input, residual)
        if len(shape) > 1:
            flat = tuple(None if t is None else torch.flatten(t, -len(shape)) for t in inputs)
            results = [each.unflatten(-1, shape) for each in layer_norm(flat, options)]
        else:
            try:
                results = layer_norm(inputs, options)
            except ValueError:
                self._check_shapes(input, None)
                raise
        return tuple(results) if self.prenorm else results[0]

    def _check_shapes(self, input: Tensor, residual: Tensor | None) -> None:
        shape = self.normalized_shape
        if not isinstance(input, Tensor) or needs_torch_ops(input):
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
        flags = [f", {n}=True" for n in ("prenorm", "residual_in_fp32", "rms") if getattr(self, n)]
        return (
            f"{self.normalized_shape}, p={self.p}, eps={self.eps}, mode={self.mode!r}, "
            f"elementwise_affine={self.elementwise_affine}, "
            f"input_bias={self.input_bias is not None}{''.join(flags)}"
        )


def _run(layer: FusedDropoutResidualLayerNorm, input: Tensor, residual: Tensor | None) -> Any:
    return FusedDropoutResidualLayerNorm.forward(layer, input, residual)

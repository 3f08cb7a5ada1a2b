"""The counterpart of timm's BatchNormAct2d, a batch norm that owns its activation."""

import warnings
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._torch.autograd import has_saved_tensor_hooks
from .._torch.modules import has_hooks
from .._torch.tracing import has_function_modes, is_traced_inside_a_model, record_call
from . import activations
from .module import Layer

_TIMM_FORWARDS = "BatchNormAct2d.forward", "SyncBatchNormAct.forward"


class _ConversionAlarm:
    """Converters and quantisers ask a layer for its `qconfig` just before they replace it."""

    def __get__(self, layer: Any, _: type) -> NoReturn:
        if layer is not None:
            warnings.warn(
                "a tool is about to replace a syncnorm layer that owns its activation. The "
                "converter of torch or mmengine drops the activation. The model is synchronised "
                "already: do not convert it again, and revert it before you quantise it",
                stacklevel=2,
            )
        raise AttributeError("qconfig")


class SyncBatchNormAct(Layer):
    """`act(drop(norm(input)))`, in one kernel where the two children allow it.

    Only conversion makes these.
    """

    act: nn.Module
    drop: nn.Module
    qconfig = _ConversionAlarm()

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if isinstance(input, Proxy) and is_traced_inside_a_model(self, input):
            return record_call(self, SyncBatchNormAct.forward, _run, input)
        activation, slope = fused_activation(self)
        output = Layer.forward(self, input, activation=activation, negative_slope=slope)
        return self.act(self.drop(output)) if activation is None else output

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "qconfig" or name in vars(self)]


def is_timms(forward: Any) -> bool:
    return forward.__module__.startswith("timm.") and forward.__qualname__ in _TIMM_FORWARDS


def fused_activation(layer: Any) -> tuple[str | None, float]:
    """With its slope. None if the two children must be called."""
    drop, act = layer.drop, layer.act
    known = activations.of_module(act)
    is_fused = known is not None and type(drop) is nn.Identity and not _would_be_missed(act, drop)
    return known if known is not None and is_fused else (None, 0.01)


def _would_be_missed(act: nn.Module, drop: nn.Module) -> bool:
    """Whether anything may see that they are not called. In a checkpoint, a hook may come between
    the two passes, which must make the same calls."""
    is_watched = not is_dynamo_compiling() and (has_saved_tensor_hooks() or has_function_modes())
    return is_watched or has_hooks(act) or has_hooks(drop)


def _run(layer: SyncBatchNormAct, input: Tensor) -> Tensor:
    return SyncBatchNormAct.forward(layer, input)

"""The counterpart of timm's BatchNormAct2d, a batch norm that owns its activation."""

import warnings
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._torch.autograd import has_saved_tensor_hooks
from .._torch.leaves import is_traced_inside_a_model, record_call
from .._torch.modules import has_hooks
from .._torch.tracing import has_function_modes
from . import activations
from .module import SyncBatchNorm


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


class SyncBatchNormAct(SyncBatchNorm):
    """`act(drop(norm(input)))`, in one kernel where the two children allow it.

    Only conversion makes these. Pickles name this class, so it must stay importable from here.
    """

    act: nn.Module
    drop: nn.Module
    qconfig = _ConversionAlarm()

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if isinstance(input, Proxy) and is_traced_inside_a_model(self, input):
            return record_call(self, SyncBatchNormAct.forward, _run, input)
        drop, act = self.drop, self.act
        known = activations.of_module(act)
        if known is None or type(drop) is not nn.Identity or _would_be_missed(act, drop):
            return act(drop(super().forward(input)))
        return super().forward(input, activation=known[0], negative_slope=known[1])

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "qconfig" or name in vars(self)]


def _would_be_missed(act: nn.Module, drop: nn.Module) -> bool:
    """Whether anything may see that they are not called. In a checkpoint, a hook may come between
    the two passes, which must make the same calls."""
    is_watched = not is_dynamo_compiling() and (has_saved_tensor_hooks() or has_function_modes())
    return is_watched or has_hooks(act) or has_hooks(drop)


def _run(layer: SyncBatchNormAct, input: Tensor) -> Tensor:
    return SyncBatchNormAct.forward(layer, input)

"""The counterpart of timm's BatchNormAct2d, a batch norm that owns its activation."""

import inspect
import warnings
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.fx import Proxy

from .._torch.leaves import is_traced_inside_a_model, record_call
from .._torch.modules import has_hooks
from . import activations
from .module import SyncBatchNorm


class _ConversionAlarm:
    """The converters of torch and mmengine put a bare norm in a layer's place. The one thing that
    they ask of the layer, and nothing else does, is whether it has a `qconfig`."""

    def __get__(self, layer: Any, _: type) -> NoReturn:
        caller = inspect.stack(0)[1].frame
        is_converter = caller.f_code.co_name == "convert_sync_batchnorm"
        if layer is not None and is_converter and "timm" not in caller.f_globals["__name__"]:
            warnings.warn(
                "this converter drops the activation of timm's norm-and-activation layers. The "
                "model is synchronised already: do not convert it again",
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
        if known is None or type(drop) is not nn.Identity or has_hooks(act) or has_hooks(drop):
            return act(drop(super().forward(input)))
        return super().forward(input, activation=known[0], negative_slope=known[1])


def _run(layer: SyncBatchNormAct, input: Tensor) -> Tensor:
    return SyncBatchNormAct.forward(layer, input)

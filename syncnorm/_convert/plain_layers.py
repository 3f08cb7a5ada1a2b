"""Synchronises plain batch norms where they stand, with their classes, state and pickles as ever.

A layer gets one attribute, which its copies lack. The `forward` of its class looks for that.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch  # noqa: F401  TorchScript looks up the names in torch's forward here.
import torch.nn.functional as F  # noqa: F401
from torch import Tensor, nn

from .._batch_norm import fusion_state, with_activation
from .._batch_norm.forward import BLOCK_ATTRIBUTES, is_supported, run_layer
from .._batch_norm.module import has_torchs_forward, owner_of_forward
from .._batch_norm.redirect import InstanceForward, redirected
from .._distributed.binding import SETTINGS, Synchronised, Uncopied, has_settings
from .._torch.changes import Changes
from .._torch.modules import HELPERS, BatchNormBase
from .status import norms_of

_assert = HELPERS.check  # For TorchScript too, in timm's forward.
_Forward = Callable[..., Any]
_OURS = SETTINGS, *BLOCK_ATTRIBUTES


class PlainLayers:
    """All that it changes is undone with `changes`, but for what `release` undoes."""

    def __init__(self, changes: Changes) -> None:
        self._changes, self._layers = changes, weakref.WeakSet[nn.Module]()
        changes.replace(BatchNormBase, "forward", _around_torchs)
        changes.replace(BatchNormBase, "__getstate__", lambda _: _state_without_ours)

    def synchronise(self, model: nn.Module, process_group: Any) -> None:
        for layer in norms_of(model).values():
            if isinstance(layer, Synchronised) or not isinstance(layer, BatchNormBase):
                continue
            self._layers.add(layer)
            vars(layer)[SETTINGS] = Uncopied(process_group=process_group)
            if not has_torchs_forward(owner := owner_of_forward(type(layer))):
                is_known = with_activation.is_timms(vars(owner)["forward"])
                is_quick = is_known and not issubclass(owner, nn.SyncBatchNorm)
                self._changes.replace(owner, "forward", _around_timms if is_quick else _around_any)
            if not isinstance(vars(layer).get("forward", InstanceForward), (type, InstanceForward)):
                vars(layer)["forward"] = InstanceForward(layer, layer.forward, lasts=False)

    def release(self) -> None:
        for layer in self._layers:
            vars(layer).pop(SETTINGS, None)
            if isinstance(forward := vars(layer).get("forward"), InstanceForward):
                vars(layer)["forward"] = forward.forward


def _state_without_ours(layer: nn.Module) -> dict[str, Any]:
    state = super(BatchNormBase, layer).__getstate__()
    return {name: value for name, value in state.items() if name not in _OURS}


def _around_torchs(original: _Forward) -> _Forward:
    @functools.wraps(original)
    def forward(self: Any, input: Tensor) -> Tensor:
        if not (has_settings(self) and is_supported(input)):
            return original(self, input)
        self._check_input_dim(input)
        return fusion_state.after_call(self, run_layer(self, input), None)

    return forward


def _around_timms(original: _Forward) -> _Forward:
    @functools.wraps(original)
    def forward(self: Any, x: Tensor) -> Tensor:
        if not (has_settings(self) and is_supported(x) and x.dim() == 4):
            return original(self, x)
        activation, slope = with_activation.fused_activation(self)
        output = fusion_state.after_call(
            self, run_layer(self, x, None, activation, slope), activation
        )
        return self.act(self.drop(output)) if activation is None else output

    return forward


def _around_any(original: _Forward) -> _Forward:
    @functools.wraps(original)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not has_settings(self):
            return original(self, *args, **kwargs)
        return redirected(self, original, self, *args, **kwargs)

    return forward

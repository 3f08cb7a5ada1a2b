"""Puts a model's layer norms and RMS norms on our kernels, and takes them off again."""

import re
import warnings
from collections import defaultdict

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._layer_norm.module import FusedDropoutResidualLayerNorm
from .._torch.fsdp import is_sharded
from .converted_layer_norm import MEMO, Converted, class_for
from .recognition.search import reason_to_leave
from .replace import DROPPED, Change, describe, replace_layers


def convert_layer_norm(module: nn.Module) -> nn.Module:
    """Replaces every layer norm and RMS norm in `module` with one on our kernels, and returns it.

    A layer is converted if its forward is known to be a plain formula that computes what they do.
    It keeps its parameters, hooks and state-dict keys, is an instance of what it was, and gives
    the types that it gave. Any other is left, with a warning.
    """
    left = defaultdict(list)

    def decide(name: str, layer: nn.Module) -> Change | None:
        if isinstance(layer, (Converted, FusedDropoutResidualLayerNorm)) or not _may_be_one(layer):
            return None
        if "forward" in vars(layer) or is_parametrized(layer) or is_sharded(layer):
            reason = "its forward has been replaced, or it is parametrised or already sharded"
        elif (reason := reason_to_leave(layer)) is None:  # type: ignore[assignment]
            return class_for(type(layer)), {}
        if _claims_to_be_one(layer):
            left[type(layer).__name__, reason].append(describe(name, layer))
        return None

    module = replace_layers(module, decide)
    for (_, reason), (first, *others) in left.items():
        more = f" and {len(others)} more of its class" if others else ""
        warnings.warn(f"{first}{more}: not converted, as {reason}", stacklevel=2)
    return module


def _may_be_one(layer: nn.Module) -> bool:
    return _claims_to_be_one(layer) or _is_leaf_called(
        layer, "(?<!batch)(?<!group)(?<!instance)norm"
    )


def _claims_to_be_one(layer: nn.Module) -> bool:
    is_torchs = isinstance(layer, (nn.LayerNorm, nn.RMSNorm))
    return is_torchs or _is_leaf_called(layer, "(layer|rms)_?norm")


def _is_leaf_called(layer: nn.Module, pattern: str) -> bool:
    return bool(re.search(pattern, type(layer).__name__.lower())) and not [*layer.children()]


def revert_layer_norm(module: nn.Module) -> nn.Module:
    """Undoes `convert_layer_norm`, and returns `module`."""

    def decide(name: str, layer: nn.Module) -> Change | None:
        if not isinstance(layer, Converted):
            return None
        if type(layer) is not class_for(layer._origin):
            raise ValueError(
                f"{describe(name, layer)} has been given a class of its own by a parametrisation "
                "or by fully_shard: revert before that, or load its state dict into a plain model"
            )
        return layer._origin, {MEMO: DROPPED}

    return replace_layers(module, decide)

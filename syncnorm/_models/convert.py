"""Swaps a model's batch-norm layers for ours, and back."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._batch_norm.module import SyncBatchNorm
from .._batch_norm.with_activation import SyncBatchNormAct
from .._fuse import unfuse
from .._torch.modules import BatchNormBase, children, recast

_PLAIN_BY_DIMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_OUR_ATTRIBUTES = (
    "process_group", "inplace", "skip_nonfinite", "_name", "_origin", "_last_dims",
    "_is_local", "_fusion", "_last_run",
)  # fmt: skip
_TIMM_FORWARDS = ("BatchNormAct2d.forward", "SyncBatchNormAct.forward")


def convert_sync_batchnorm(
    module: nn.Module, process_group: Any = None, *, skip_nonfinite: bool = False
) -> nn.Module:
    """Replaces every batch-norm layer in `module` with a `SyncBatchNorm`, and returns it.

    The new layers hold the very same parameters, buffers and hooks. Layers that already have a
    group keep it, unless `process_group` is given. A subclass with a `forward` of its own is left
    as it is, with a warning.
    """

    def convert(name: str, layer: nn.Module) -> nn.Module | None:
        if isinstance(layer, SyncBatchNorm):
            return layer
        if not isinstance(layer, BatchNormBase):
            return None
        if isinstance(layer, LazyModuleMixin):
            raise ValueError(
                f"{_describe(name, layer)} is lazy and not yet initialised: run one forward pass "
                "before convert_sync_batchnorm"
            )
        new = _counterpart(layer)
        if new is None:
            warnings.warn(
                f"{_describe(name, layer)} has its own forward or a parametrisation, so it was "
                "not converted and syncnorm will not synchronise it",
                stacklevel=4,
            )
        return new

    module = _replace_layers(module, convert)
    for name, layer in module.named_modules():
        if isinstance(layer, SyncBatchNorm):
            layer._name = name or None
            layer.skip_nonfinite |= bool(skip_nonfinite)
            if process_group is not None:
                layer.process_group = process_group
    return module


def revert_sync_batchnorm(module: nn.Module) -> nn.Module:
    """Replaces every `SyncBatchNorm` in `module` with a plain layer, and returns it.

    A converted layer becomes what it was. For any other, the number of dimensions of its last
    input decides. Places fused by `fuse_activations` are undone.
    """

    def revert(name: str, layer: nn.Module) -> nn.Module | None:
        if not isinstance(layer, SyncBatchNorm):
            return None
        if type(layer).forward not in (SyncBatchNorm.forward, SyncBatchNormAct.forward):
            raise ValueError(
                f"{_describe(name, layer)} has its own forward, which no plain layer has"
            )
        plain = layer._origin or _PLAIN_BY_DIMS.get(layer._last_dims or 0)
        if plain is not None:
            return recast(layer, plain, _OUR_ATTRIBUTES)
        if layer._last_dims is not None:
            raise ValueError(
                f"{_describe(name, layer)} takes {layer._last_dims}D input, and torch has no "
                "batch-norm layer for more than 5D"
            )
        raise ValueError(
            f"{_describe(name, layer)} has had no input outside torch.compile, so it is not known "
            "whether it stands for a BatchNorm1d, 2d or 3d: run one eager forward pass (eval mode "
            "will do) before reverting"
        )

    module = _replace_layers(module, revert)
    unfuse(module)
    return module


def _describe(name: str, layer: object) -> str:
    return f"layer {name!r} ({type(layer).__name__})" if name else type(layer).__name__


def _counterpart(layer: nn.Module) -> SyncBatchNorm | None:
    forward = type(layer).forward
    new: SyncBatchNorm
    if "forward" in vars(layer) or is_parametrized(layer):
        return None
    if forward in (BatchNormBase.forward, nn.SyncBatchNorm.forward):
        new = recast(layer, SyncBatchNorm, _OUR_ATTRIBUTES)
        new._origin = next((p for p in _PLAIN_BY_DIMS.values() if isinstance(layer, p)), None)
    elif forward.__module__.startswith("timm.") and forward.__qualname__ in _TIMM_FORWARDS:
        new = recast(layer, SyncBatchNormAct, _OUR_ATTRIBUTES)
        new._origin = inspect.getmodule(forward).BatchNormAct2d  # type: ignore[union-attr]
    else:
        return None
    new.process_group = getattr(layer, "process_group", None)
    return new


def _replace_layers(
    root: nn.Module, replace: Callable[[str, nn.Module], nn.Module | None]
) -> nn.Module:
    """Changes nothing until every replacement is made. A shared layer stays shared."""
    if not isinstance(root, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(root).__name__}")
    new = {}
    for name, module in root.named_modules():
        if (replacement := replace(name, module)) is not None:
            new[id(module)] = replacement
    for parent in [*root.modules(), *new.values()]:
        for key, child in children(parent):
            if id(child) in new:
                nn.Module.__setattr__(parent, key, new[id(child)])
    return new.get(id(root), root)

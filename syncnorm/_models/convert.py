"""Swaps a model's batch-norm layers for ours, and back."""

import inspect
import warnings
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._batch_norm.module import SyncBatchNorm, class_for
from .._batch_norm.with_activation import SyncBatchNormAct
from .._distributed import binding, ddp, groups
from .._fuse import unfuse
from .._torch.distributed import is_sharded
from .._torch.modules import BatchNormBase
from .patch import is_torchs_forward
from .replace import DROPPED, Change, describe, replace_layers

_PLAIN_BY_DIMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
OUR_ATTRIBUTES = (
    "process_group", "inplace", "skip_nonfinite", "_origin", "_last_dims", "_stay",
    "_fusion", "_last_run", "_masks",
)  # fmt: skip
_TIMM_FORWARDS = ("BatchNormAct2d.forward", "SyncBatchNormAct.forward")


def convert_sync_batchnorm(
    module: nn.Module, process_group: Any = None, *, skip_nonfinite: bool = False
) -> nn.Module:
    """Replaces every batch-norm layer in `module` with a `SyncBatchNorm`, and returns it.

    The new layers hold the very same parameters, buffers and hooks, and one of another library's
    class is still an instance of that. Layers that already have a group keep it, unless
    `process_group` is given. A subclass with a `forward` of its own is left, with a warning.
    """
    groups.check_type(process_group)
    left = []

    def decide(name: str, layer: nn.Module) -> Change | None:
        if isinstance(layer, SyncBatchNorm) or not isinstance(layer, BatchNormBase):
            return None
        if isinstance(layer, LazyModuleMixin):
            raise ValueError(
                f"{describe(name, layer)} is lazy and not yet initialised: run one forward pass "
                "before convert_sync_batchnorm"
            )
        change = _counterpart(layer)
        if change is None:
            left.append(describe(name, layer))
        return change

    module = replace_layers(module, decide)
    for layer_name in left:
        warnings.warn(
            f"{layer_name} has its own forward or a parametrisation, or is already sharded, so it "
            "was not converted and syncnorm will not synchronise it",
            stacklevel=2,
        )
    layers = {name: m for name, m in module.named_modules() if isinstance(m, SyncBatchNorm)}
    for layer in layers.values():
        layer.skip_nonfinite |= bool(skip_nonfinite)
        if process_group is not None:
            layer.process_group = process_group
    binding.bind(layers)
    ddp.review_all()
    return module


SyncBatchNorm.convert_sync_batchnorm = staticmethod(convert_sync_batchnorm)


def _counterpart(layer: nn.Module) -> Change | None:
    cls, forward = type(layer), type(layer).forward
    base: type[SyncBatchNorm]
    origin: Any
    if "forward" in vars(layer) or is_parametrized(layer) or is_sharded(layer):
        return None
    if forward is BatchNormBase.forward or is_torchs_forward(forward):
        # DDP refuses an nn.SyncBatchNorm on the CPU, so that class is kept only for its methods.
        own = {
            name
            for each in cls.__mro__
            if each not in nn.SyncBatchNorm.__mro__
            for name in vars(each)
        }
        has_methods = any(not name.startswith("__") for name in own)
        base, origin = SyncBatchNorm, cls
        if cls is BatchNormBase or (isinstance(layer, nn.SyncBatchNorm) and not has_methods):
            origin = None
    elif forward.__module__.startswith("timm.") and forward.__qualname__ in _TIMM_FORWARDS:
        plain = inspect.getmodule(forward).BatchNormAct2d  # type: ignore[union-attr]
        is_timms_own = cls.__module__ == forward.__module__
        base, origin = SyncBatchNormAct, plain if is_timms_own else cls
    else:
        return None
    kept = {"_origin": origin, "process_group": getattr(layer, "process_group", None)}
    return class_for(base, origin), dict.fromkeys(OUR_ATTRIBUTES, DROPPED) | kept


def revert_sync_batchnorm(module: nn.Module) -> nn.Module:
    """Replaces every `SyncBatchNorm` in `module` with a plain layer, and returns it.

    A converted layer becomes what it was. For any other, the number of dimensions of its last
    input decides. `fuse_activations` is undone too.
    """

    def decide(name: str, layer: nn.Module) -> Change | None:
        if not isinstance(layer, SyncBatchNorm):
            return None
        attributes = dict.fromkeys(OUR_ATTRIBUTES, DROPPED)
        plain = _plain_class(describe(name, layer), layer)
        if issubclass(plain, nn.SyncBatchNorm):
            del attributes["process_group"]
        return plain, attributes

    module = replace_layers(module, decide)
    unfuse(module)
    ddp.review_all()
    return module


def _plain_class(called: str, layer: SyncBatchNorm) -> type[nn.Module]:
    if type(layer).forward not in (SyncBatchNorm.forward, SyncBatchNormAct.forward):
        raise ValueError(f"{called} has its own forward, which no plain layer has")
    if is_parametrized(layer) or is_sharded(layer):
        raise ValueError(
            f"{called} has been given a class of its own by a parametrisation or by fully_shard: "
            "revert before that, or load its state dict into a plain model"
        )
    if plain := layer._origin or _PLAIN_BY_DIMS.get(layer._last_dims or 0):
        return plain
    if layer._last_dims is not None:
        raise ValueError(
            f"{called} takes {layer._last_dims}D input, and torch has no batch-norm layer for "
            "more than 5D"
        )
    raise ValueError(
        f"{called} has had no input outside torch.compile, so it is not known whether it stands "
        "for a BatchNorm1d, 2d or 3d: run one eager forward pass (eval mode will do) before "
        "reverting"
    )

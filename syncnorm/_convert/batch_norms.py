"""Swaps a model's batch-norm layers for ours, and back."""

import inspect
from typing import Any

from torch import nn

from .._batch_norm.forward import BLOCK_ATTRIBUTES
from .._batch_norm.module import Layer, SyncBatchNorm, class_for, has_torchs_forward
from .._batch_norm.redirect import InstanceForward
from .._batch_norm.with_activation import SyncBatchNormAct, is_timms
from .._distributed import binding, groups
from .._fuse import unfuse
from .._torch.fsdp import is_sharded
from .._torch.modules import BatchNormBase
from .patch import review_wrapped_models
from .replace import DROPPED, Change, describe, replace_layers

_PLAIN_BY_DIMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_TAKEN = "skip_nonfinite", "_origin", "_own", "_last_dims", "_last_run", "_fusion"
OUR_ATTRIBUTES = "process_group", "inplace", *_TAKEN, *BLOCK_ATTRIBUTES, binding.SETTINGS


class _Unsaid(int):
    def __repr__(self) -> str:
        return "True"


UNSAID: Any = _Unsaid(True)  # The default of `skip_nonfinite`, which overrules no layer's own.


def convert_sync_batchnorm(
    module: nn.Module, process_group: Any = None, *, skip_nonfinite: bool = UNSAID
) -> nn.Module:
    """Replaces every batch-norm layer in `module` with a `SyncBatchNorm`, and returns it.

    The new layers hold the very same parameters, buffers and hooks, and each is still an instance
    of the class that it had. One with a `forward` of its own keeps that. Layers that already have
    a group keep it, unless `process_group` is given.
    """
    groups.check_type(process_group)

    def decide(name: str, layer: nn.Module) -> Change | None:
        if isinstance(layer, Layer) or not isinstance(layer, BatchNormBase):
            return None
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise ValueError(
                f"{describe(name, layer)} is lazy and not yet initialised: run one forward pass "
                "before convert_sync_batchnorm"
            )
        if not _was_ours(layer) and (taken := [n for n in _TAKEN if hasattr(layer, n)]):
            raise ValueError(
                f"{describe(name, layer)} has an attribute {taken[0]!r}, and a SyncBatchNorm has "
                "one of its own by that name: rename it, or use syncnorm.patch(convert=True)"
            )
        return _counterpart(layer)

    module = replace_layers(module, decide)
    layers = {name: m for name, m in module.named_modules() if isinstance(m, Layer)}
    for layer in layers.values():
        if skip_nonfinite is not UNSAID:
            layer.skip_nonfinite = bool(skip_nonfinite)
        if process_group is not None:
            layer.process_group = process_group
    binding.bind(layers)
    review_wrapped_models()
    return module


Layer.convert_sync_batchnorm = staticmethod(convert_sync_batchnorm)


def _was_ours(layer: nn.Module) -> bool:
    """After `layer.__class__ = nn.BatchNorm2d`, it has what conversion or our constructor set."""
    state, origin = vars(layer), vars(layer).get("_origin")
    was_converted = isinstance(origin, type) and issubclass(origin, BatchNormBase)
    has_ours = was_converted or {"inplace", "skip_nonfinite"} <= state.keys()
    return has_ours and "process_group" in state and has_torchs_forward(type(layer))


def _is_on_top(cls: type) -> bool:
    """Whether a parametrisation or `fully_shard` has made the class, over the layer's own."""
    is_fsdps = cls.__bases__[0].__name__ == "FSDPModule"
    return is_fsdps or cls.__name__ == f"Parametrized{cls.__bases__[0].__name__}"


def _own_class(cls: type) -> Any:
    return _own_class(cls.__bases__[-1]) if _is_on_top(cls) else cls


def _with_own_class(cls: type, own: type) -> Any:
    """torch finds the layer's own class by its place among the bases."""
    if not _is_on_top(cls):
        return own
    below = _with_own_class(cls.__bases__[-1], own)
    name = cls.__name__.removesuffix(cls.__bases__[-1].__name__) + below.__name__
    members = {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")}
    return type(name, (*cls.__bases__[:-1], below), members | {"_was": cls})


def _counterpart(layer: Any) -> Change:
    origin = _own_class(type(layer))
    ours = SyncBatchNormAct if is_timms(origin.forward) else SyncBatchNorm
    changed: dict[str, Any] = dict.fromkeys(OUR_ATTRIBUTES, DROPPED) | {"_origin": origin}
    changed["process_group"] = getattr(layer, "process_group", None)
    if forward := vars(layer).get("forward"):
        own = forward.forward if isinstance(forward, InstanceForward) else forward
        changed["forward"] = InstanceForward(layer, own, lasts=True)
    if not (has_torchs_forward(origin) or is_timms(origin.forward)):
        # Its forward may read these in a sense of its own.
        changed["_own"] = {
            k: v for k, v in vars(layer).items() if k in ("inplace", "process_group")
        }
        changed |= changed["_own"]
    return _with_own_class(type(layer), class_for(ours, origin)), changed


def revert_sync_batchnorm(module: nn.Module) -> nn.Module:
    """Replaces every `SyncBatchNorm` in `module` with a plain layer, and returns it.

    A converted layer becomes what it was. For any other, the number of dimensions of its last
    input decides. `fuse_activations` is undone too.
    """

    def decide(name: str, layer: nn.Module) -> Change | None:
        if not isinstance(layer, Layer):
            return None
        return _what_it_was(layer, _plain_class(describe(name, layer), layer))

    module = replace_layers(module, decide)
    unfuse(module)
    review_wrapped_models()
    return module


def _what_it_was(layer: Any, plain: type[nn.Module]) -> Change:
    attributes: dict[str, Any] = dict.fromkeys(OUR_ATTRIBUTES, DROPPED) | vars(layer).get(
        "_own", {}
    )
    if isinstance(forward := vars(layer).get("forward"), InstanceForward):
        attributes["forward"] = forward.forward
    if issubclass(plain, nn.SyncBatchNorm):
        del attributes["process_group"]
    return plain, attributes


def _plain_class(called: str, layer: Layer) -> type[nn.Module]:
    if was := vars(type(layer)).get("_was"):
        return was
    if _is_on_top(type(layer)) or is_sharded(layer):
        raise ValueError(
            f"{called} has been given a class of its own by a parametrisation or by fully_shard: "
            "revert before that, or load its state dict into a plain model"
        )
    origin: Any = layer._origin
    if origin is None and type(layer).forward not in (Layer.forward, SyncBatchNormAct.forward):
        raise ValueError(f"{called} has its own forward, which no plain layer has")
    if origin and origin.__module__.startswith("timm.") and is_timms(origin.forward):
        return inspect.getmodule(origin.forward).BatchNormAct2d  # type: ignore[union-attr]
    if origin and issubclass(origin, nn.SyncBatchNorm):  # It is kept only for its methods.
        own = origin.__mro__[: origin.__mro__.index(nn.SyncBatchNorm)]
        origin = origin if any(name[:2] != "__" for cls in own for name in vars(cls)) else None
    if plain := (origin is not BatchNormBase and origin) or _PLAIN_BY_DIMS.get(
        layer._last_dims or 0
    ):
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

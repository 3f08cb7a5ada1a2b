"""Changes the classes of a model's layers: all of them, or after an error none."""

import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._torch.calls import is_compiled
from .._torch.fsdp import is_sharded
from .._torch.modules import children, recast

# The new class, and the attributes to set. Those that are given as `DROPPED` are taken off.
Change = tuple[type[nn.Module], dict[str, Any]]
DROPPED = object()


def describe(name: str, layer: object) -> str:
    return f"layer {name!r} ({type(layer).__name__})" if name else type(layer).__name__


def replace_layers(root: nn.Module, decide: Callable[[str, nn.Module], Change | None]) -> nn.Module:
    """Each layer gives way to a new object with its state, and a shared one stays shared.

    A layer that something else holds on to, which would go on running the old object, is changed
    in place.
    """
    if not isinstance(root, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(root).__name__}")
    decided = [(layer, decide(name, layer)) for name, layer in root.named_modules()]
    held = {id(each) for module in root.modules() for each in _held_by(module)}
    new = {
        id(layer): change_in_place(layer if id(layer) in held else recast(layer), change)
        for layer, change in decided
        if change is not None
    }
    for parent in [*root.modules(), *new.values()]:
        for key, child in children(parent):
            if new.get(id(child), child) is not child:
                nn.Module.__setattr__(parent, key, new[id(child)])
    return new.get(id(root), root)


def change_in_place(layer: nn.Module, change: Change) -> nn.Module:
    layer.__class__, attributes = change
    for name, value in attributes.items():
        if value is DROPPED:
            vars(layer).pop(name, None)
        else:
            vars(layer)[name] = value
    return layer


def _held_by(module: nn.Module) -> Iterator[object]:
    """What a module may call other than through its table of children."""
    if is_compiled(module) or is_sharded(module) or is_parametrized(module):
        yield from module.modules()
    if "forward" in vars(module):
        yield module
    for name, value in vars(module).items():
        if name != "_modules":
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, (dict, list, tuple)) else [value]:
                item = item.func if isinstance(item, functools.partial) else item
                yield item.__self__ if isinstance(item, MethodType) else item

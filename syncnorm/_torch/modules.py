"""The tables inside an `nn.Module`."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from torch import nn
from torch.nn.modules import module as _all_modules

# The class that all of torch's batch-norm layers derive from.
BatchNormBase: Any = nn.SyncBatchNorm.__base__

_NO_TABLE: dict[str, Any] = {}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def tables(module: nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The parameters and buffers by name, at a tenth of the cost of `Module.__getattr__`.

    Pruning, parametrisations and FSDP1 take entries out, so a name that is missing here must be
    read as an attribute.
    """
    return getattr(module, "_parameters", _NO_TABLE), getattr(module, "_buffers", _NO_TABLE)


def _hook_reader(holder: object, prefix: str) -> Callable[[Any], tuple[Any, ...]]:
    """In doubt, it says that there are hooks."""
    names = [prefix + table for table in _HOOKS]
    return attrgetter(*names) if all(hasattr(holder, n) for n in names) else lambda _: (True,)


_own_hooks, _global_hooks = _hook_reader(nn.Module(), ""), _hook_reader(_all_modules, "_global")


def has_global_hooks() -> bool:
    return any(_global_hooks(_all_modules))


def has_own_hooks(module: nn.Module) -> bool:
    return any(_own_hooks(module))


def has_hooks(module: nn.Module) -> bool:
    """Whether anything would notice if the module's call were skipped. Dynamo can trace this."""
    for table in _HOOKS:
        if getattr(module, table, True) or getattr(_all_modules, "_global" + table, True):
            return True
    return "forward" in module.__dict__


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this gives a shared child under each of its names."""
    table = getattr(module, "_modules", None) or dict(module.named_children())
    return [(name, child) for name, child in table.items() if child is not None]


def recast(layer: nn.Module) -> nn.Module:
    """A new object with the layer's state. It shares the tables of hooks, so handles work."""
    new = object.__new__(type(layer))
    state = nn.Module.__getstate__(layer)
    for table in {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"} & {*state}:
        state[table] = state[table].copy()
    vars(new).update(state)
    hooks = state.get("_load_state_dict_pre_hooks", {})
    for key, hook in hooks.items():
        if getattr(hook, "with_module", False):  # It holds a weak reference to the old layer.
            hooks[key] = type(hook)(hook.hook, new)
    return new


def stand_in(layer: nn.Module, cls: type[nn.Module], parameters: Mapping[str, Any]) -> nn.Module:
    """A `cls` with the layer's state, and these parameters in the place of its own."""
    new = object.__new__(cls)
    state = {name: value for name, value in layer.__getstate__().items() if name not in parameters}
    vars(new).update(state, _parameters={**tables(layer)[0], **parameters})
    return new

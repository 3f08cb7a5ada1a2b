"""The tables inside an `nn.Module`, which have no public readers. If one goes, its use is an error,
which the tests of private names find first."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _all_modules

# The class that all of torch's batch-norm layers derive from.
BatchNormBase: Any = nn.SyncBatchNorm.__base__


class _Helpers(NamedTuple):
    """Private functions that the forwards of torch's and timm's layers call. If one goes, so have
    its calls."""

    weight_norm: Any = getattr(torch, "_weight_norm", None)
    check: Any = getattr(torch, "_assert", None)
    tracing_state: Any = getattr(torch._C, "_get_tracing_state", None)
    is_tracing: Any = getattr(torch._C, "_is_tracing", None)
    log_use: Any = getattr(torch._C, "_log_api_usage_once", None)


HELPERS = _Helpers()
NATIVE_FUNCTIONAL: Any = getattr(torch._C, "_nn", None)  # What torch.nn.functional calls.

_NO_TABLE: dict[str, Any] = {}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


# A module's parameters and buffers by name, at a tenth of the cost of `Module.__getattr__`.
# Pruning, parametrisations and FSDP1 take entries out, so a missing name is read as an attribute.
PARAMETERS, BUFFERS = "_parameters", "_buffers"


def tables(module: nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    return getattr(module, PARAMETERS, _NO_TABLE), getattr(module, BUFFERS, _NO_TABLE)


_own_hooks, _global_hooks = attrgetter(*_HOOKS), attrgetter(*(f"_global{each}" for each in _HOOKS))


def has_global_hooks() -> bool:
    return any(_global_hooks(_all_modules))


def has_own_hooks(module: nn.Module) -> bool:
    return any(_own_hooks(module))


def has_hooks_for_errors(module: nn.Module) -> bool:
    """Whether it has a hook with `always_call=True`."""
    return bool(getattr(module, "_forward_hooks_always_called", has_own_hooks(module)))


def has_hooks(module: nn.Module) -> bool:
    """Whether anything would notice if the module's call were skipped. Dynamo can trace this."""
    for table in _HOOKS:
        if getattr(module, table, True) or getattr(_all_modules, "_global" + table, True):
            return True
    return callable(module.forward) and "forward" in module.__dict__  # The first sets a guard.


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this gives a shared child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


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


def stand_in(layer: nn.Module, cls: type[nn.Module]) -> nn.Module:
    """A `cls` with the layer's state."""
    new = object.__new__(cls)
    vars(new).update(layer.__getstate__())
    return new


def own_attribute(module: nn.Module, name: str) -> Any:
    """None if it has none. `getattr` would take microseconds to say so, but Dynamo sets no guard
    on a name that is missing from `vars`."""
    return getattr(module, name, None) if is_dynamo_compiling() else module.__dict__.get(name)

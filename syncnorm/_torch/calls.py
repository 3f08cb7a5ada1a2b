"""Takes over a module's call as `Module.compile` does, and leaves its class and its forward."""

import contextlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .private import private

OVERRIDE = "_syncnorm_capture"  # The attribute of a module that holds its override.
_COMPILED = "_compiled_call_impl"  # `Module.__call__` calls this unless it is None.
_MODULE_CALL = nn.Module.__call__

# None unless this thread is inside a function that the user has compiled.
_active_callback = private(
    "_C._dynamo.eval_frame.get_eval_frame_callback", lambda: False, lambda get: get() is None
)


class CallOverride:
    is_muted = False  # The module is called as if it had none.

    def intercept(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def module(self) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.intercept(self.module(), args, kwargs)


_passing: "weakref.WeakKeyDictionary[nn.Module, CallOverride]" = weakref.WeakKeyDictionary()


class _Entry:
    """Stands in a class, where torch has None, and gives None for all but the modules that have
    an override. An attribute of the instance would not learn whose call it is, and tools such as
    DataParallel copy those."""

    def __init__(self) -> None:
        self.users: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def __get__(self, module: nn.Module | None, _: type) -> CallOverride | None:
        if is_dynamo_compiling() or module is None:
            return None
        override = module.__dict__.get(OVERRIDE) or (_passing.get(module) if _passing else None)
        if override is None or override.is_muted or override.module() is not module:
            return None
        is_traced = _active_callback() is not None or nn.Module.__call__ is not _MODULE_CALL
        return None if is_traced else override

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # For a class that is pickled by value.


def override_call(block: nn.Module, override: CallOverride, lasts: bool) -> None:
    """One that `lasts` goes into copies and pickles. If torch no longer looks for a compiled call,
    the module runs as it did."""
    if lasts:
        vars(block)[OVERRIDE] = override
    else:
        _passing[block] = override
    if inspect.getattr_static(type(block), _COMPILED, False) is None:
        with contextlib.suppress(AttributeError, TypeError):  # Else Dynamo compiles it, once.
            torch._dynamo.eval_frame.skip_code(_Entry.__get__.__code__)
        setattr(type(block), _COMPILED, _Entry())
    if isinstance(entry := inspect.getattr_static(type(block), _COMPILED, None), _Entry):
        entry.users.add(block)


def override_of(block: nn.Module) -> CallOverride | None:
    return vars(block).get(OVERRIDE) or _passing.get(block)


def restore_call(block: nn.Module) -> None:
    vars(block).pop(OVERRIDE, None)
    _passing.pop(block, None)
    for cls in type(block).__mro__:
        if isinstance(entry := vars(cls).get(_COMPILED), _Entry) and block in entry.users:
            entry.users.discard(block)
            if not entry.users:
                setattr(cls, _COMPILED, None) if cls is nn.Module else delattr(cls, _COMPILED)


def is_note(name: str) -> bool:
    """Whether Python, Dynamo or this module keeps a member of that name in other classes."""
    return name.startswith(("__slotnames__", "__annotations__", "___", _COMPILED))


def is_compiled(module: nn.Module) -> bool:
    """Whether the user has given the module to torch.compile or TorchScript."""
    is_wrapper = "_orig_mod" in dict(module.named_children())
    compiles_itself = vars(module).get(_COMPILED) is not None
    return is_wrapper or compiles_itself or isinstance(module, torch.jit.ScriptModule)


def uncompiled(module: Any) -> Any:
    """What torch.compile has wrapped, or else the module itself."""
    children = getattr(module, "_modules", {})
    return children["_orig_mod"] if "_orig_mod" in children else module


def call_with_hooks(
    block: nn.Module, forward: Callable[..., Any] | None, args: Any, kwargs: Any
) -> Any:
    """The module's ordinary call, with `forward`, if given, in the place of its own."""
    if forward is None:
        return block._call_impl(*args, **kwargs)

    def once(*args: Any, **kwargs: Any) -> Any:
        withdraw()
        return forward(*args, **kwargs)

    def withdraw() -> None:
        if vars(block).get("forward") is once:
            vars(block).pop("forward", None)

    vars(block)["forward"] = once
    try:
        return block._call_impl(*args, **kwargs)
    finally:
        withdraw()

"""Refuses a block whose Python does anything that `accepted` does not list."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Set
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._torch.dynamo_watch import POLYFILLS, Place, Value
from .._torch.tracing import DEFAULT_DEVICE
from . import accepted
from .assumptions import Assumptions

_TRUSTED = "syncnorm.", POLYFILLS, DEFAULT_DEVICE
_MODULE = nn.Module.__module__
_FOR_HOOKS = set, is_compiling  # That module needs them only for hooks that run after an error.
_ATTRIBUTE_FUNCTIONS = getattr, hasattr, setattr
# Dynamo may have these call the function that they are given once, for good.
_CALLERS = sorted, min, max, iter, functools.reduce
_BLIND_TO_ORDER = len, isinstance, sorted, type, any, all, min, max


class RefusalError(Exception):
    """Why the block must run as it is written."""


class Audit:
    """Follows one capture, and notes what the graph assumes beyond Dynamo's guards."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self.refusal: str | None = None  # Dynamo may wrap or reword an error.

    def _refuse(self, place: Place, deed: str) -> NoReturn:
        where = f" in {place.function} ({place.module}, line {place.line})" if place.module else ""
        self.refusal = self.refusal or f"it {deed}{where}"
        raise RefusalError(self.refusal)

    def finish(self) -> None:
        if self.refusal is not None:
            raise RefusalError(self.refusal)

    def is_trusted(self, place: Place) -> bool:
        return place.module.startswith(_TRUSTED)

    def enter(self, function: Any) -> None:
        if inspect.isfunction(function) and not (function.__module__ or "").startswith("torch."):
            self._assumptions.add_attributes(function, "__code__", "__defaults__")

    def call(self, place: Place, callee: Value, arguments: list[Value]) -> None:
        if partial := callee.partial:
            return self.call(place, partial[0], partial[1] + arguments)
        if callee.is_interpreted:
            return None
        self._check_callable(place, callee)
        function = callee.object
        if function in _ATTRIBUTE_FUNCTIONS:
            self.attribute(place, arguments[0], arguments[1].object, function is setattr)
        elif function in (str, str.format):
            if any(issubclass(each.type, Tensor) for each in arguments):
                self._refuse(place, "turns a tensor into text")
        elif function not in _BLIND_TO_ORDER:
            for argument in arguments:
                self.iterate(place, argument)
        if (function in _CALLERS and len(arguments) > 1) or str(callee) == "list.sort":
            for each in arguments:
                if each.is_interpreted or each.partial or callable(each.object):
                    self._check_callable(place, each)
        return None

    def result(self, place: Place, callee: Value, get: Callable[[], Value]) -> None:
        if partial := callee.partial:
            return self.result(place, partial[0], get)
        is_on_numbers = not callee.is_interpreted and _is_in(accepted.ON_NUMBERS, callee.object)
        if is_on_numbers and issubclass(get().type, Tensor):
            self._refuse(place, f"gives a tensor to {callee}")
        return None

    def _check_callable(self, place: Place, callee: Value) -> None:
        if method := callee.method:
            owner, name = method
            if issubclass(owner.type, Tensor):
                return self.attribute(place, owner, name, False)
            is_known = issubclass(owner.type, (*accepted.CONTAINERS, super, set, frozenset))
            is_known |= owner.object in (object, dict) and name in ("__setattr__", "fromkeys")
        else:
            function = callee.object
            is_known = _is_in(accepted.FUNCTIONS, function) or _is_record(function)
            is_known |= place.module == _MODULE and function in _FOR_HOOKS
        if not is_known:
            self._refuse(place, f"calls {callee}")
        return None

    def attribute(self, place: Place, owner: Value, name: str, is_write: bool) -> None:
        if issubclass(owner.type, Tensor):
            if is_write or name not in accepted.OPS | accepted.TENSOR_ATTRIBUTES:
                self._refuse(place, f"{'sets' if is_write else 'uses'} Tensor.{name}")
        elif issubclass(owner.type, ModuleType):
            # Dynamo takes torch's members for granted, and that a missing one stays away.
            if owner.object.__name__.startswith("torch") or name not in vars(owner.object):
                self._assumptions.add_attributes(owner.object, name)
        else:
            self._assumptions.add_class(owner.object if owner.type is type else owner.type)

    def builtin(self, place: Place, namespace: dict[str, Any], name: str) -> None:
        if not place.module.startswith("torch."):
            self._assumptions.add_absence(namespace, name)

    def iterate(self, place: Place, value: Value) -> None:
        if issubclass(value.type, Set) and not hasattr(value.type, "mapping"):
            self._refuse(place, "depends on the order of a set")
        if issubclass(value.type, Iterator) and value.existed_before:
            self._refuse(place, "advances an iterator")

    def handler(self, place: Place) -> None:
        if place.module != _MODULE:  # That one only calls hooks, which are looked at beforehand.
            self._refuse(place, "has a `try` or a `with`, which a graph cannot keep,")

    def effect(self, place: Place) -> None:
        if place.module != _MODULE:  # Its caller is the one to name.
            self._refuse(place, "changes a Python object")


def _is_in(table: set[Any], function: Any) -> bool:
    try:
        return function in table
    except TypeError:
        return False


def _is_record(cls: Any) -> bool:
    """Dynamo makes these by interpreting their constructors."""
    if not isinstance(cls, type):
        return False
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(cls) or issubclass(cls, nn.Module)

"""Runs a forward among stand-ins for its layer, its globals and all that they lead to."""

import builtins
import copy
import functools
import inspect
import math
from collections.abc import Callable
from numbers import Real
from types import CellType, FunctionType, MemberDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._engine.norm import FLOAT_TYPES
from ..._torch.tensors import PLAIN_TYPES
from . import NotPlainError, StandIn, bytecode, inside, tensors
from .reads import MISSING, Reads, is_same
from .tensors import Node, Tape, TensorStandIn

_CONSTANTS = type(None), bool, int, float, str, torch.dtype, torch.device, torch.memory_format
_BUILTINS = """
    abs all any bool enumerate float getattr hasattr int isinstance len list max min pow range
    reversed sorted str sum tuple zip
"""
# They are given as they are. A converted layer runs its own forward under the last four's tracers.
_PURE = (
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(math.sqrt, math.prod, math.pow, torch.finfo, torch.promote_types, torch.Size),
    *(torch.jit.is_scripting, torch.jit.is_tracing),
    *(torch.compiler.is_exporting, torch.compiler.is_dynamo_compiling),
)
_PLAIN_LOOKUPS = None, nn.Module.__getattr__


def _is_constant(value: Any) -> bool:
    cls = type(value)
    if cls in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return cls in _CONSTANTS or (cls.__module__ == "numpy" and issubclass(cls, Real))


def _is_container(value: Any) -> bool:
    items = [*value.items()] if type(value) is dict else value
    return type(value) in (list, dict) and all(map(_is_constant, items))


class Run:
    """One run of a layer's function. `small` gives what stands for one of its tensors."""

    def __init__(
        self, layer: nn.Module, reads: Reads, tape: Tape, small: Callable[[Tensor], Tensor]
    ) -> None:
        self._layer, self._reads, self._tape, self._small = layer, reads, tape, small
        self._copies: list[tuple[Any, Any]] = []
        self.parameters: dict[str, Node] = {}

    def forward(self, cls: type[nn.Module], input: Node) -> Node:
        function = self.attribute(cls, "forward")
        output = function(self._stand_in(self._layer, "self"), TensorStandIn(input))
        if not all(is_same(*pair) for pair in self._copies):
            raise NotPlainError("changes a list or a dict")
        if type(output) is not TensorStandIn:
            raise NotPlainError("does not return one tensor")
        return inside(output)

    def _stand_in(self, value: Any, name: str) -> Any:
        if _is_constant(value) or any(value is each for each in _PURE):
            return value
        if _is_container(value):
            self._reads.add_contents(value, copy.copy(value))
            self._copies.append((value, copy.copy(value)))
            return self._copies[-1][1]
        if issubclass(type(value), Tensor):
            raise NotPlainError(f"reads {name}, a tensor that is not the layer's")
        return _Object(_Real(self, value, name))

    def attribute(self, owner: Any, name: str) -> Any:
        """As `getattr`, but it runs none of the owner's code unseen."""
        cls, is_class = type(owner), issubclass(type(owner), type)
        if name.startswith("__") or not isinstance(cls.__getattribute__, WrapperDescriptorType):
            raise NotPlainError(f"reads {name} from a {cls.__name__}")
        found = inspect.getattr_static(owner, name, MISSING)
        is_own = not is_class and getattr(owner, "__dict__", {}).get(name, MISSING) is found
        is_descriptor = hasattr(type(found), "__get__") and type(found) is not MemberDescriptorType
        if is_descriptor and not is_own:
            return self._member(owner, name, found)
        if found is MISSING and getattr(cls, "__getattr__", None) not in _PLAIN_LOOKUPS:
            raise NotPlainError(f"reads {name} from a {cls.__name__}")
        if found is MISSING and inspect.ismodule(owner) and "__getattr__" in vars(owner):
            raise NotPlainError(f"reads {name}, which its module loads late")
        value = getattr(owner, name, MISSING)
        if owner is self._layer:
            self._reads.add_own(name, value)
        else:
            self._reads.add_attribute(owner, name, value)
        if value is MISSING:
            raise AttributeError(name)
        if owner is self._layer and isinstance(value, Tensor):
            return self._parameter(name, value)
        return self._stand_in(value, name)

    def _member(self, owner: Any, name: str, descriptor: Any) -> Any:
        is_class = issubclass(type(owner), type)
        if type(descriptor) not in (FunctionType, staticmethod, property):
            raise NotPlainError(f"reads {name}, a {type(descriptor).__name__}")
        cls = owner if is_class else type(owner)
        self._reads.add_attribute(cls, name, getattr(cls, name))
        if owner is self._layer:
            self._reads.add_method(name)
        elif not is_class:
            self._reads.add_attribute(owner, "__class__", cls)
            self._reads.add_entry(getattr(owner, "__dict__", {}), name)
        if is_class or type(descriptor) is staticmethod:
            return self._stand_in(getattr(cls, name), name)
        return self._bound(descriptor, self._stand_in(owner, "self"), name)

    def _bound(self, member: Any, instance: Any, name: str) -> Any:
        if type(member) is property:
            return self.call(member.fget, name, instance)
        return _Object(_Real(self, member, name, (instance,)))

    def _parameter(self, name: str, tensor: Tensor) -> TensorStandIn:
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in FLOAT_TYPES:
            raise NotPlainError(f"reads {name}, a {type(tensor).__name__} of {tensor.dtype}")
        if name not in self.parameters:
            self.parameters[name] = Node(self._tape, self._small(tensor), False)
        return TensorStandIn(self.parameters[name])

    def call(self, function: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        is_function = type(function) is FunctionType or inspect.isbuiltin(function)
        if is_function and function in tensors.FUNCTIONS:
            return self._tape.record(tensors.FUNCTIONS[function], function, *args, **kwargs)
        if type(function) is not FunctionType or _is_torchs_op(function):
            raise NotPlainError(f"calls {name}")
        return self._enclosed(function, args)(*args, **kwargs)

    def _enclosed(self, function: FunctionType, args: tuple[Any, ...]) -> Callable[..., Any]:
        """The same code, with stand-ins for its globals, its closure and its defaults."""
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._reads.add_attribute(function, name, getattr(function, name))
        variables = function.__code__.co_freevars
        bytecode.check(function.__code__, variables)
        cells = dict(zip(variables, function.__closure__ or (), strict=True))
        for cell in cells.values():
            self._reads.add_attribute(cell, "cell_contents", cell.cell_contents)
        closure = {name: self._stand_in(cell.cell_contents, name) for name, cell in cells.items()}

        def look_up(name: str) -> Any:
            value = self._reads.add_entry(function.__globals__, name)
            value = self._reads.add_entry(vars(builtins), name) if value is MISSING else value
            if value is super:
                return lambda *given: self._super(*given or (closure["__class__"], args[0]))
            return self._stand_in(value, name)

        defaults = tuple(self._stand_in(each, "a default") for each in function.__defaults__ or ())
        new_cells = tuple(map(CellType, closure.values()))
        enclosed = FunctionType(function.__code__, _Globals(look_up), None, defaults, new_cells)
        enclosed.__kwdefaults__ = self._stand_in(function.__kwdefaults__, "a default")
        return enclosed

    def _super(self, cls: Any, instance: Any) -> "_Super":
        def member(name: str) -> Any:
            order = type(inside(instance).value).__mro__
            for base in order[order.index(inside(cls).value) + 1 :]:
                found = self._reads.add_entry(vars(base), name)
                if type(found) in (FunctionType, property):
                    return self._bound(found, instance, name)
                if found is not MISSING:
                    break
            raise NotPlainError(f"reads super().{name}")

        return _Super(member)


def _is_torchs_op(function: FunctionType) -> bool:
    """One that is missing from the table. The forwards of torch's layers are run like others."""
    home = function.__globals__.get("__name__", "")
    return home.startswith("torch.") and not home.startswith("torch.nn.modules.")


class _Real(NamedTuple):
    run: Run
    value: Any
    name: str
    bound: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}, a {type(self.value).__name__}"


class _Object(StandIn):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:  # type: ignore[override]
        real = inside(self)
        return real.run.attribute(real.value, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        real = inside(self)
        return real.run.call(real.value, real.name, *real.bound, *args, **kwargs)


class _Super(StandIn):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:  # type: ignore[override]
        return inside(self)(name)


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self._look_up = functools.cache(look_up)

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)

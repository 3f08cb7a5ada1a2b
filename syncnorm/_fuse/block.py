"""Gives a block its fused forward, through a subclass that is made on the fly.

The fused forward runs only while all that the trace assumed still holds. Otherwise, as after a
hook is added or a child is replaced, the block's own forward runs.
"""

import copy
import copyreg
import functools
import itertools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._batch_norm.module import SyncBatchNorm
from .._torch.modules import has_hooks
from .patterns import Place, Rewriter
from .trace import UntraceableError, trace

_Path = tuple[str, ...]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_serials = itertools.count()


class _Guards(NamedTuple):
    arguments: int
    children: tuple[tuple[_Path, tuple[str, ...], tuple[type, ...]], ...]  # Names and classes.
    absent: tuple[tuple[_Path, str], ...]
    bypassed: tuple[tuple[_Path, Any], ...]


def _child(block: Any, path: _Path) -> Any:
    for name in path:
        block = block._modules[name]
    return block


def _holds(guards: _Guards, block: nn.Module, args: tuple[Any, ...]) -> bool:
    if len(args) != guards.arguments:
        return False
    for argument in args:
        if not isinstance(argument, Tensor):
            return False
    for path, names, classes in guards.children:
        children = _child(block, path)._modules
        if tuple(children) != names:
            return False
        for child, cls in zip(children.values(), classes, strict=True):
            if not isinstance(child, cls):
                return False
    for path, name in guards.absent:
        if getattr(_child(block, path), name, True) is not None:
            return False
    for path, cls in guards.bypassed:
        module = _child(block, path)
        if (
            type(module) is not cls
            or has_hooks(module)
            or (cls is SyncBatchNorm and module.inplace)
        ):
            return False
    return True


def _original(cls: type) -> Any:
    return vars(cls).get("_unfused_class", cls)


class _Code:
    """A generated forward. Equal sources are one, so that like blocks share one class."""

    def __init__(self, source: str, names: dict[str, Any]) -> None:
        self.source, self.names = source, names

    def __hash__(self) -> int:
        return hash(self.source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and (self.source, self.names) == (other.source, other.names)

    def function(self) -> Callable[..., Any]:
        # Dynamo finds a function's globals by importing the module that they name.
        module = ModuleType(f"{__name__}_generated_{next(_serials)}")
        vars(module).update(self.names)
        exec(compile(self.source, "<fused forward>", "exec"), vars(module))
        sys.modules[module.__name__] = module
        return module.forward


@functools.cache
def _fused_class(cls: Any, code: _Code, guards: _Guards) -> type:
    fused, unfused = code.function(), cls.forward

    @functools.wraps(unfused)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and _holds(guards, self, args):
            return fused(self, *args)
        return unfused(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # No generated code is stored: the block is fused anew, from its class as it is then.
        state = self.__getstate__()
        return copyreg._reconstructor, (cls, object, None), state, None, None, restore  # type: ignore[attr-defined]

    def shallow_copy(self: nn.Module) -> nn.Module:
        twin = cls.__new__(cls)
        restore(twin, self.__getstate__())
        return twin

    def deep_copy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    members: dict[str, Any] = {"forward": forward, "__reduce_ex__": reduce, "_unfused_class": cls}
    members |= {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    for name, method in (("__copy__", shallow_copy), ("__deepcopy__", deep_copy)):
        members[name] = getattr(cls, name, method)
    return type(cls)(cls.__name__, (cls,), members)


def restore(block: nn.Module, state: dict[str, Any]) -> None:
    """Pickles of fused models name this function, so it must stay importable from here."""
    block.__setstate__(state)
    fuse_block(block)


def _own_norms(block: nn.Module) -> list[nn.Module]:
    """The norms that this block's forward would call itself."""
    norms: list[nn.Module] = []
    for child in block.children():
        if isinstance(child, _CONTAINERS) and type(child).forward is nn.Module.forward:
            norms += _own_norms(child)
        elif type(child) is SyncBatchNorm:
            norms.append(child)
    return norms


def _split(path: str) -> _Path:
    return tuple(path.split(".")) if path else ()


def fuse_block(block: nn.Module) -> list[Place]:
    unfuse_block(block)
    norms = _own_norms(block)
    if not norms or type(block).forward is nn.Module.forward:
        return []
    try:
        if "forward" in vars(block) or hasattr(block, "parametrizations"):
            raise UntraceableError("its forward or its class has been replaced")
        traced = trace(block)
    except UntraceableError as reason:
        return [Place(norm, False, f"in {type(block).__name__}, {reason}") for norm in norms]

    rewriter = Rewriter(block, traced.graph)
    places = rewriter.rewrite()
    if any(place.is_fused for place in places):
        parents = {path: block.get_submodule(path)._modules for path in sorted(traced.parents)}
        guards = _Guards(
            traced.arguments,
            tuple(
                (
                    _split(path),
                    tuple(children),
                    tuple(_original(type(c)) for c in children.values()),
                )
                for path, children in parents.items()
            ),
            tuple((_split(path), name) for path, name in sorted(traced.absent)),
            tuple((_split(p), type(block.get_submodule(p))) for p in sorted(rewriter.bypassed)),
        )
        python = traced.graph.python_code(root_module="self")
        cls: Any = type(block)
        block.__class__ = _fused_class(cls, _Code(python.src, python.globals), guards)
    return places


def unfuse_block(block: nn.Module) -> None:
    if (cls := _original(type(block))) is not type(block):
        block.__class__ = cls

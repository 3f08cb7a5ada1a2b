"""Turns one block's forward into an fx graph, or says why that would not be faithful.

The block's children stay calls. torch.fx alone would freeze whatever Python state the forward
reads, and turn `+=` into `+`; this tracer refuses the first and keeps the second.
"""

import inspect
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest import mock

from torch import Tensor, fx, nn

from .purity import impurity, is_torch_code

IN_PLACE_OPERATORS = tuple(
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
)


class UntraceableError(BaseException):
    """Not an Exception, so that the traced code does not catch it."""


@dataclass
class Trace:
    graph: fx.Graph
    arguments: int  # The graph stands for a call with this many positional tensors.
    # What else it assumes: that these modules keep their children, and these attributes stay None.
    parents: set[str] = field(default_factory=lambda: {""})
    absent: set[tuple[str, str]] = field(default_factory=set)


class _Proxy(fx.Proxy):
    pass


def _recorder(operation: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda self, *rest: self.tracer.create_proxy(
        "call_function", operation, (self, *rest), {}
    )


for _operation in (*IN_PLACE_OPERATORS, operator.setitem):
    setattr(_Proxy, f"__{_operation.__name__}__", _recorder(_operation))


def _is_users(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__") or ""
    return not is_torch_code(name) and not name.startswith(__name__.rpartition(".")[0])


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, block: nn.Module, result: Trace) -> None:
        super().__init__(result.graph)
        self.result = result
        self.paths = {id(module): path for path, module in block.named_modules()}
        self.users_frames: set[FrameType] = set()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, (Tensor, nn.Module)):
            raise UntraceableError("its forward uses a tensor or module as a constant")
        return super().create_arg(a)

    def path_of(self, module: nn.Module) -> str:
        if id(module) not in self.paths:
            raise UntraceableError("its forward uses a module that is not its child")
        path = self.paths[id(module)]
        parts = path.split(".")
        self.result.parents.update(".".join(parts[:end]) for end in range(len(parts)))
        return path

    def read(self, module: nn.Module, name: str, value: Any) -> Any:
        """What the traced code gets for an attribute of a module."""
        path = self.path_of(module)
        if isinstance(value, nn.Module) or inspect.ismethod(value):
            return value
        if value is None:
            self.result.absent.add((path, name))
            return None
        if isinstance(value, Tensor):
            return self.create_proxy("get_attr", f"{path}.{name}".lstrip("."), (), {})
        owner = f"self.{path}" if path else "self"
        raise UntraceableError(f"its forward reads {owner}.{name}, which tracing would freeze")

    def watch_calls(self, frame: FrameType, event: str, _: Any) -> None:
        """Checks each function that the forward reaches without going through torch."""
        caller = frame.f_back
        if event != "call" or caller is None:
            return
        if caller not in self.users_frames and caller.f_code is not _run.__code__:
            return
        if _is_users(frame):
            self.users_frames.add(frame)
            if reason := impurity(frame):
                raise UntraceableError(reason)
        elif isinstance(container := frame.f_locals.get("self"), nn.Module):
            is_call = frame.f_globals is globals()
            if not is_call:  # Such as iterating over a ModuleList.
                self.result.parents.add(self.path_of(container))


def _run(forward: Callable[..., Any], *arguments: Any) -> Any:
    return forward(*arguments)


def trace(block: nn.Module) -> Trace:
    """Optional arguments take their defaults."""
    forward = type(block).forward
    required = [
        parameter
        for parameter in list(inspect.signature(forward).parameters.values())[1:]
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    result = Trace(fx.Graph(), len(required))
    tracer = _Tracer(block, result)
    inputs = [tracer.create_proxy("placeholder", f"input{i}", (), {}) for i in range(len(required))]

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", tracer.path_of(module), args, kwargs)

    def watched(lookup: Callable[[Any, str], Any]) -> Callable[[nn.Module, str], Any]:
        def read(module: nn.Module, name: str) -> Any:
            value = lookup(module, name)
            return (
                tracer.read(module, name, value)
                if sys._getframe(1) in tracer.users_frames
                else value
            )

        return read

    profiler = sys.gettrace()
    with mock.patch.multiple(
        nn.Module,
        create=True,
        __call__=call,
        __getattr__=watched(nn.Module.__getattr__),
        __getattribute__=watched(object.__getattribute__),
    ):
        sys.settrace(tracer.watch_calls)
        try:
            output = _run(forward, block, *inputs)
        except Exception as error:
            raise UntraceableError(f"its forward cannot be traced: {error}") from error
        finally:
            sys.settrace(profiler)

    leaves: list[Any] = list(output) if type(output) in (tuple, list) else [output]
    if not all(isinstance(leaf, fx.Proxy) or leaf is None for leaf in leaves):
        raise UntraceableError("its forward returns something other than tensors")
    result.graph.output(tracer.create_arg(output))
    return result

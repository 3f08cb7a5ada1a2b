"""The programs of one plan, each made when first needed, and run by the quicker interpreter."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .._native import loader
from . import interpreter
from .emit import Builder, Template
from .ops import Driver, Guards, Program

# `emit(builder, driver, kind, *flags)` adds the ops, and returns the slots of the results.
Emit = Callable[..., Sequence[Any]]


class Node(NamedTuple):
    """How a forward program and its backward ones make a node of autograd's graph.

    Forward's results are the outputs, the saved tensors and one tensor that no hook may see.
    Backward's arguments are the outputs' gradients and those same tensors, and its first results
    the gradients of the inputs.
    """

    name: str
    inputs: int  # So many of forward's first arguments can get a gradient,
    differentiable: int  # and so many of its first results,
    outputs: int  # of these.
    # Given the plan, which inputs need a gradient and which outputs have one: the emitter, its
    # flags and its guards. None leaves such calls to the fallback.
    backward: Callable[..., tuple[Emit, tuple[Any, ...], Guards] | None]
    # For all that fails a guard. It takes the plan, the exchange, the identity, the needs, and
    # backward's arguments.
    fallback: Callable[..., Sequence[Any]]


@functools.lru_cache(1024)
def _template(emit: Emit, driver: Driver, kind: Hashable, flags: tuple[Any, ...]) -> Template:
    builder = Builder()
    return builder.template(emit(builder, driver, kind, *flags))


@functools.cache
def _native_driver(native: Any, driver: Driver) -> Any:
    return native.Driver(driver, driver.device, *driver.functions())


class Runner:
    """`kind` is all that the programs depend on but `sizes`."""

    __slots__ = "_driver", "_kind", "_programs", "_sizes"

    def __init__(self, driver: Driver, kind: Hashable, sizes: Any) -> None:
        self._driver, self._kind, self._sizes = driver, kind, sizes
        self._programs: dict[Any, Any] = {}

    def _program(self, emit: Emit, flags: tuple[Any, ...]) -> Program:
        """All its kernels are loaded now, as the time to compile one must not look like a stall."""
        return _template(emit, self._driver, self._kind, flags).program(self._sizes)

    def _in_native(self, native: Any, emit: Emit, flags: tuple[Any, ...], guards: Guards) -> Any:
        driver = _native_driver(native, self._driver)
        return native.Program(driver, self._program(emit, flags), guards)

    def run(
        self,
        emit: Emit,
        flags: tuple[Any, ...],
        tensors: Sequence[Any],
        exchange: Any = None,
        identity: int = 0,
    ) -> Sequence[Any]:
        native = loader.interpreter()
        program: Any = self._programs.get((emit, flags, native))
        if program is None:
            if native is None:
                program = interpreter.load(self._program(emit, flags))
            else:
                program = self._in_native(native, emit, flags, Guards(())).runner()
            self._programs[emit, flags, native] = program
        if native is None:
            return interpreter.run(program, self._driver, tensors, exchange, identity)
        return program(tuple(tensors), exchange, identity)

    def guarded(self, emit: Emit, flags: tuple[Any, ...], guards: Guards) -> Any:
        """`run` without its first two arguments, for tensors that have not passed the gate. If a
        guard fails, it gives None, and nothing has happened. It needs the C++ interpreter."""
        return self._in_native(loader.interpreter(), emit, flags, guards).guarded_runner()

    def function(self, node: Node, emit: Emit, flags: tuple[Any, ...], guards: Guards) -> Any:
        """`function(plan, tensors, exchange, identity)` gives the outputs, in autograd's graph. If
        a guard fails, it gives None, and nothing has happened. It needs the C++ interpreter."""
        native = loader.interpreter()

        def backward(plan: Any, needs: tuple[bool, ...], given: tuple[bool, ...]) -> Any:
            found = node.backward(plan, needs, given)
            return found and self._in_native(native, *found)

        forward = self._in_native(native, emit, flags, guards)
        return forward.function(node._replace(backward=backward))

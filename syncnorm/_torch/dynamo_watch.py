"""Watches Dynamo interpret a block's Python, and reports it in terms that are not Dynamo's.

The graph shows only the ops on tensors. All else that the Python does is folded into constants,
replayed or dropped, and can be seen only here. The watch is put on the objects of one
compilation. What it cannot make out is reported as unknown, and so refused.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

POLYFILLS = "torch._dynamo."  # Its own versions of builtins are in Python, below this module.
# Dynamo runs these by interpreting their Python, where the watch sees each step. Its subclasses of
# them do something else.
_INTERPRETED = {
    "UserFunctionVariable", "UserMethodVariable", "NestedUserFunctionVariable",
    "LocalGeneratorFunctionVariable", "UnspecializedNNModuleVariable",
    "UnspecializedBuiltinNNModuleVariable", "FSDPManagedNNModuleVariable",
}  # fmt: skip
_ATTRIBUTE_STEPS = "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"
_ITERATING_STEPS = "GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"
_HANDLER_START = "PUSH_EXC_INFO"


class Place(NamedTuple):
    module: str
    function: str
    line: int


class Value:
    """An object that the block's Python handles. Looking at it may add a guard."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable.realize()

    @property
    def type(self) -> type:
        """`object` if it is not known."""
        if type(self._variable).__name__ == "SuperVariable":  # Older versions do not say.
            return super
        try:
            return self._variable.python_type()
        except NotImplementedError:
            return object

    @property
    def object(self) -> Any:
        """The very object, or None if it exists only in the trace."""
        variable = self._variable
        if getattr(vars(variable).get("fn"), "__name__", "") == "_dataclasses_fields_lambda":
            return dataclasses.fields
        return variable.as_python_constant() if variable.is_python_constant() else None

    @property
    def existed_before(self) -> bool:
        return self._variable.source is not None

    @property
    def is_interpreted(self) -> bool:
        variable = self._variable
        name = type(variable).__name__
        if name == "UserDefinedObjectVariable":
            return inspect.isfunction(inspect.getattr_static(self.type, "__call__", None))
        return name in _INTERPRETED and not getattr(variable, "is_constant", False)

    @property
    def method(self) -> "tuple[Value, str] | None":
        """The object and the name, for a method that is not written in Python."""
        fields = vars(self._variable)
        descriptor = getattr(fields.get("descriptor"), "__name__", None)
        name = fields.get("name") or fields.get("method_name") or descriptor
        return (Value(fields["obj"]), name) if "obj" in fields and name else None

    @property
    def partial(self) -> "tuple[Value, list[Value]] | None":
        variable = self._variable
        if type(variable).__name__ != "FunctoolsPartialVariable":
            return None
        return Value(variable.func), [*map(Value, (*variable.args, *variable.keywords.values()))]

    def __str__(self) -> str:
        if method := self.method:
            return f"{method[0].type.__name__}.{method[1]}"
        fields = vars(self._variable)
        known = fields.get("value") or fields.get("wrapper_obj") or fields.get("fn") or self.object
        name = getattr(known, "__qualname__", None)
        return (
            f"a {self.type.__name__}"
            if name is None
            else name.removeprefix("_VariableFunctionsClass.")
        )


class Observer(Protocol):
    """Each method may raise, which ends the capture before the step is taken."""

    def is_trusted(self, place: Place) -> bool:
        """Whether the steps of this function need no look."""

    def enter(self, function: Any) -> None:
        """A function, if it existed before the call."""

    def call(self, place: Place, callee: Value, arguments: list[Value]) -> None: ...

    def result(self, place: Place, callee: Value, get: Callable[[], Value]) -> None: ...

    def attribute(self, place: Place, owner: Value, name: str, is_write: bool) -> None: ...

    def builtin(self, place: Place, namespace: dict[str, Any], name: str) -> None:
        """A name that is missing from these globals."""

    def iterate(self, place: Place, value: Value) -> None: ...

    def handler(self, place: Place) -> None:
        """An op stands inside a `try` or a `with`, or an error has been caught."""

    def effect(self, place: Place) -> None:
        """An object that existed before the call has been changed."""

    def finish(self) -> None: ...


class Watch:
    def __init__(self, root: Any, observer: Observer) -> None:
        self._observer, self._recorder = observer, root.output
        self._frames_seen = 0
        push = self._recorder.push_tx

        def push_and_watch(frame: Any) -> None:
            if "step" not in vars(frame):  # A generator is pushed each time that it resumes.
                self._watch(frame)
            push(frame)

        self._recorder.push_tx = push_and_watch
        root.call_function = self._watching_calls(root)

    def finish(self) -> None:
        if not self._frames_seen:
            raise NotImplementedError("this version of Dynamo cannot be watched")
        self._look_for_effects(Place("", "forward", 0))
        self._observer.finish()

    def _watch(self, frame: Any) -> None:
        self._frames_seen += 1
        if not self._observer.is_trusted(_place(frame)):
            self._observer.enter(getattr(getattr(frame, "funcvar", None), "fn", None))
            frame.call_function = self._watching_calls(frame)
            frame.step = self._watching_steps(frame)

    def _watching_calls(self, frame: Any) -> Callable[..., Any]:
        call = frame.call_function

        def watched(callee: Any, args: Any, kwargs: Any) -> None:
            if type(callee.realize()).__name__ == "ComptimeVariable" and frame.parent is None:
                return call(callee, args, kwargs)
            place, arguments = _place(frame), [*map(Value, (*args, *kwargs.values()))]
            self._observer.call(place, Value(callee), arguments)
            call(callee, args, kwargs)
            self._observer.result(place, Value(callee), lambda: Value(frame.stack[-1]))

        return watched

    def _watching_steps(self, frame: Any) -> Callable[[], bool]:
        step, observer = frame.step, self._observer

        def watched() -> bool:
            if frame.instruction_pointer is None:
                return step()
            instruction = frame.instructions[frame.instruction_pointer]
            name = instruction.opname
            if name in _ATTRIBUTE_STEPS:
                owner = Value(frame.stack[-1])
                observer.attribute(_place(frame), owner, instruction.argval, "LOAD" not in name)
            elif name == "LOAD_GLOBAL" and instruction.argval not in frame.f_globals:
                observer.builtin(_place(frame), frame.f_globals, instruction.argval)
            elif name in _ITERATING_STEPS:
                observer.iterate(_place(frame), Value(frame.stack[-1]))
            elif name == _HANDLER_START:
                observer.handler(_place(frame))
            is_handled = _has_handler(frame, instruction)
            last = self._last_op() if is_handled else None
            goes_on = step()
            if is_handled and self._last_op() is not last:
                observer.handler(_place(frame))
            if name.startswith("RETURN"):
                self._look_for_effects(_place(frame))
            return goes_on

        return watched

    def _last_op(self) -> Any:
        node = next(iter(reversed(self._recorder.graph.nodes)), None)
        return node if node is not None and node.op != "placeholder" else None

    def _look_for_effects(self, place: Place) -> None:
        effects = self._recorder.side_effects
        changed = [*effects._get_modified_vars(), *effects.store_attr_mutations]
        if any(not type(each.mutation_type).__name__.endswith("New") for each in changed):
            self._observer.effect(place)


def _place(frame: Any) -> Place:
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name)
    return Place(frame.f_globals.get("__name__", ""), name, frame.lineno)


def _has_handler(frame: Any, instruction: Any) -> bool:
    """Generators and comprehensions have handlers too, which only clean up."""
    if frame.block_stack:
        return True
    while (entry := getattr(instruction, "exn_tab_entry", None)) is not None:
        instruction = entry.target
        if instruction.opname == _HANDLER_START:
            return True
    return False

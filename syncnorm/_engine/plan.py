"""A plan is all that is decided once for the calls of one spec. One cache holds every plan.

The exchange is each call's own, so that no cached plan keeps a process group alive.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .._cuda.driver import driver_of
from .._distributed.exchange import BACKWARD, FORWARD
from . import interpreter
from .gate import Gate, fingerprint, gap_in
from .native import loader
from .norm import DRAW_SEED, SEEDS, Call, Direction, Norm, Spec, Step
from .program import AllReduce, Builder, CallPython, Program, Sized, form_of

MOST_ENTRIES = 16384  # Against planning again. A ResNet-50 takes about 40 for each size of image.
_MOST_ALIKE = 16  # Under one key: they differ in strides, types or what is frozen.
LAST = -1

# By a spec, by a call's fingerprint, or by that less its sizes. Each entry lists the latest first.
cache: OrderedDict[Hashable, tuple[Any, ...]] = OrderedDict()


def remember(key: Any, found: Any, most: int = _MOST_ALIKE) -> None:
    if key[0] is None:  # The call has no fingerprint.
        return
    cache[key] = found, *[other for other in cache.get(key, ()) if other is not found][: most - 1]
    while len(cache) > MOST_ENTRIES:
        cache.popitem(last=False)


def key_of(norm: Norm, tensors: tuple[Any, ...], label: Hashable) -> tuple[Any, ...]:
    """`label` holds the call's constants. C++ reads the tensors at a fifth of Python's cost."""
    native = loader.process.module
    return (native.fingerprint if native else fingerprint)(tensors), norm, label


class Work(NamedTuple):
    """Which of a plan's programs: forward, or backward for those gradients."""

    needs: tuple[bool, ...] | None = None
    given: tuple[bool, ...] = ()
    step: int | None = None  # For a custom op: this one alone, by its index or as `LAST`.
    gaps: tuple[int, ...] = ()  # Of those gradients, if any is a slice: see `Norm.reads_slice`.


def argument_names(norm: Norm, is_forward: bool) -> tuple[str, ...]:
    gradients = (f"grad_{name}" for name in norm.outputs[: norm.differentiable])
    return norm.Inputs._fields if is_forward else (*gradients, *norm.saved, norm.kept)


def made_names(norm: Norm, is_forward: bool) -> tuple[str, ...]:
    """All that a direction may make, and last the one that it carries from step to step."""
    inputs = norm.Inputs._fields
    if is_forward:
        return *dict.fromkeys(n for n in norm.outputs + norm.saved if n not in inputs), norm.kept
    return *(f"grad_{name}" for name in (norm.outputs[0], *inputs[: norm.trainable])), "sums"


def direction_of(kind: Spec, work: Work) -> Direction:
    """With None for each result that is neither given nor made."""
    norm, is_forward = kind.norm, work.needs is None
    steps, results, changes = (
        norm.forward(kind) if work.needs is None else norm.backward(kind, work.needs, work.given)
    )
    names = argument_names(norm, is_forward)
    exist = {*(compress(names, kind.types) if is_forward else names)}
    exist.update(*(step.makes for step in steps))
    return Direction(steps, [name if name in exist else None for name in results], changes)


def outline(kind: Spec, work: Work) -> tuple[dict[str, bool], Direction]:
    """A program's arguments, each with whether it is present, and what it does. In a custom op it
    also takes what earlier steps carry over, and gives all that it makes."""
    norm, is_forward, direction = kind.norm, work.needs is None, direction_of(kind, work)
    if is_forward:
        present = [dtype is not None for dtype in kind.types]
    else:
        saved = direction_of(kind, Work()).results[len(norm.outputs) :]
        present = [True, *work.given[1:], *(name is not None for name in saved)]
    arguments = dict(zip(argument_names(norm, is_forward), present, strict=True))
    if not kind.in_op:
        return arguments, direction
    *_, carried = names = made_names(norm, is_forward)
    steps = direction.steps if work.step is None else [direction.steps[work.step]]
    made = {name for step in steps for name in step.makes}
    made |= {carried} if work.step == LAST and is_forward and norm.marks else set()
    results = [name if name in made else None for name in names]
    return arguments | {carried: bool(work.step)}, Direction(steps, results, direction.changes)


class _Cpu:
    """All that the Python interpreter needs of a driver."""

    index, stream = -1, int

    def empty(self, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


CPU = _Cpu()


def driver_for(device: torch.device) -> Any:
    return CPU if device.type == "cpu" else driver_of(device.index)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return nullcontext() if is_current else torch.cuda.device(device)


def _build(kind: Spec, work: Work, driver: Any, is_aligned: bool) -> Builder:
    """Allocates what each step makes, has the norm add the step, and adds the all-reduces."""
    builder, is_forward = Builder(kind, driver, work, is_aligned), work.needs is None
    (arguments, direction), names = outline(kind, work), made_names(kind.norm, is_forward)
    slots: dict[Any, Any] = dict.fromkeys(names)
    for name, is_present in arguments.items():
        slot = builder.slot()
        slots[name] = slot if is_present else None
    for step in direction.steps:
        made: dict[str, Any] = dict.fromkeys(names)
        for name in step.makes:
            made[name] = builder.alloc(form_of(name))
        if step is DRAW_SEED:
            builder.call_python(lambda _, seed: seed.random_(SEEDS), made["seed"])
        elif driver is CPU:
            _call_on_cpu(builder, step, {**slots}, made)
        else:
            emit = getattr(kind.norm.cuda, step.name)
            emit(builder, SimpleNamespace(**slots), SimpleNamespace(**made))
        slots |= {name: made[name] for name in step.makes}
        if step.is_summed and builder.is_whole:
            builder.add(AllReduce(slots[names[-1]].number, FORWARD if is_forward else BACKWARD))
    builder.results = tuple(name and slots[name].number for name in direction.results)  # type: ignore[misc]
    return builder


def _call_on_cpu(builder: Builder, step: Step, *sets: dict[str, Any]) -> None:
    function = getattr(builder.kind.norm.cpu, step.name)
    numbers = tuple(slot.number for each in sets for slot in each.values() if slot)

    def run(spec: Spec, identity: int, *tensors: Any) -> None:
        rest = iter(tensors)
        named = ({name: slot and next(rest) for name, slot in each.items()} for each in sets)
        function(Call(spec, identity, builder.is_whole), *(SimpleNamespace(**n) for n in named))

    builder.makers.append(lambda sized: CallPython(functools.partial(run, sized.spec), numbers))


@functools.cache
def _native_driver(native: Any, driver: Any) -> Any:
    return native.Driver(driver, driver.device, *driver.functions())


class _Template:
    """What the parts of one kind of call have in common, whatever their sizes."""

    def __init__(self, kind: Spec, work: Work, driver: Any) -> None:
        arguments, self.direction = outline(kind, work)
        self.names = [*arguments]
        self.forms = [is_present and form_of(name) for name, is_present in arguments.items()]
        self.vectors = [i for i, name in enumerate(arguments) if name in kind.norm.vectors]
        self.builder = functools.cache(functools.partial(_build, kind, work, driver))


_template = functools.lru_cache(1024)(_Template)


class Part:
    """One program of a plan, with the gate for its arguments. Each is made when first needed."""

    def __init__(self, plan: "Plan", work: Work) -> None:
        self._sized, self._driver, self._native = plan.sized, plan.driver, plan.native
        self._kind, self._work = plan.kind, work
        self._template = template = _template(plan.kind, work, plan.driver)
        self.direction = template.direction
        self._forms = [form(plan.sized) if form else None for form in template.forms]
        for index, gap in enumerate(work.gaps):
            if gap and (form := self._forms[index]):
                self._forms[index] = form.with_gap(plan.kind.norm.width_dim, gap)

    def _program(self, is_aligned: bool) -> Program:
        """All its kernels are loaded now, as the time to compile one must not look like a stall."""
        with on_device(self._kind.device):
            return self._template.builder(is_aligned).program(self._sized)

    def in_native(self, is_aligned: bool = True) -> Any:
        """It has a gate of its own, for a caller that asks."""
        driver = _native_driver(self._native, self._driver)
        guards = self._forms, self._template.vectors
        return self._native.Program(driver, self._program(is_aligned), guards)

    def _runner(self, is_aligned: bool) -> Callable[..., Any]:
        if self._native:
            return self.in_native(is_aligned).runner()
        loaded = interpreter.load(self._program(is_aligned))
        return functools.partial(interpreter.run, loaded, self._driver)

    @functools.cached_property
    def gate(self) -> Gate:
        kind, is_backward = self._kind, self._work.needs is not None
        if is_backward or kind.in_op:
            return Gate(kind.device, self._template.names, self._forms, is_backward)

        def suits(inputs: Sequence[Any]) -> bool:
            others = (each for each in inputs[kind.norm.trainable :] if each is not None)
            is_alike = kind.norm.needs_backward(inputs) == kind.for_backward
            return is_alike and not any(each.requires_grad for each in others)

        return Gate(kind.device, self._template.names, self._forms, False, suits)

    @functools.cached_property
    def run(self) -> Callable[[Sequence[Any], Any, int], Sequence[Any]]:
        """`run(tensors, exchange, identity)`, for tensors that have passed the gate."""
        if not (vectors := self._template.vectors):
            return self._runner(True)
        # Weakly, or a plan that leaves the cache would keep its memory until the collector runs.
        runner = functools.cache(functools.partial(Part._runner, weakref.proxy(self)))

        def run(tensors: Sequence[Any], exchange: Any, identity: int) -> Sequence[Any]:
            odd = [i for i in vectors if tensors[i] is not None and tensors[i].data_ptr() % 16]
            return runner(not odd)(tensors, exchange, identity)

        return run

    @functools.cached_property
    def try_run(self) -> Callable[[Sequence[Any], Any, int], Sequence[Any] | None]:
        """The same for any tensors. Unless they pass the gate, it does nothing and gives None."""
        if self._native:
            return self.in_native().guarded_runner()
        passes, run = self.gate.passes, self.run
        return lambda tensors, *ranks: run(tensors, *ranks) if passes(tensors) else None

    def write_back(self, given: Sequence[Any], admitted: Sequence[Any]) -> None:
        """Gives the inputs that a program has updated their values, if the gate had to copy."""
        for index in map(self._template.names.index, self.direction.changes):
            if admitted[index] is not None and admitted[index] is not given[index]:
                given[index].data.copy_(admitted[index])


class Plan:
    def __init__(self, spec: Spec, driver: Any, native: Any) -> None:
        norm = spec.norm
        self.spec, self.driver, self.device, self.native = spec, driver, driver.index, native
        self.kind = Spec(*spec[:-2], spec.shape[-1:] if norm.compiles_width else (), ())
        sizes = None if driver is CPU else norm.cuda.sizes(spec, driver.gpu)
        self.sized = Sized(spec, norm.forms(spec), sizes)
        self.parts: dict[Any, Part] = {}  # By `Work`, or a plain tuple of all its fields.
        self.enter: Any = None  # `autograd.connect` sets it.

    def part(self, *fields: Any) -> Part:
        work = Work(*fields)
        return self.parts.get(work) or self.parts.setdefault(work, Part(self, work))

    def part_for(self, needs: Any, given: Any, step: int | None, tensors: Sequence[Any]) -> Part:
        """For these arguments. If it can, it reads the gradients among them where they are."""
        norm, gaps = self.spec.norm, []
        for name, gradient in zip(norm.outputs, tensors[: len(given)], strict=False):
            gap = gap_in(gradient, self.sized.forms[name], norm.width_dim)
            gaps.append(gap if gap and norm.reads_slice(self.spec, gap) else 0)
        return self.part(needs, given, step, (*gaps,) if any(gaps) else ())


def plan_of(spec: Spec) -> Plan:
    """A plan stays with one interpreter. Once the C++ one has been built, new plans take over."""
    driver = driver_for(spec.device)
    key = spec, native = spec, None if driver is CPU else loader.process.get()
    if (found := cache.get(key)) is None:
        remember(key, *(found := (Plan(spec, driver, native),)))
    return found[0]

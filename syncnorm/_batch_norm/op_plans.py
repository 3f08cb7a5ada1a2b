"""The eager plans inside the custom ops, and the ops that take a whole direction.

A group is given by its name in the graph.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from .._backend import on_device_of
from .._exchange import groups
from .._exchange.choice import exchange_of, known_exchange
from .._exchange.names import identify, name_by_weight
from .._native import loader
from .._plan_cache import PlanCache, Shortcuts
from .._program.ops import Guards
from . import programs
from .call import Inputs, Needs, Options, Saved, Spec
from .plan import EagerPlan, ProgramPlan, prepare, write_back

_plans: PlanCache[EagerPlan] = PlanCache()
_backward_plans: PlanCache[EagerPlan] = PlanCache()
_shortcuts: Shortcuts[tuple[Any, int]] = Shortcuts()  # A guarded program, and its device.


def admit(inputs: Inputs, options: Options, for_backward: bool) -> tuple[EagerPlan, Inputs]:
    for plan in _plans.alike(inputs, (options, for_backward)):
        if plan.gate.knows(inputs):
            return plan, inputs
    plan = prepare(Spec.of(inputs, options, for_backward, in_op=True))
    inputs = Inputs(*plan.gate.admit(inputs))
    _plans.add(inputs, (options, for_backward), plan)
    return plan, inputs


def admit_backward(
    tensors: tuple[Any, ...], options: Options, gives_g: bool
) -> tuple[EagerPlan, Tensor, Saved, Tensor]:
    """`tensors` are the gradient, those of `Saved`, and the statistics."""
    gated, saved, key = tensors[:-1], Saved(*tensors[1:-1]), (options, gives_g)
    for plan in _backward_plans.alike(gated, key):
        if plan.backward_gate.knows(gated):
            return plan, tensors[0], saved, tensors[-1]
    values = saved.values
    like = Inputs(values, saved.weight, saved.bias, values if gives_g else None, saved.mask)
    plan = prepare(Spec.of(like, options, for_backward=True, in_op=True))
    gradient, saved = plan.admit_backward(tensors[0], saved)
    _backward_plans.add((gradient, *saved), key, plan)
    return plan, gradient, saved, tensors[-1]


def _run_known(
    tensors: tuple[Any, ...], key: Hashable, group: str | None, name: str | None, identity: int
) -> Sequence[Any] | None:
    if (known := _shortcuts.get(tensors, key)) is None:
        return None
    run, device = known
    exchange = None if group is None else known_exchange(groups.named(group), device, name)
    return run(tensors, exchange, identity) if exchange or group is None else None


def _lacks_shortcut(plan: EagerPlan, tensors: tuple[Any, ...], key: Hashable) -> bool:
    is_native = type(plan) is ProgramPlan and loader.interpreter() is not None
    return is_native and _shortcuts.get(tensors, key) is None


def forward(
    given: Inputs, options: Options, for_backward: bool, group: str | None
) -> Sequence[Any]:
    name = None if group is None else name_by_weight(given.weight)
    key, identity = (options, for_backward), 0 if group is None else identify(name, given.own)
    if results := _run_known(given, key, group, name, identity):
        return results
    with on_device_of(given.input):
        plan: Any
        plan, inputs = admit(given, options, for_backward)
        exchange = None if group is None else exchange_of(groups.named(group), plan.device, name)
        results = plan.forward(inputs, exchange, identity)
        if _lacks_shortcut(plan, inputs, key):
            run = plan.runner.guarded(programs.forward, (), Guards(plan.forms()))
            _shortcuts.add(inputs, key, (run, plan.device))
    if options.training and inputs is not given:
        write_back(given, inputs)
    return results


def backward(
    tensors: tuple[Any, ...],
    options: Options,
    gives_g: bool,
    needs: Needs,
    group: str,
    identity: int,
) -> tuple[Tensor, Sequence[Any]]:
    """Returns the gradient that was read, and the results."""
    key = options, gives_g, needs
    if results := _run_known(tensors, key, group, None, identity):
        return tensors[0], results
    with on_device_of(tensors[0]):
        plan: Any
        plan, gradient, saved, statistics = admit_backward(tensors, options, gives_g)
        exchange = exchange_of(groups.named(group), plan.device)
        results = plan.backward(gradient, saved, statistics, needs, exchange, identity)
        if _lacks_shortcut(plan, admitted := (gradient, *saved, statistics), key):
            run = plan.runner.guarded(programs.backward, (needs,), Guards(plan.backward_forms()))
            _shortcuts.add(admitted, key, (run, plan.device))
    return gradient, results

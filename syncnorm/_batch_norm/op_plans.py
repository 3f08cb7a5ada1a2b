"""The eager plans inside the custom ops, and the ops that take a whole direction.

A group is given by its name in the graph.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from .._backend import on_device_of
from .._distributed import groups
from .._distributed.binding import identify, name_by_tensor
from .._distributed.exchange import Exchange
from .._distributed.mismatch import is_backward_needed
from .._distributed.routing import begin, exchange_of, known_exchange
from .._native import loader
from .._plan_cache import PlanCache, Shortcuts
from .._program.ops import Guards
from . import programs
from .call import Inputs, Needs, Options, Saved, Spec
from .plan import EagerPlan, ProgramPlan, prepare, write_back

# A graph's forward has these `flags` in the place of an identity: 0 without a backward, `NEEDS` if
# its input needs a gradient, and else this.
MAY_SKIP = 1

_plans: PlanCache[EagerPlan] = PlanCache()
_backward_plans: PlanCache[EagerPlan] = PlanCache()
_shortcuts: Shortcuts[Any] = Shortcuts()  # Guarded programs.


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


def name_in_graph(weight: Tensor | None, mean: Tensor | None, flags: int) -> str | None:
    """Backward has only the weight, so a call that must then read its own mark goes by that."""
    return name_by_tensor(weight) or (name_by_tensor(mean) if flags != MAY_SKIP else None)


def link(exchange: Exchange, inputs: Inputs, name: str | None, flags: int) -> tuple[Exchange, int]:
    identity = exchange.bits | identify(name, inputs.own)
    if flags == MAY_SKIP:
        return exchange.without_input_gradient(identity)
    return exchange, identity | flags


def backward_link(
    alias: str, weight: Tensor | None, statistics: Tensor, needs_input: bool
) -> tuple[Exchange | None, int]:
    """The exchange is None if no rank needs an input gradient."""
    asked, device = groups.named(alias), statistics.get_device()
    exchange = known_exchange(asked, device) or exchange_of(asked, device)
    identity = exchange.bits | identify(name_by_tensor(weight), weight)
    return exchange if needs_input or is_backward_needed(statistics, identity) else None, identity


def _lacks_shortcut(plan: EagerPlan, tensors: tuple[Any, ...], key: Hashable) -> bool:
    is_native = type(plan) is ProgramPlan and loader.interpreter() is not None
    return is_native and _shortcuts.get(tensors, key) is None


def forward(
    given: Inputs, options: Options, for_backward: bool, alias: str | None, flags: int
) -> Sequence[Any]:
    key, exchange, identity, input = (options, for_backward), None, 0, given.input
    if alias is not None:
        name = name_in_graph(given.weight, given.running_mean, flags)
        exchange = begin(groups.named(alias), input.get_device(), name, input.shape[1])
        exchange, identity = link(exchange, given, name, flags)
    if (run := _shortcuts.get(given, key)) and (results := run(given, exchange, identity)):
        return results
    with on_device_of(input):
        plan: Any
        plan, inputs = admit(given, options, for_backward)
        results = plan.forward(inputs, exchange, identity)
        if _lacks_shortcut(plan, inputs, key):
            run = plan.runner.guarded(programs.forward, (), Guards(plan.forms()))
            _shortcuts.add(inputs, key, run)
    if options.training and inputs is not given:
        write_back(given, inputs)
    return results


def backward(
    tensors: tuple[Any, ...],
    options: Options,
    gives_g: bool,
    needs: Needs,
    exchange: Exchange | None,
    identity: int,
) -> tuple[Tensor, Sequence[Any]]:
    """Returns the gradient that was read, and the results."""
    key = options, gives_g, needs
    if (run := _shortcuts.get(tensors, key)) and (results := run(tensors, exchange, identity)):
        return tensors[0], results
    with on_device_of(tensors[0]):
        plan: Any
        plan, gradient, saved, statistics = admit_backward(tensors, options, gives_g)
        results = plan.backward(gradient, saved, statistics, needs, exchange, identity)
        if _lacks_shortcut(plan, admitted := (gradient, *saved, statistics), key):
            run = plan.runner.guarded(programs.backward, (needs,), Guards(plan.backward_forms()))
            _shortcuts.add(admitted, key, run)
    return gradient, results

"""Finds the plan of a call that is just like an earlier one, which can then skip its checks."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor, is_grad_enabled

from ._gate import Gate
from ._torch import cuda

MOST_PLANS = 2048  # About 6 kB each, against checking and planning again.
_MOST_ALIKE = 16  # Plans under one key: they differ in strides, types or what is frozen.

# `record(Saved, values)` makes a NamedTuple in a third of the time of its own constructor.
record: Any = tuple.__new__


Plan = TypeVar("Plan")


class PlanCache(Generic[Plan]):
    """Calls are alike if their options are equal, and their tensors agree in all but values.

    `tensors` starts with the input. Any of them may be anything.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, list[tuple[Gate, Plan]]] = {}

    def find(self, tensors: tuple[Any, ...], options: Hashable) -> Plan | None:
        if type(tensors[0]) is not Tensor:
            return None
        try:
            alike = self._plans[_key(tensors, options)]
        except (KeyError, TypeError, RuntimeError):  # Bad arguments may have no hash or shape.
            return None
        for gate, plan in alike:
            if gate.knows(tensors):
                return plan
        return None

    def add(self, tensors: tuple[Any, ...], options: Hashable, plan: Plan, gate: Gate) -> None:
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        key = _key(tensors, options)
        others = [other for other in self._plans.get(key, ()) if other[0] is not gate]
        self._plans[key] = [(gate, plan), *others[: _MOST_ALIKE - 1]]


def _key(tensors: tuple[Any, ...], options: Hashable) -> Hashable:
    input = tensors[0]
    device = cuda.current_device() if input.is_cuda else None
    return options, input.shape, device, is_grad_enabled(), *map(type, tensors)

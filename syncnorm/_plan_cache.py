"""Finds the plan of a call that is just like an earlier one, which can then skip its checks."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor, is_grad_enabled

from ._native import loader
from ._torch import cuda

# Against checking and planning again. A ResNet-50 takes about 20 for each size of image.
MOST_PLANS = 8192
SHARED_PLANS = 512  # The latest, by spec, for calls that have to be checked each time.
_MOST_KINDS = 1024
_MOST_ALIKE = 16  # Plans under one key: they differ in strides, types or what is frozen.

Plan = TypeVar("Plan")


def _put(table: OrderedDict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    table[key] = value
    while len(table) > most:
        table.popitem(last=False)


class PlanCache(Generic[Plan]):
    """Calls are alike if their options are equal, and their tensors agree in all but values.

    `tensors` starts with the input. Any of them may be anything. The cache only offers plans: it
    is their guards that decide.
    """

    def __init__(
        self,
        dimension: int = 0,
        resize: Callable[[Plan, tuple[Any, ...]], Plan | None] | None = None,
    ) -> None:
        """Given the plan of a call that differs only in its sizes, though not in that of
        `dimension`, `resize` makes this call's, or says that it must be checked."""
        self._plans: OrderedDict[Hashable, tuple[Plan, ...]] = OrderedDict()
        self._kinds: OrderedDict[Hashable, Plan] = OrderedDict()
        self._dimension, self._resize = dimension, resize

    def alike(self, tensors: tuple[Any, ...], options: Hashable) -> tuple[Plan, ...]:
        if type(tensors[0]) is not Tensor:
            return ()
        try:
            key = _key(tensors, options)
            if found := self._plans.get(key):
                return found
            other = self._kinds.get(self._kind(tensors[0], key))
        except (IndexError, TypeError, RuntimeError):  # Bad arguments may have no hash or shape.
            return ()
        plan = None if other is None or self._resize is None else self._resize(other, tensors)
        if plan is None:
            return ()
        _put(self._plans, key, (plan,), MOST_PLANS)
        return (plan,)

    def add(self, tensors: tuple[Any, ...], options: Hashable, plan: Plan) -> None:
        """For a call that has passed the checks."""
        key = _key(tensors, options)
        others = [other for other in self._plans.get(key, ()) if other is not plan]
        _put(self._plans, key, (plan, *others[: _MOST_ALIKE - 1]), MOST_PLANS)
        if self._resize is not None:
            _put(self._kinds, self._kind(tensors[0], key), plan, _MOST_KINDS)

    def _kind(self, input: Tensor, key: tuple[Any, ...]) -> Hashable:
        return len(key[0]), key[0][self._dimension], input.dtype, key[1:]


class Shortcuts(Generic[Plan]):
    """The same for the C++ interpreter, which reads all of a key at a fifth of Python's cost.

    Calls share an entry only if their options are equal, and they stand at the same place in
    autograd's work. Of their tensors it has just a hash, so here too the guards decide.
    """

    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._fingerprint: Any = None

    def get(self, tensors: tuple[Any, ...], options: Hashable) -> Plan | None:
        try:
            return self._fingerprint and self._plans.get((self._fingerprint(tensors), options))
        except (TypeError, RuntimeError):  # Bad arguments may have no hash or shape.
            return None

    def add(self, tensors: tuple[Any, ...], options: Hashable, plan: Plan) -> None:
        self._fingerprint = loader.interpreter().fingerprint
        if (fingerprint := self._fingerprint(tensors)) is not None:
            _put(self._plans, (fingerprint, options), plan, MOST_PLANS)


def _key(tensors: tuple[Any, ...], options: Hashable) -> tuple[Any, ...]:
    input = tensors[0]
    device = cuda.current_device() if input.is_cuda else None
    return input.shape, options, device, is_grad_enabled(), *map(type, tensors)

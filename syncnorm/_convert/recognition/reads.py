"""All that a forward has read. For as long as that stays the same, it is the same formula."""

from collections.abc import Mapping
from itertools import repeat
from operator import is_
from typing import Any

from torch import Tensor, nn

from ..._torch.modules import tables

MISSING: Any = object()


def is_same(now: Any, then: Any) -> bool:
    """As a formula sees it: 1 is neither 1.0 nor True. A list or dict is compared by its items."""
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, dict):
        return is_same([*now.items()], [*then.items()])
    if isinstance(now, (tuple, list)):
        return len(now) == len(then) and all(map(is_same, now, then))
    return isinstance(now, (int, float, str)) and now == then


def _form(value: Any) -> tuple[Any, ...] | None:
    if not isinstance(value, Tensor):
        return None
    return type(value), value.shape, value.dtype, value.device


class Reads:
    """The layer is given at each check, as shallow copies of it share this record."""

    def __init__(self, layer: nn.Module) -> None:
        self._class = type(layer)
        self._methods: set[str] = set()  # Of the layer's class, which no attribute may hide.
        self._own: dict[str, Any] = {}
        self._tensors: dict[str, Any] = {}
        # Of all other objects: attributes, entries of namespaces, and the contents of containers.
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._contents: list[tuple[Any, Any]] = []

    def add_method(self, name: str) -> None:
        self._methods.add(name)

    def add_own(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._tensors[name] = _form(value)
        else:
            self._own[name] = value

    def add_attribute(self, owner: object, name: str, value: Any) -> None:
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(value)

    def add_entry(self, namespace: Mapping[str, Any], name: str) -> Any:
        value = namespace.get(name, MISSING)
        if not any(each is namespace and key == name for each, key, _ in self._entries):
            self._entries.append((namespace, name, value))
        return value

    def add_contents(self, container: Any, copy: Any) -> None:
        self._contents.append((container, copy))

    def hold(self, layer: nn.Module) -> bool:
        """Whether all but the layer's tensors is as it was."""
        state = layer.__dict__
        if type(layer) is not self._class or not state.keys().isdisjoint(self._methods):
            return False
        values = [*map(getattr, self._owners, self._names, repeat(MISSING))]
        if not all(map(is_, values, self._values)) and not is_same(values, self._values):
            return False
        for namespace, name, then in self._entries:
            if namespace.get(name, MISSING) is not then:
                return False
        for container, copy in self._contents:
            if not is_same(container, copy):
                return False
        for name, then in self._own.items():
            now = getattr(layer, name, MISSING)
            if now is not then and (isinstance(now, (list, dict)) or not is_same(now, then)):
                return False
        return True

    def tensors_if_unchanged(self, layer: nn.Module) -> dict[str, Tensor] | None:
        """The layer's tensors that were read, by name, or None if anything has changed."""
        if not self.hold(layer):
            return None
        (parameters, _), tensors = tables(layer), {}
        for name, form in self._tensors.items():
            tensors[name] = parameters[name] if name in parameters else getattr(layer, name, None)
            if _form(tensors[name]) != form:
                return None
        return tensors  # type: ignore[return-value]

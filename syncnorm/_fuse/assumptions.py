"""What a block's graphs take for granted, and Dynamo has no guards for: the members of classes,
the code of functions, torch's own functions, and the names that a module lacks."""

from collections.abc import Mapping
from itertools import repeat
from operator import is_
from typing import Any

from torch import nn

from .._torch.calls import is_note

_IMMUTABLE = 1 << 8  # The flag of a class that is written in C.


class Assumptions:
    def __init__(self) -> None:
        self._parts: list[nn.Module] = []
        self._types: list[type] = []
        self._classes: set[type] = {*nn.Module.__mro__}
        self._members: list[Mapping[str, Any]] = []
        self._snapshots: list[dict[str, Any]] = []
        self._noted: set[tuple[int, str]] = set()
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._absent: dict[int, tuple[dict[str, Any], set[str]]] = {}

    def add_block(self, block: nn.Module) -> None:
        for module in block.modules():
            self.add_class(type(module))
            if module is not block and (id(module), "") not in self._noted:
                self._noted.add((id(module), ""))
                self._parts.append(module)
                self._types.append(type(module))

    def add_class(self, cls: type) -> None:
        for each in {*cls.__mro__} - self._classes:
            self._classes.add(each)
            if not each.__flags__ & _IMMUTABLE:
                self._members.append(vars(each))
                self._snapshots.append(dict(vars(each)))

    def add_attributes(self, owner: object, *names: str) -> None:
        for name in names:
            if (id(owner), name) not in self._noted:
                self._noted.add((id(owner), name))
                self._owners.append(owner)
                self._names.append(name)
                self._values.append(getattr(owner, name, None))

    def add_absence(self, namespace: dict[str, Any], name: str) -> None:
        self._absent.setdefault(id(namespace), (namespace, set()))[1].add(name)

    def hold(self) -> bool:
        for namespace, names in self._absent.values():
            if not namespace.keys().isdisjoint(names):
                return False
        values = map(getattr, self._owners, self._names, repeat(None))
        if [*map(type, self._parts)] != self._types or not all(map(is_, values, self._values)):
            return False
        try:
            if self._members == self._snapshots:
                return True
        except (ValueError, RuntimeError):  # An array has been replaced.
            return False
        if [*map(_identities, self._members)] != [*map(_identities, self._snapshots)]:
            return False
        self._snapshots = [*map(dict, self._members)]
        return True


def _identities(members: Mapping[str, Any]) -> dict[str, int]:
    return {name: id(value) for name, value in members.items() if not is_note(name)}

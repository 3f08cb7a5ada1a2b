"""Notices a change to the classes of a block's modules, for which Dynamo has no guards."""

from collections.abc import Mapping
from typing import Any

from torch import nn


class ClassGuard:
    def __init__(self, block: nn.Module | None) -> None:
        modules = [] if block is None else [*block.modules()]
        self._parts, self._types = modules[1:], [*map(type, modules[1:])]
        classes = {cls for module in modules for cls in type(module).__mro__}
        self._members = [vars(cls) for cls in classes - {*nn.Module.__mro__}]
        self._snapshots = [*map(dict, self._members)]

    def holds(self) -> bool:
        if [*map(type, self._parts)] != self._types:
            return False
        try:
            if self._members == self._snapshots:
                return True
        except (ValueError, RuntimeError):  # An array has been replaced.
            return False
        # Python and Dynamo keep notes of their own in classes.
        if [*map(_identities, self._members)] != [*map(_identities, self._snapshots)]:
            return False
        self._snapshots = [*map(dict, self._members)]
        return True


def _identities(members: Mapping[str, Any]) -> dict[str, int]:
    is_note = ("__slotnames__", "__annotations__", "___")
    return {name: id(value) for name, value in members.items() if not name.startswith(is_note)}

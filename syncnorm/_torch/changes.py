"""Changes to the members of torch's classes and modules, and how to undo them."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Changes:
    def __init__(self) -> None:
        self._made: dict[tuple[Any, str], tuple[Any, Any]] = {}  # The original, and ours.

    def replace(self, cls: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Once for each member, and only if the class has or inherits it."""
        if (cls, name) not in self._made and (original := getattr(cls, name, None)):
            self.set(cls, name, wrap(original))

    def set(self, cls: Any, name: str, value: Any) -> None:
        self._made[cls, name] = vars(cls).get(name, _ABSENT), value
        setattr(cls, name, value)

    def undo(self) -> None:
        while self._made:
            (cls, name), (original, ours) = self._made.popitem()
            if vars(cls).get(name) is ours:  # Or another tool has wrapped it since.
                delattr(cls, name) if original is _ABSENT else setattr(cls, name, original)

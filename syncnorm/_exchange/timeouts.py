"""How long a layer waits: as long as torch would on the group that the user has made."""

import time
import weakref
from datetime import timedelta

from .._torch import distributed
from .groups import Group

_parents: "weakref.WeakKeyDictionary[Group, weakref.ref[Group]]" = weakref.WeakKeyDictionary()
_extensions: list[tuple[float, float]] = []  # Each has its earliest end, and its seconds.


def follow(group: Group, parent: Group) -> None:
    _parents[group] = weakref.ref(parent)


def parent_of(group: Group) -> Group:
    """The user's group that this one of ours stands in for, or else the group itself."""
    reference = _parents.get(group)
    return (reference and reference()) or group


def timeout_of(group: Group) -> float:
    """In seconds, as it stands now."""
    return distributed.timeout_of(parent_of(group)) + sum(more for _, more in _extensions)


def pass_on(group: Group) -> None:
    """For a call through torch, as the user may have changed the parent's timeout."""
    parent = parent_of(group)
    if parent is not group:
        seconds = distributed.timeout_of(parent)
        if seconds != distributed.timeout_of(group):
            distributed.set_timeout(group, timedelta(seconds=seconds))


def extend(extension: timedelta) -> None:
    """torch's extension lasts until the next collective has ended. Ours lasts at least as long."""
    seconds = extension.total_seconds()
    _extensions.append((time.monotonic() + seconds, seconds))


def note_progress() -> None:
    for each in [each for each in _extensions if each[0] < time.monotonic()]:
        _extensions.remove(each)

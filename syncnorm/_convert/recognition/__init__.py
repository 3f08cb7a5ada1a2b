"""Shows that another library's `forward` is a plain formula, and finds all that it reads.

Python itself runs the function, but on stand-ins that know a table of ops and refuse all else. So
nothing of the user's is touched. `bytecode` accepts the function's instructions, `objects` stands
in for what it reads, `tensors` for what it computes, and `reads` notices a later change. `search`
then finds which layer norm it is.
"""

from typing import Any, NoReturn


class NotPlainError(Exception):
    """What a forward does that a plain formula does not. It completes "its forward ..."."""


class StandIn:
    """What a forward is given in the place of a real object. It refuses each use that Python would
    answer on its own. Its attributes are the forward's, so `inside` gives its state."""

    __slots__ = ("_state",)

    def __init__(self, state: Any) -> None:
        object.__setattr__(self, "_state", state)

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotPlainError(f"depends on {inside(self)}")

    __getattribute__ = __bool__ = __len__ = __iter__ = __contains__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __repr__ = __format__ = __index__ = __float__ = __getitem__ = _refuse


def inside(stand_in: Any) -> Any:
    return object.__getattribute__(stand_in, "_state")

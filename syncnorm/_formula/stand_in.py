"""The base of the objects that a forward is given in the place of the real ones."""

from typing import Any, NoReturn

from . import NotPlainError


class StandIn:
    """It refuses each use that Python would otherwise answer on its own. A subclass keeps its state
    in one object, which `inside` gives, as every attribute of the stand-in is the forward's."""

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

"""Private functions of torch, each tried out before it is trusted, and each with a stand-in."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

Function = Callable[..., Any]


def private(path: str, stand_in: Function, works: Callable[[Function], bool]) -> Function:
    """`torch.<path>`, unless it is gone or fails the trial `works`, as after a new signature."""
    try:
        function = attrgetter(path)(torch)
        return function if works(function) else stand_in
    except Exception:
        return stand_in


def getter(path: str, kind: type, stand_in: Function) -> Function:
    return private(path, stand_in, lambda function: type(function()) is kind)

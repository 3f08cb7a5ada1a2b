"""Checks numeric settings, and reads our variables without regard to case or outer spaces."""

import math
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import torch

LARGEST = 1e308
_OFF = "0", "false", "no", "off", "f", "n"
_ON = "1", "true", "yes", "on", "t", "y"


def check_number(name: str, value: float, low: float, high: float, expected: str) -> None:
    """Checks that low <= value <= high, which no NaN is."""
    if not isinstance(value, (float, int, Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be {expected}, not {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be {expected}; got {value}")


def one_of(variable: str, choices: Sequence[str], or_number: bool = False) -> str:
    """The first is the default."""
    given = os.environ.get(variable, "")
    value = given.strip().lower() or choices[0]
    if value not in choices and not (or_number and value.isdecimal() and int(value)):
        number = ", or a positive whole number" * or_number
        raise ValueError(f"{variable} must be one of {tuple(choices)}{number}; got {given!r}")
    return value


def is_on(variable: str) -> bool:
    return one_of(variable, _OFF + _ON) in _ON


def seconds(variable: str, default: float) -> float:
    given = os.environ.get(variable, "").strip()
    try:
        value = float(given or default)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"{variable} must be a positive number of seconds; got {given!r}")
    return value


def cache_folder() -> Path:
    if folder := os.environ.get("SYNCNORM_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "syncnorm"

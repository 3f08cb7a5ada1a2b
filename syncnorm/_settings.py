"""Reads our environment variables, without regard to case or outer spaces."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

_OFF = "0", "false", "no", "off", "f", "n"
_ON = "1", "true", "yes", "on", "t", "y"


def choice(variable: str, choices: Sequence[str], or_number: bool = False) -> str:
    """The first is the default."""
    given = os.environ.get(variable, "")
    value = given.strip().lower() or choices[0]
    if value not in choices and not (or_number and value.isdecimal() and int(value)):
        number = ", or a positive whole number" * or_number
        raise ValueError(f"{variable} must be one of {tuple(choices)}{number}; got {given!r}")
    return value


def is_on(variable: str) -> bool:
    return choice(variable, _OFF + _ON) in _ON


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

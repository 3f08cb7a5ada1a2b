"""What each norm of a model did when it last ran."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from .._batch_norm import fusion_state
from .._distributed.binding import known_name, layers_of

_log = logging.getLogger("syncnorm")

NOTHING_FOLLOWS = "no add or activation follows it in the captured block"


class Outcome(NamedTuple):
    layer: Any  # A weak reference.
    run: tuple[str | None, bool, str | None]  # As the layer's `_last_run`.


def fusion_report(model: nn.Module) -> dict[str, str]:
    """For each norm that has run, by name: what its last call fused, or why it fused nothing.

    The values read "fused: relu", "fused: add, relu" and the like, or "not fused: <reason>".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return {name: _describe(layer) for name, layer in layers_of(model).items() if _last_run(layer)}


def taken(options: Any, has_residual: bool) -> tuple[str | None, bool]:
    """The first two fields of a `_last_run`."""
    after = ", add" if options.adds_last else ", max pool" if options.pool else ""
    return options.activation and options.activation + after, has_residual and not after


def _last_run(layer: nn.Module) -> Any:
    return fusion_state.of(layer).get("_last_run")


def _describe(layer: nn.Module) -> str:
    activation, has_residual, reason = _last_run(layer)
    if fused := ["add"] * has_residual + ([activation] if activation else []):
        return f"fused: {', '.join(fused)}"
    if (fusion := fusion_state.of(layer).get("_fusion")) is None:
        return "not fused: fuse_activations has not been called"
    obstacle = fusion.obstacles.get(layer)
    if reason == NOTHING_FOLLOWS and obstacle:
        return f"not fused: {reason}, and {obstacle}"
    return f"not fused: {reason or obstacle or 'it ran outside the blocks that are captured'}"


def has_uncaptured_norm(block: nn.Module) -> bool:
    """Whether one of its norms has last run alone, and outside every graph."""
    return any(_last_run(layer) == (None, False, None) for layer in layers_of(block).values())


def is_nothing_fused(model: nn.Module) -> bool:
    return not any(line.startswith("fused") for line in fusion_report(model).values())


def record(outcomes: Iterable[Outcome]) -> None:
    for reference, run in outcomes:
        if (layer := reference()) is not None:
            fusion_state.of(layer)["_last_run"] = run


def log(outcomes: list[Outcome]) -> None:
    """For a graph that has just been rewritten."""
    for outcome in outcomes:
        record([outcome])
        if (layer := outcome.layer()) is not None:
            _log.info("%s: %s", known_name(layer) or "a layer", _describe(layer))

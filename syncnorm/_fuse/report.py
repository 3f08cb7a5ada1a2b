"""What each norm of a model did when it last ran."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from .._batch_norm.module import SyncBatchNorm

_log = logging.getLogger("syncnorm")

NOTHING_FOLLOWS = "no add or activation follows it in the captured block"


class Outcome(NamedTuple):
    layer: Any  # A weak reference.
    run: tuple[str | None, bool, str | None]  # As the layer's `_last_run`.


def fusion_report(model: nn.Module) -> dict[str, str]:
    """For each norm that has run, by name: what its last call fused, or why it fused nothing.

    The values read "fused: relu", "fused: add", "fused: add, relu" or "not fused: <reason>".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return {
        name: _describe(layer)
        for name, layer in model.named_modules()
        if isinstance(layer, SyncBatchNorm) and layer._last_run is not None
    }


def _describe(layer: SyncBatchNorm) -> str:
    assert layer._last_run is not None
    activation, has_residual, reason = layer._last_run
    if fused := ["add"] * has_residual + ([activation] if activation else []):
        return f"fused: {', '.join(fused)}"
    if layer._fusion is None:
        return "not fused: fuse_activations has not been called"
    obstacle = layer._fusion.obstacles.get(layer)
    if reason == NOTHING_FOLLOWS and obstacle:
        return f"not fused: {reason}, and {obstacle}"
    return f"not fused: {reason or obstacle or 'it ran outside the blocks that are captured'}"


def has_uncaptured_norm(block: nn.Module) -> bool:
    """Whether one of its norms has last run alone, and outside every graph."""
    norms = [layer for layer in block.modules() if isinstance(layer, SyncBatchNorm)]
    return any(layer._last_run == (None, False, None) for layer in norms)


def is_nothing_fused(model: nn.Module) -> bool:
    return not any(line.startswith("fused") for line in fusion_report(model).values())


def record(outcomes: Iterable[Outcome]) -> None:
    for reference, run in outcomes:
        if (layer := reference()) is not None:
            layer.__dict__["_last_run"] = run


def log(outcomes: list[Outcome]) -> None:
    """For a graph that has just been rewritten."""
    for outcome in outcomes:
        record([outcome])
        if (layer := outcome.layer()) is not None:
            _log.info("%s: %s", layer._name or "a layer", _describe(layer))

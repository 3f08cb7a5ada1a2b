"""Passes in training mode that not every rank makes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .._batch_norm.module import SyncBatchNorm
from .._batch_norm.repeats import local_span


@contextmanager
def local(module: nn.Module) -> Iterator[None]:
    """Inside, the module's layers use this rank's batch alone and start no collective.

    For a pass in training mode that not every rank makes.
    """
    kinds = SyncBatchNorm, nn.SyncBatchNorm  # The second obeys only under `patch`.
    layers = [m for m in module.modules() if isinstance(m, kinds) and "_is_local" not in vars(m)]
    for layer in layers:
        vars(layer)["_is_local"] = True
    try:
        with local_span(layers):
            yield
    finally:
        for layer in layers:
            del vars(layer)["_is_local"]

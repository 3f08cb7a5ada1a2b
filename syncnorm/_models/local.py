"""Passes in training mode that not every rank makes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .._batch_norm.stays import stay_local
from .._torch.modules import BatchNormBase


@contextmanager
def local(module: nn.Module) -> Iterator[None]:
    """Inside, the module's layers use this rank's batch alone and start no collective.

    For a pass in training mode that not every rank makes.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    with stay_local(layer for layer in module.modules() if isinstance(layer, BatchNormBase)):
        yield

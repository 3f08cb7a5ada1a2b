"""Opens the fused blocks that version 0.1.0 pickled. They name this module and function."""

from typing import Any

from torch import nn

from .._batch_norm.module import SyncBatchNorm
from . import scope
from .capture import Capture, Fusion


def restore(block: nn.Module, state: dict[str, Any]) -> None:
    """The blocks inside this one have been restored already, and the ones around it will be."""
    block.__setstate__(state)
    fusion = Fusion()
    for layer in block.modules():
        if isinstance(layer, SyncBatchNorm):
            layer._fusion = fusion
    for each in scope.blocks_to_capture(block):
        Capture(each, fusion, True, False)

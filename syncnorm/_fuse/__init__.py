"""Fuses norm → activation and norm → add → activation, block by block.

`trace` turns a block's forward into an fx graph, `patterns` rewrites the graph, and `block`
installs the result behind guards.
"""

import logging
import warnings

from torch import nn

from .._batch_norm.module import SyncBatchNorm
from .block import fuse_block, unfuse_block

_log = logging.getLogger("syncnorm")


def fuse_activations(module: nn.Module) -> nn.Module:
    """Makes each norm → activation and norm → add → activation in a converted model one call.

    Changes the model in place and returns it. What cannot be proved safe is left alone. The
    logger "syncnorm" reports each place, fused or left, at the INFO level.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    norms = {id(m): name for name, m in module.named_modules() if isinstance(m, SyncBatchNorm)}
    if not norms:
        warnings.warn(
            "fuse_activations found no syncnorm.SyncBatchNorm: call convert_sync_batchnorm first",
            stacklevel=2,
        )
    total = 0
    for block in module.modules():
        for place in fuse_block(block):
            total += place.is_fused
            verb = "fused" if place.is_fused else "left"
            _log.info("%s %s: %s", verb, norms[id(place.norm)], place.description)
    _log.info("%d place(s) are fused, in a model of %d batch-norm layer(s)", total, len(norms))
    return module


def unfuse(module: nn.Module) -> None:
    for block in module.modules():
        unfuse_block(block)

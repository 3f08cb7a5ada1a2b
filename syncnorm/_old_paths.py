"""The paths that stored pickles name, each with the function or class that serves it today."""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from ._batch_norm import forward, with_activation
from ._batch_norm.module import SyncBatchNorm
from ._convert import converted_layer_norm
from ._distributed import ddp
from ._fuse import capture, scope
from ._layer_norm import module as layer_norm


def _restore_fused_block(block: nn.Module, state: dict[str, Any]) -> None:
    """Of format 1. The blocks inside this one have been restored, and those around it will be."""
    block.__setstate__(state)
    fusion = capture.Fusion()
    for layer in block.modules():
        if isinstance(layer, SyncBatchNorm):
            layer._fusion = fusion
    for each in scope.blocks_to_capture(block):
        capture.Capture(each, fusion, True, False)


PATHS = {
    "_batch_norm.forward.run_layer": forward.run_layer,
    "_batch_norm.module.run_layer": forward.run_layer,
    "_batch_norm.with_activation.SyncBatchNormAct": with_activation.SyncBatchNormAct,
    "_batch_norm.with_activation._run": with_activation._run,
    "_convert.converted_layer_norm.restore": converted_layer_norm.restore,
    "_distributed.ddp.restore": ddp.restore,
    "_fuse.block.restore": _restore_fused_block,
    "_fuse.capture.Capture": capture.Capture,
    "_fuse.capture.Fusion": capture.Fusion,
    "_layer_norm.converted.restore": converted_layer_norm.restore,
    "_layer_norm.module._run": layer_norm._run,
}


def install() -> None:
    for path, value in PATHS.items():
        home, _, name = f"{__package__}.{path}".rpartition(".")
        setattr(sys.modules.setdefault(home, ModuleType(home)), name, value)

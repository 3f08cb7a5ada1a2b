"""Fuses norm → activation, norm → add and norm → add → activation.

`scope` picks the blocks, and `capture` stands in for their calls. `forward` has Dynamo record each,
`audit` holds it to the tables in `accepted`, `patterns` rewrites the graph, and `report` says what
ran. All that follows `capture` is imported at the first call of a fused block.
"""

import warnings

from torch import nn

from .._batch_norm.module import SyncBatchNorm
from .._torch.calls import restore_call
from . import capture, scope
from .report import fusion_report

__all__ = ["fuse_activations", "fusion_report", "unfuse"]


def fuse_activations(module: nn.Module) -> nn.Module:
    """Makes each norm of a converted model one call with the add and activation that follow it.

    Changes the model in place and returns it. Its blocks are captured when they are first called,
    and one that cannot be captured runs unfused. `fusion_report` says what has been fused.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    norms = [each for each in module.modules() if isinstance(each, SyncBatchNorm)]
    if not norms:
        warnings.warn(
            "fuse_activations found no syncnorm.SyncBatchNorm: call convert_sync_batchnorm first",
            stacklevel=2,
        )
        return module
    unfuse(module)
    fusion, blocks = capture.Fusion(), scope.blocks_to_capture(module)
    for norm in norms:
        norm._fusion = fusion
    for block in {*blocks, module}:
        capture.Capture(block, fusion, block in blocks, block is module)
    return module


def unfuse(module: nn.Module) -> None:
    for each in module.modules():
        restore_call(each)
        if isinstance(each, SyncBatchNorm):
            vars(each).pop("_fusion", None)

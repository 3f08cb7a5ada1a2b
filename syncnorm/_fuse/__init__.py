"""Fuses a norm with the add, the activation and the max pool that follow it.

`scope` picks the blocks, and `capture` stands in for their calls. `forward` has Dynamo record each,
`audit` holds it to the tables in `accepted`, `patterns` and `forks` rewrite the graph, and `report`
says what ran. All that follows `capture` is imported at the first call of a fused block.
"""

import warnings

from torch import nn

from .._batch_norm import fusion_state
from .._batch_norm.module import SyncBatchNorm
from .._distributed.binding import layers_of
from .._torch.calls import restore_call
from .._torch.modules import BatchNormBase
from . import capture, scope
from .report import fusion_report

__all__ = ["fuse_activations", "fuse_for_now", "fusion_report", "unfuse"]


def fuse_activations(module: nn.Module, *, everywhere: bool = False) -> nn.Module:
    """Makes each norm of a converted model one call with the add and activation that follow it.

    Changes the model in place and returns it. Its blocks are captured when they are first called,
    and one that cannot be captured runs unfused. `fusion_report` says what has been fused.

    On a GPU, a model that falls into many small blocks has them fused only for large inputs, as
    they would slow a step that waits for the host. `everywhere` fuses them all the same, which is
    for CUDA graphs and for saving memory.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    if norms := layers_of(module).values():  # A copy of torch's layer could not be told.
        lasts = all(isinstance(norm, SyncBatchNorm) for norm in norms)
        return _fuse(module, capture.Fusion(lasts), everywhere)
    warnings.warn(
        "fuse_activations found no syncnorm.SyncBatchNorm: call convert_sync_batchnorm first",
        stacklevel=2,
    )
    return module


def fuse_for_now(module: nn.Module) -> nn.Module:
    """Copies and pickles of the model show no trace of it."""
    return _fuse(module, capture.Fusion(lasts=False), everywhere=False)


def _fuse(module: nn.Module, fusion: capture.Fusion, everywhere: bool) -> nn.Module:
    unfuse(module)
    blocks = scope.blocks_to_capture(module)
    least = {} if everywhere else scope.least_inputs(module, blocks)
    for norm in layers_of(module).values():
        fusion_state.of(norm)["_fusion"] = fusion
    for block in {*blocks, module}:
        capture.Capture(block, fusion, block in blocks, block is module, least.get(block, 0))
    return module


def unfuse(module: nn.Module) -> None:
    for each in module.modules():
        restore_call(each)
        if isinstance(each, BatchNormBase):
            fusion_state.of(each).pop("_fusion", None)

"""A plugin for Lightning: `Trainer(plugins=[syncnorm.lightning.SyncNorm()])`."""

import sys
from typing import TYPE_CHECKING, Any

from torch import nn

from ._fuse import fuse_activations
from ._models.convert import convert_sync_batchnorm, revert_sync_batchnorm

# Lightning comes under two names, and a trainer knows only the LayerSync of its own.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" not in sys.modules:
    try:
        from lightning.pytorch.plugins import LayerSync
    except ModuleNotFoundError:
        from pytorch_lightning.plugins import LayerSync  # type: ignore[no-redef,assignment,unused-ignore]
else:
    from pytorch_lightning.plugins import LayerSync

__all__ = ["SyncNorm"]


class SyncNorm(LayerSync):
    """Converts the model when training starts, and reverts it at the end.

    Use it in place of `sync_batchnorm=True`, which would install torch's layers. `fuse` applies
    `fuse_activations` too; the other arguments are those of `convert_sync_batchnorm`.
    """

    def __init__(
        self, process_group: Any = None, *, skip_nonfinite: bool = False, fuse: bool = False
    ) -> None:
        self._process_group = process_group
        self._skip_nonfinite = skip_nonfinite
        self._fuse = fuse

    def apply(self, model: nn.Module) -> nn.Module:
        model = convert_sync_batchnorm(
            model, self._process_group, skip_nonfinite=self._skip_nonfinite
        )
        return fuse_activations(model) if self._fuse else model

    def revert(self, model: nn.Module) -> nn.Module:
        return revert_sync_batchnorm(model)

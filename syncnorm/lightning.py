"""A plugin for Lightning: `Trainer(plugins=[syncnorm.lightning.SyncNorm()])`."""

import sys
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ._batch_norm.module import SyncBatchNorm
from ._convert.batch_norms import OUR_ATTRIBUTES, UNSAID, convert_sync_batchnorm
from ._convert.replace import DROPPED, Change, change_in_place
from ._distributed import groups
from ._fuse import fuse_activations, unfuse
from ._torch.fsdp import is_sharded

# Lightning comes under two names, and a trainer knows only the LayerSync of its own.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" not in sys.modules:
    try:
        from lightning.pytorch.plugins import LayerSync
    except ModuleNotFoundError:
        from pytorch_lightning.plugins import LayerSync  # type: ignore[no-redef,assignment,unused-ignore]
else:
    from pytorch_lightning.plugins import LayerSync

__all__ = ["SyncNorm"]

_SAVED = *OUR_ATTRIBUTES, "forward"


class SyncNorm(LayerSync):
    """Converts the model when training starts, and undoes just that at the end.

    Use it in place of `sync_batchnorm=True`, which would install torch's layers. `fuse` applies
    `fuse_activations` too; the other arguments are those of `convert_sync_batchnorm`.
    """

    def __init__(
        self, process_group: Any = None, *, skip_nonfinite: bool = UNSAID, fuse: bool = False
    ) -> None:
        groups.check_type(process_group)
        self._process_group = process_group
        self._skip_nonfinite = skip_nonfinite
        self._fuse = fuse
        self._undo: list[tuple[nn.Module, Change]] = []
        self._has_fused = False

    def apply(self, model: nn.Module) -> nn.Module:
        before = {
            name: (type(layer), {key: vars(layer).get(key, DROPPED) for key in _SAVED})
            for name, layer in model.named_modules()
        }
        model = convert_sync_batchnorm(
            model, self._process_group, skip_nonfinite=self._skip_nonfinite
        )
        ours = [(n, m) for n, m in model.named_modules() if isinstance(m, SyncBatchNorm)]
        self._undo += [(layer, before[name]) for name, layer in ours]
        if self._fuse and not any(layer._fusion for _, layer in ours):
            self._has_fused = True
            fuse_activations(model)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """In place, as the strategy's wrappers hold on to the layers."""
        if self._has_fused:
            self._has_fused = False
            unfuse(model)
        while self._undo:
            layer, (cls, attributes) = self._undo.pop()
            is_as_we_left_it = "_was" in vars(type(layer)) or not (
                is_parametrized(layer) or is_sharded(layer)
            )
            if isinstance(layer, SyncBatchNorm) and is_as_we_left_it:
                change_in_place(layer, (cls, attributes))
        return model

"""Fast, exact synchronised batch norm and fused layer norm for PyTorch.

The public interface is what this module and `syncnorm.functional` export, and the plugin in
`syncnorm.lightning`. Everything else is private.
"""

from . import _old_paths, functional
from ._batch_norm.module import SyncBatchNorm
from ._convert.batch_norms import convert_sync_batchnorm, revert_sync_batchnorm
from ._convert.contexts import local, masked
from ._convert.layer_norms import convert_layer_norm, revert_layer_norm
from ._convert.patch import patch, unpatch
from ._distributed.ddp import joinable
from ._distributed.debug import debug
from ._distributed.errors import RankMismatchError
from ._fuse import fuse_activations, fusion_report
from ._layer_norm.module import FusedDropoutResidualLayerNorm

_old_paths.install()

__version__ = "0.5.0"

__all__ = [
    "FusedDropoutResidualLayerNorm",
    "RankMismatchError",
    "SyncBatchNorm",
    "convert_layer_norm",
    "convert_sync_batchnorm",
    "debug",
    "functional",
    "fuse_activations",
    "fusion_report",
    "joinable",
    "local",
    "masked",
    "patch",
    "revert_layer_norm",
    "revert_sync_batchnorm",
    "unpatch",
]

"""The two operations as functions."""

from ._batch_norm.functional import sync_batch_norm
from ._layer_norm.functional import dropout_residual_layer_norm

__all__ = ["dropout_residual_layer_norm", "sync_batch_norm"]

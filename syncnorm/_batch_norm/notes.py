"""What fusion keeps for each layer: its `_fusion`, and its `_last_run`.

Our layers hold these themselves. torch's must be copied and pickled as ever, so theirs are in
their bindings.
"""

from typing import Any

from torch import nn

from .._distributed.binding import binding_of

is_used = False  # Whether any of torch's layers has been fused.


def of(layer: nn.Module) -> dict[str, Any]:
    return vars(layer) if hasattr(type(layer), "_fusion") else binding_of(layer).notes


def tell_fusion(layer: nn.Module, *call: Any) -> None:
    """Called while Dynamo traces the layer."""
    if (fusion := of(layer).get("_fusion")) is not None:
        fusion.mark(layer, *call)

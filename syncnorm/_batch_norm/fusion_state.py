"""What fusion keeps for each layer: its `_fusion`, and its `_last_run`.

Our layers hold these themselves. torch's must be copied and pickled as ever, so theirs are in
their bindings.
"""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._distributed.binding import binding_of
from .._torch.dynamo import announce_call


def of(layer: nn.Module) -> dict[str, Any]:
    return vars(layer) if hasattr(type(layer), "_fusion") else binding_of(layer).fusion_state


def tell_fusion(layer: nn.Module, *call: Any) -> None:
    """Called while Dynamo traces the layer."""
    if (fusion := of(layer).get("_fusion")) is not None:
        fusion.mark(layer, *call)


def after_call(layer: nn.Module, output: Tensor, activation: str | None) -> Tensor:
    """For one of torch's layers. Returns the output."""
    if is_dynamo_compiling():
        announce_call(layer, output, tell_fusion)
    else:
        binding_of(layer).fusion_state["_last_run"] = activation, False, None
    return output

"""Which modules of a model to capture: no more than its norms need.

Capture takes time, and libraries take slower branches while they are traced.
"""

from math import inf
from typing import NamedTuple

from torch import nn

from .._exchange import names

# A norm's add and activation are in the forward that calls it, or in that one's caller.
_REACH = 2
_OF_SEQUENCE_MODELS = nn.LayerNorm, nn.RMSNorm, nn.MultiheadAttention, nn.Embedding, nn.RNNBase


class _Summary(NamedTuple):
    distance: float  # Hand-written forwards down to the nearest norm, this one included.
    depth: int  # The same down to the deepest leaf.
    has_other_model: bool  # A part without norms that has blocks of its own, such as a BERT.
    has_attention: bool


def blocks_to_capture(model: nn.Module) -> set[nn.Module]:
    """Inner ones too: they are captured only if called outside the capture of an outer one."""
    blocks: set[nn.Module] = set()
    summaries: dict[nn.Module, _Summary] = {}

    def summarise(module: nn.Module) -> _Summary:
        if isinstance(module, tuple(names.classes)):
            return _Summary(0, 0, False, False)
        if module in summaries:
            return summaries[module]
        summaries[module] = _Summary(inf, 0, False, False)  # For a module that holds its parent.
        children = (child for name, child in module.named_children() if name != "parametrizations")
        parts = [*map(summarise, children)]
        forward = type(module).forward
        step = bool(parts) and forward not in (nn.Module.forward, nn.Sequential.forward)
        distance = step + min((part.distance for part in parts), default=inf)
        depth = step + max((part.depth for part in parts), default=0)
        summary = summaries[module] = _Summary(
            distance,
            depth,
            (distance == inf and depth >= 2) or any(part.has_other_model for part in parts),
            isinstance(module, _OF_SEQUENCE_MODELS) or any(part.has_attention for part in parts),
        )
        reach = 1 if summary.has_attention else _REACH
        if distance <= reach and not summary.has_other_model and forward is not nn.Module.forward:
            blocks.add(module)
        return summary

    summarise(model)
    return blocks

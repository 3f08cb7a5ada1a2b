"""Which modules of a model to capture: no more than its norms need.

Capture takes time, so do its guards at each call, and libraries take slower branches while they
are traced.
"""

from itertools import product
from math import inf
from statistics import fmean
from typing import NamedTuple

from torch import nn

from .._distributed import binding

# A norm's add and activation are in the forward that calls it, or in that one's caller.
_REACH = 2
# A call of a captured block costs the host about 130 µs, and it takes three norms to win that back.
_NORMS_THAT_PAY = 3
_MANY_BLOCKS = 4
_ELEMENTS_THAT_PAY = 2**25  # The GPU takes about that long for an activation of so many, both ways.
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
        if binding.runs_here(module):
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


def least_inputs(model: nn.Module, blocks: set[nn.Module]) -> dict[nn.Module, int]:
    """For the small blocks of a model that falls into many: the fewest elements that an input on
    a GPU must have for fusion to pay.

    A block falls into its parts if it cannot be captured. So does a `Sequential` of blocks that
    its owner loops over, and never calls.
    """
    norms = {block: len(binding.layers_of(block)) for block in blocks}
    lists = {b for b in blocks if isinstance(b, nn.Sequential) and blocks.issuperset(b.children())}
    small: set[nn.Module] = set()
    for whole, called in product({model, *blocks}, (blocks, blocks - lists)):
        parts = _outermost(whole, called)
        if len(parts) >= _MANY_BLOCKS and fmean(norms[each] for each in parts) < _NORMS_THAT_PAY:
            small.update(*(each.modules() for each in parts if norms[each] <= _NORMS_THAT_PAY))
    return {block: _ELEMENTS_THAT_PAY // norms[block] for block in small & blocks}


def _outermost(whole: nn.Module, blocks: set[nn.Module]) -> set[nn.Module]:
    todo, seen = [whole], {whole}
    while todo:
        children = {*todo.pop().children()} - seen
        seen |= children
        todo += children - blocks
    return seen & blocks - {whole}

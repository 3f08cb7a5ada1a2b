"""In Inductor's graph, makes each direction of a layer one op with the exchange inside.

A call is traced with its all-reduce in plain sight, so that torch's partitioner treats it as a
collective. Hidden in an op, it saves most of the layer's host time, but Inductor would then order
the ops by their sizes, which differ between ranks. So each merged op takes the sums of the one
before as an argument. That cannot order them against other collectives: a graph that has any
keeps all of its all-reduces in sight.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from .._torch import inductor


class _Chain(NamedTuple):
    """A local step, its all-reduce and the wait for that."""

    local: fx.Node
    all_reduce: fx.Node
    wait: fx.Node
    finish: fx.Node | None  # The op that takes the total, if there is one.


def merge(graph: fx.Graph) -> None:
    collectives = [node for node in graph.nodes if inductor.is_collective(node)]
    found = [_chain_of(node) for node in collectives if not inductor.is_wait(node)]
    chains = [chain for chain in found if chain is not None]
    if len(collectives) != 2 * len(chains) or len(chains) != len(found):
        return
    place = {node: index for index, node in enumerate(graph.nodes)}
    starts = [place[_merged_at(chain)] for chain in chains]
    if starts != sorted(starts) or not all(_is_in_reach(chain, place) for chain in chains):
        return
    after = None
    for chain in [chain for chain in chains if not _is_first_of_two(chain)]:
        merge_one = _merge_forward if _is_forward(chain) else _merge_backward
        after = merge_one(graph, chain, after)
    for chain in filter(_is_first_of_two, chains):  # The merged op takes both rounds.
        _erase(graph, chain)


def _is_first_of_two(chain: _Chain) -> bool:
    return chain.finish is not None and chain.finish.target is chain.local.target


def _erase(graph: fx.Graph, chain: _Chain) -> None:
    for node in (chain.wait, chain.all_reduce, chain.local):
        graph.erase_node(node)


def _is_forward(chain: _Chain) -> bool:
    return chain.local.target is torch.ops.syncnorm.local_stats.default


def _merged_at(chain: _Chain) -> Any:
    return chain.finish if _is_forward(chain) else chain.local


def _chain_of(all_reduce: fx.Node) -> _Chain | None:
    ops: Any = torch.ops.syncnorm
    source: Any = all_reduce.args[0] if all_reduce.args else None
    if not inductor.is_all_reduce(all_reduce) or len(source.users) != 1:
        return None
    wait = next(iter(all_reduce.users), all_reduce)
    if len(all_reduce.users) != 1 or not inductor.is_wait(wait):
        return None
    if not isinstance(all_reduce.args[2], str):
        return None
    if source.target is ops.local_stats.default:
        local, finishers = source, [ops.forward.default, ops.forward_updating.default]
        finishers += [ops.local_stats.default] * (len(wait.users) == 1)
    elif source.target is operator.getitem and source.args[0].target is ops.backward_stats.default:
        local, finishers = source.args[0], [ops.backward_data.default]
    else:
        return None
    takers = [user for user in wait.users if inductor.op_of(user) in finishers]
    if len(takers) > 1 or (local is source and not takers):
        return None
    return _Chain(local, all_reduce, wait, takers[0] if takers else None)


def _is_in_reach(chain: _Chain, place: dict[fx.Node, int]) -> bool:
    """Whether the merged op comes before every use of the total."""
    return all(place[user] >= place[_merged_at(chain)] for user in chain.wait.users)


def _result(graph: fx.Graph, op: fx.Node, index: int) -> fx.Node:
    with graph.inserting_after(op):
        item = graph.call_function(operator.getitem, (op, index))
    item.meta["val"] = op.meta["val"][index]
    return item


def _merge_forward(graph: fx.Graph, chain: _Chain, after: fx.Node | None) -> fx.Node:
    assert chain.finish is not None
    inductor.set_arguments(chain.finish, sums=None, after=after)
    total = _result(graph, chain.finish, 1)
    chain.wait.replace_all_uses_with(total)
    _erase(graph, chain)
    return total


def _merge_backward(graph: fx.Graph, chain: _Chain, after: fx.Node | None) -> fx.Node:
    op, total = chain.local, chain.all_reduce.args[0]
    assert isinstance(total, fx.Node)
    op.target = torch.ops.syncnorm.backward.default
    inductor.set_arguments(op, needs_input=chain.finish is not None, after=after)
    if chain.finish is not None:
        op.meta["val"] = [*op.meta["val"], chain.finish.meta["val"]]
        chain.finish.replace_all_uses_with(_result(graph, op, len(op.meta["val"]) - 1))
        graph.erase_node(chain.finish)
    chain.wait.replace_all_uses_with(total)
    graph.erase_node(chain.wait)
    graph.erase_node(chain.all_reduce)
    op.append(total)
    return total

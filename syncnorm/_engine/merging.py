"""In Inductor's graph, makes each direction of a layer one op with the exchange inside.

A call is traced with its all-reduce in plain sight, so that torch's partitioner treats it as a
collective. Hidden in an op, it saves most of the layer's host time, but Inductor would then order
the ops by their sizes, which differ between ranks. So each merged op takes the sums of the one
before as an argument. That cannot order them against other collectives: a graph that has any
keeps all of its all-reduces in sight.
"""

import operator
from typing import Any, NamedTuple

from torch import fx

from .._torch import inductor
from .plan import LAST


class _Chain(NamedTuple):
    """A step, its sums, their all-reduce and the wait for that."""

    step: Any
    sums: Any
    all_reduce: fx.Node
    wait: fx.Node
    taker: Any  # The step that takes the totals, if there is one.

    @property
    def host(self) -> Any:
        """The op that becomes the whole direction. Forward's last step may update tensors, and
        backward's first gives gradients that are used before its last."""
        return self.step if "_backward" in inductor.op_of(self.step).name() else self.taker

    @property
    def is_last(self) -> bool:
        return self.taker is None or inductor.argument(self.taker, "step") == LAST


def merge(graph: fx.Graph) -> None:
    collectives = [node for node in graph.nodes if inductor.is_collective(node)]
    found = [_chain_of(node) for node in collectives if not inductor.is_wait(node)]
    chains = [chain for chain in found if chain is not None and chain.host is not None]
    if len(collectives) != 2 * len(chains) or len(chains) != len(found):
        return
    place = {node: index for index, node in enumerate(graph.nodes)}
    starts = [place[chain.host] for chain in chains]
    is_in_reach = all(place[u] >= place[c.host] for c in chains for u in c.wait.users)
    if starts != sorted(starts) or not is_in_reach:
        return
    earlier, after = [chain for chain in chains if not chain.is_last], None
    for chain in [chain for chain in chains if chain.is_last]:
        after = _merge(graph, chain, after)
    for chain in reversed(earlier):  # The merged op takes all rounds.
        for node in (chain.wait, chain.all_reduce, chain.sums, chain.step):
            graph.erase_node(node)


def _is_step(node: Any) -> bool:
    op = inductor.op_of(node)
    return getattr(op, "namespace", "") == "syncnorm" and op.name() != "syncnorm::after"


def _chain_of(all_reduce: fx.Node) -> _Chain | None:
    sums: Any = all_reduce.args[0] if all_reduce.args else None
    if not inductor.is_all_reduce(all_reduce) or not isinstance(all_reduce.args[2], str):
        return None
    wait = next(iter(all_reduce.users), all_reduce)
    if len(sums.users) != 1 or len(all_reduce.users) != 1 or not inductor.is_wait(wait):
        return None
    if sums.target is not operator.getitem or not _is_step(sums.args[0]):
        return None
    takers = [user for user in wait.users if _is_step(user)]
    chain = _Chain(sums.args[0], sums, all_reduce, wait, takers[0] if takers else None)
    return chain if len(takers) <= 1 and (chain.is_last or len(wait.users) == 1) else None


def _merge(graph: fx.Graph, chain: _Chain, after: fx.Node | None) -> fx.Node:
    """Returns the totals."""
    host, taker, totals = chain.host, chain.taker, chain.sums
    inductor.set_arguments(host, carried=None, after=after, step=None)
    if host is chain.step and taker is not None:
        pairs = zip(host.meta["val"], taker.meta["val"], strict=True)
        host.meta["val"] = tuple(early if late is None else late for early, late in pairs)
        taker.replace_all_uses_with(host)
        graph.erase_node(taker)
    totals.replace_input_with(chain.step, host)
    host.append(totals)
    chain.wait.replace_all_uses_with(totals)
    for node in (chain.wait, chain.all_reduce, *[chain.step] * (host is not chain.step)):
        graph.erase_node(node)
    return totals

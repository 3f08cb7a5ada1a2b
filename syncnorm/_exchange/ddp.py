"""What the layers need at the start and the end of DDP's forward.

A step begins there, so in a join that holds the roll call. A rank that is missing stalls DDP's
broadcast of buffers before any layer has run, so that gets the layers' watchdog and message. And
DDP's buckets must have the same place among the layers' all-reduces on every rank.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._torch import ddp as private
from .._torch.tensors import PLAIN_TYPES
from . import attendance, names, stalls
from .exchange import BROADCAST, CLOSED, Exchange
from .watchdog import watch_for

joined: "weakref.WeakSet[Any]" = weakref.WeakSet()  # torch leaves a model marked after its join.


class _First(NamedTuple):
    """A model's first synchronised layer."""

    identity: int
    channels: int
    tickets: Exchange


_firsts: "weakref.WeakKeyDictionary[Any, _First | None]" = weakref.WeakKeyDictionary()
_holdable: "weakref.WeakKeyDictionary[Any, list[torch.Tensor]]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_ddp() -> None:
    private.wrap_for_good(private.START_OF_FORWARD, _start_forward)
    private.wrap_for_good(private.END_OF_FORWARD, _end_forward)
    if (ddp := private.running_ddp()) is not None:
        _warn_of_plain_join(ddp)


def _start_forward(ddp: Any, start: Callable[..., Any], *inputs: Any) -> Any:
    if attendance.roll is not None:
        attendance.roll.call()
    _warn_of_plain_join(ddp)
    if not ddp.will_sync_module_buffers() or (first := _first_of(ddp)) is None:
        return start(*inputs)
    identity, channels, tickets = first
    with torch.cuda.device(tickets.device):
        tickets.write_ticket(BROADCAST, identity, channels)
    try:
        with stalls.explained(lambda: names.describe(identity, BROADCAST, channels)):
            return start(*inputs)
    finally:
        with torch.cuda.device(tickets.device):
            tickets.write_ticket(CLOSED)


def _end_forward(ddp: Any, end: Callable[[Any], Any], output: Any) -> Any:
    """A rank that skips a parameter starts its bucket earlier than the others do. On one
    communicator, that pairs it with a layer. On two, they deadlock as soon as that rank waits for
    its GPU, as it does to load a kernel or free memory. So where parameters may be skipped, the
    first bucket is held until the rest of backward has been issued."""
    may_skip = ddp.find_unused_parameters and not ddp.static_graph
    if not (may_skip and ddp.require_backward_grad_sync and private.passes_one_node(output)):
        return end(output)
    if ddp not in _holdable:
        _holdable[ddp] = private.first_bucket(ddp) if names.layers_of(ddp.module) else []
    for parameter in _holdable[ddp]:
        if parameter.requires_grad and type(parameter) in PLAIN_TYPES and torch.is_grad_enabled():
            return end((output, private.last_in_backward(parameter)))[0]
    return end(output)


def _first_of(ddp: Any) -> _First | None:
    if ddp not in _firsts:
        _firsts[ddp] = None
        for name, layer in [*names.layers_of(ddp.module).items()][:1]:
            group, device = ddp.process_group, ddp.modules_buffers[0].get_device()
            tickets = Exchange(group, device, watch_for(group, device))
            _firsts[ddp] = _First(names.identify(name, None), layer.num_features, tickets)
    return _firsts[ddp]


def _warn_of_plain_join(ddp: Any) -> None:
    if not private.trains_on_in_join(ddp) or ddp in joined:
        return
    if ddp.process_group.size() > 1 and any(m.training for m in names.layers_of(ddp).values()):
        joined.add(ddp)
        warnings.warn(
            "this model has synchronised batch norms, so under a plain join() the job will stall "
            "as soon as one rank runs out of data. Call syncnorm.joinable(model) before the join",
            RuntimeWarning,
            stacklevel=1,
        )

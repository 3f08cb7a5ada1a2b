"""What the layers need from the start of DDP's forward, which is where a step begins.

In a join it holds the roll call. And a rank that is missing stalls DDP's broadcast of buffers
before any layer has run, so that gets the layers' watchdog and message.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._torch import ddp as private
from . import attendance, names, stalls
from .exchange import BROADCAST, CLOSED, Exchange
from .watchdog import watch_for

joined: "weakref.WeakSet[Any]" = weakref.WeakSet()  # torch leaves a model marked after its join.


class _First(NamedTuple):
    """A model's first synchronised layer."""

    layer: int
    channels: int
    tickets: Exchange


_firsts: "weakref.WeakKeyDictionary[Any, _First | None]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_ddp() -> None:
    private.wrap_start_of_forward(_start_forward)
    if (ddp := private.running_ddp()) is not None:
        _warn_of_plain_join(ddp)


def _start_forward(ddp: Any, start: Callable[[], Any]) -> Any:
    if attendance.roll is not None:
        attendance.roll.call()
    _warn_of_plain_join(ddp)
    if not ddp.will_sync_module_buffers() or (first := _first_of(ddp)) is None:
        return start()
    layer, channels, tickets = first
    with torch.cuda.device(tickets.device):
        tickets.write_ticket(BROADCAST, layer, channels)
    try:
        with stalls.explained(lambda: names.describe(layer, BROADCAST, channels)):
            return start()
    finally:
        with torch.cuda.device(tickets.device):
            tickets.write_ticket(CLOSED)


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

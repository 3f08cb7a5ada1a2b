"""Takes part in the steps of a DDP model that has our layers.

It sets attributes on that one object. torch's class stays as it is.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from .._torch import ddp as private
from .._torch.calls import uncompiled
from . import binding, debug, errors, join
from .exchange import BROADCAST, Exchange
from .groups import CPU
from .job import job_of

_Model = TypeVar("_Model", bound=nn.Module)
_SET_HERE = "join_hook", "__reduce_ex__", private.CPU_CHECK, private.START_OF_FORWARD
_OVERRIDES = *_SET_HERE, private.END_OF_FORWARD  # The status line sets that one.
# Every DDP model, as conversion or `patch` may yet give it our layers; and whether `joinable` has.
_seen: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def review(ddp: Any, model: nn.Module | None = None, is_asked: bool = False) -> bool:
    """Watches it if it has our layers, as it returns, and else leaves it as torch has made it.
    Without a `model`, one that has been seen before needs no new look."""
    if model is None and ddp in _seen:
        return False
    _seen[ddp] = is_asked or _seen.get(ddp, False)
    layers = binding.layers_of(ddp.module if model is None else model)
    if ddp.process_group.size() > 1 or not any(map(binding.known_name, layers.values())):
        binding.bind(layers, is_wrapped=True)
    steps = getattr(vars(ddp).get("join_hook"), "__self__", None)
    if (layers or _seen[ddp]) and not isinstance(steps, _Steps):
        _Steps(ddp)
    elif not (layers or _seen[ddp]) and isinstance(steps, _Steps):
        steps.withdraw()
    return bool(layers)


def review_all() -> list[Any]:
    """Returns those that have our layers. One without a reducer has failed in its constructor."""
    return [ddp for ddp in [*_seen] if hasattr(ddp, "reducer") and review(ddp, ddp.module)]


def joinable(ddp: _Model) -> _Model:
    """Makes `ddp.join()`, and any `Join` that lists `ddp`, train on every batch. Returns `ddp`.

    That is done for you, unless the synchronised layers are all outside it, as in a teacher.
    """
    if not isinstance(model := uncompiled(ddp), DistributedDataParallel):
        raise TypeError(f"ddp must be a DistributedDataParallel, not {type(model).__name__}")
    if problem := join.unpatched_layer(model.module):
        raise ValueError(problem)
    review(model, model.module, is_asked=True)
    return ddp


def restore(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Copies and pickles of a DDP model with layers of our own class name this function."""
    _Steps(ddp := make(*arguments))
    return ddp


class _Steps:
    """It holds the model weakly, so that `del` still frees DDP's reducer at once."""

    def __init__(self, ddp: Any) -> None:
        self._ddp: Any = weakref.ref(ddp)
        self._held: list[Any] | None = None
        self._tickets: Exchange | None = None
        overrides = self.join_hook, self.reduce, self.check_device, self.start_forward
        names = _SET_HERE[:3] if private.is_traced_whole(ddp) else _SET_HERE
        vars(ddp).update(zip(names, overrides, strict=False))

    def withdraw(self) -> None:
        private.number(self._held or [], private.FIRST)
        for name in _OVERRIDES:
            vars(self._ddp()).pop(name, None)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        ddp = self._ddp()
        cls: Any = type(ddp)
        make, arguments, state, *rest = cls.__reduce_ex__(ddp, protocol)
        state = {name: value for name, value in state.items() if name not in _OVERRIDES}
        if not any(hasattr(each, "skip_nonfinite") for each in binding.layers_of(ddp).values()):
            return make, arguments, state, *rest
        return restore, (make, arguments), state, *rest

    def check_device(self, model: nn.Module) -> None:
        """DDP refuses any nn.SyncBatchNorm on the CPU, even one that has been converted."""
        if join.unpatched_layer(model):
            getattr(DistributedDataParallel, private.CPU_CHECK)(self._ddp(), model)

    def join_hook(self, **options: Any) -> Any:
        ddp = self._ddp()
        return join.take_next_join(ddp, type(ddp).join_hook(ddp, **options))

    @private.unseen
    def start_forward(self, /, *inputs: Any, **named: Any) -> Any:
        """A step begins here, so in a join this holds the roll call. A rank that is missing stalls
        DDP's broadcast of buffers before any layer has run, so that gets a ticket too."""
        ddp = self._ddp()
        start, job = getattr(type(ddp), private.START_OF_FORWARD), job_of(ddp.process_group)
        if job.world.roll is not None:
            job.world.roll.call()
        self._hold_buckets(ddp)
        if not ddp.will_sync_module_buffers():
            return start(ddp, *inputs, **named)
        if self._tickets is None or self._tickets.job is not job:
            device = ddp.modules_buffers[0].get_device()
            self._tickets = Exchange(job, job.group, device)
            if device != CPU:
                job.watchdog.watch(self._tickets)
            first = next(iter(binding.layers_of(ddp.module).values()), None)
            name, channels = (first and binding.name_of(first)), getattr(first, "num_features", 0)
            self._place = binding.tag(name), BROADCAST, channels
        if debug.watcher is not None and job.world.roll is None:
            first = binding.called(*binding.tagged(self._place[0]))
            debug.watcher.meet(job.group, f"DDP's buffer broadcast, ahead of {first}, forward")
        with self._tickets.ticket(*self._place), errors.explained(*self._place):
            return start(ddp, *inputs, **named)

    def _hold_buckets(self, ddp: Any) -> None:
        """A rank that skips a parameter starts its bucket earlier than the others do. On one
        communicator, that pairs it with a layer. On two, they deadlock as soon as that rank waits
        for its GPU, as it does to load a kernel or free memory. So where parameters may be skipped,
        no bucket starts until the rest of backward has been issued."""
        may_skip = ddp.find_unused_parameters and not ddp.static_graph
        if may_skip and self._held is None and torch.is_grad_enabled():
            self._held = [get_gradient_edge(p).node for p in ddp.parameters() if p.requires_grad]
            private.number(self._held, private.LAST)

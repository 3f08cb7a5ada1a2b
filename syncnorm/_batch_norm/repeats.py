"""Forward passes that activation checkpointing runs again, inside a backward pass.

A batch must count once in the running statistics, and its second pass must synchronise just as
its first did.
"""

import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakSet, finalize

import torch.distributed as dist
from torch import Tensor, nn

from .._torch.private import in_backward, in_custom_forward, next_node_number, running_node_number
from .call import Inputs, Options

# The running means of layers whose last first pass left the counting to the second, as
# fairscale's wrapper has them do.
put_off: set[int] = set()  # By id, so that the quick path can see at once that there are none.


def counted_once(inputs: Inputs, options: Options, is_synchronised: bool) -> Inputs:
    """The inputs of a training call, without the running statistics unless it must move them."""
    is_repeat, mean = in_backward(), inputs.running_mean
    if is_repeat:
        _check_like_first_pass(inputs, is_synchronised)
    if not options.tracks:
        is_first_of_two = isinstance(mean, Tensor) and not is_repeat and in_custom_forward()
        if is_first_of_two and id(mean) not in put_off:
            put_off.add(id(mean))
            finalize(mean, put_off.discard, id(mean))
        return inputs.without_running()
    if not is_repeat:
        put_off.discard(id(mean))
    return inputs.without_running() if is_repeat and id(mean) not in put_off else inputs


class _Span:
    """A stay inside `syncnorm.local`, by the numbers of the autograd nodes made meanwhile."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.layers, self.thread = WeakSet(layers), threading.get_ident()
        self.start = next_node_number()
        self.end: int | None = None

    def holds(self, node: int) -> bool:
        return self.start <= node and (self.end is None or node < self.end)

    def is_about(self, inputs: Inputs) -> bool:
        name = "weight" if inputs.running_mean is None else "running_mean"
        return any(getattr(layer, name) is getattr(inputs, name) for layer in self.layers)


_spans: deque[_Span] = deque(maxlen=64)


@contextmanager
def local_span(layers: Iterable[nn.Module]) -> Iterator[None]:
    span = _Span(layers)
    if not in_backward():  # A checkpointed function that enters `local` does so in both passes.
        _spans.append(span)
    try:
        yield
    finally:
        span.end = next_node_number()


def _check_like_first_pass(inputs: Inputs, is_synchronised: bool) -> None:
    """The node that asks for the second pass was made during the first."""
    node = running_node_number() if _spans else None
    if node is None:
        return
    spans = [s for s in tuple(_spans) if (s.holds(node) or s.end is None) and s.is_about(inputs)]
    was_local = any(span.holds(node) for span in spans)
    is_in_job = dist.is_available() and dist.is_initialized()
    differs = is_synchronised if was_local else bool(spans) and is_in_job
    if differs and not _is_nested_elsewhere(spans[0].thread):
        raise RuntimeError(
            "activation checkpointing is repeating a SyncBatchNorm's forward pass, but only one "
            "of the two passes is inside syncnorm.local, so the gradients would be wrong. Run "
            "forward and backward in the same `with syncnorm.local(model):` block"
        )


def _is_nested_elsewhere(thread: int) -> bool:
    """Whether this is a backward inside another, on a thread that numbers its own nodes."""
    return thread != threading.get_ident() and any(
        frame.f_globals.get("__name__") == "torch.autograd"
        for frame, _ in traceback.walk_stack(None)
    )

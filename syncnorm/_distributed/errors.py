"""The errors between ranks, and what their messages have in common."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from .binding import describe

CAUSES = """\
The usual causes:
- Only some ranks run this pass, as when rank 0 validates in training mode. Call model.eval(), \
or run a copy of the model, without its DDP wrapper, inside `with syncnorm.local(copy):`.
- The ranks take different branches, or drop layers at random. Run each layer on every rank, on an \
empty batch if need be.
- One rank has run out of data. Train inside `with ddp.join():`, or stop all ranks with \
ddp.join(throw_on_early_termination=True).
- One rank is in eval mode while the others train.
- One rank skips backward, as after a loss that is not finite. Skip it on all ranks or on none.
- A rank is slower than the timeout allows, or has died.
- The layers' communicator and another wait for each other. Try SYNCNORM_GROUP=shared."""
_OF_GLOO = re.compile("gloo|timed out|timeout|connection", re.IGNORECASE)  # They have no class.


class RankMismatchError(RuntimeError):
    """The ranks are not at the same collective. The message says which rank is where."""

    __module__ = "syncnorm"


def out_of_step(rank: int, problem: str) -> RankMismatchError:
    return RankMismatchError(f"syncnorm, on rank {rank}: {problem}\n{CAUSES}")


class UnavailableError(Exception):
    """Why an exchange or a group cannot be had."""


@contextmanager
def explained(identity: int, direction: int, channels: int) -> Iterator[None]:
    """Where the host itself waits for the other ranks, torch's error gains the layer and the
    causes. It keeps its class."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _OF_GLOO.search(str(error)):
            place = describe(identity, direction, channels)
            error.args = (f"syncnorm: the exchange at {place} has failed: {error}\n{CAUSES}",)
        raise

"""What every message about ranks that are out of step has in common."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

CAUSES = """\
The usual causes:
- Only some ranks run this pass, as when rank 0 validates in training mode. Call model.eval(), \
or run a copy of the model, without its DDP wrapper, inside `with syncnorm.local(copy):`.
- The ranks take different branches, or drop layers at random. Run each layer on every rank, on an \
empty batch if need be.
- One rank has run out of data. Train inside `with syncnorm.joinable(ddp).join():`, or stop all \
ranks with DDP.join(throw_on_early_termination=True).
- One rank is in eval mode while the others train.
- One rank skips backward, as after a loss that is not finite. Skip it on all ranks or on none.
- A rank is slower than the timeout allows, or has died.
- The layers' communicator and another wait for each other. Try SYNCNORM_GROUP=shared."""
_OF_GLOO = re.compile("gloo|timed out|timeout|connection", re.IGNORECASE)  # They have no class.


class RankMismatchError(RuntimeError):
    """The ranks are not at the same collective. The message says which rank is where."""

    __module__ = "syncnorm"


@contextmanager
def explained(place: Callable[[], str]) -> Iterator[None]:
    """Where the host itself waits for the other ranks, torch's error gains the layer and the
    causes. It keeps its class."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _OF_GLOO.search(str(error)):
            error.args = (f"syncnorm: the exchange at {place()} has failed: {error}\n{CAUSES}",)
        raise

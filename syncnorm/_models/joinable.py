"""What DDP's wrap does for a model with synchronised layers, on request."""

from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._distributed.ddp import review
from .._distributed.join import unpatched_layer
from .._torch.calls import uncompiled

_Model = TypeVar("_Model", bound=nn.Module)


def joinable(ddp: _Model) -> _Model:
    """Makes `ddp.join()`, and any `Join` that lists `ddp`, train on every batch. Returns `ddp`.

    That is done for you if the model has synchronised layers. Call it, on every rank, if they are
    only in a model outside DDP, such as a teacher.
    """
    model = uncompiled(ddp)
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"ddp must be a DistributedDataParallel, not {type(model).__name__}")
    if problem := unpatched_layer(model.module):
        raise ValueError(problem)
    review(model, model.module, is_asked=True)
    return ddp

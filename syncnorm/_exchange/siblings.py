"""Process groups of our own, each beside one of the user's. Only the members take part.

torch holds them, so they end with the default group.
"""

import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._torch import distributed
from . import names, timeouts
from .ballot import Ballot, UnavailableError
from .groups import CPU, Group

# Of the groups for the ranks that remain in a join, so many are kept for later epochs. A
# communicator takes GPU memory.
MOST_KEPT = 8

_Table = weakref.WeakValueDictionary[tuple[Any, ...], Any]
_lasting, _kept, _passing = _Table(), _Table(), _Table()


def is_possible(parent: Group) -> bool:
    """Not for a stand-in such as torch's fake group, nor one that another library manages."""
    if type(parent) is not dist.ProcessGroup or distributed.store_of(parent) is None:
        return False
    return any(name.startswith(("gloo", "nccl")) for name in _backends(parent).values())


def _backends(parent: Group) -> dict[str, str]:
    return dict(pair.split(":") for pair in dist.get_backend_config(parent).split(","))  # type: ignore[misc,unused-ignore]


def decline(parent: Group, reason: str) -> None:
    """For a rank that wants no group of all the parent's ranks: those that do must not wait."""
    if is_possible(parent):
        Ballot(parent, "group").post("ready", {"objection": reason})


def get(
    parent: Group, ranks: Sequence[int], device: int, is_short: bool, name: str | None
) -> Group:
    """Raises `UnavailableError` on all of the ranks, or on none. `is_short` says that some ranks
    have run out of data, and `name` is the layer's."""
    key = weakref.ref(parent), tuple(ranks), device
    for table in (_lasting, _kept, _passing):
        if (group := table.get(key)) is not None:
            return group
    if not is_possible(parent):
        raise UnavailableError("the group is not one of torch's own, on gloo or NCCL")
    ballot = Ballot(parent, "group", ranks, f"{names.called(name)}, where their group is made,")
    has_room = ballot.agree("ready", lambda: _check(parent, device))
    made: list[Group] = []
    ballot.agree("made", lambda: made.append(_make(parent, ballot, device)))
    timeouts.follow(made[0], parent)
    # The members decide now whether to keep it, as later some of them will not be there to ask.
    table = _lasting if not is_short else _kept if all(has_room) else _passing
    return table.setdefault(key, made[0])


def _check(parent: Group, device: int) -> bool:
    kind = "cpu" if device == CPU else "cuda"
    if not _backends(parent).get(kind, "").startswith(("gloo", "nccl")):
        raise UnavailableError(f"neither gloo nor NCCL serves the group's {kind} tensors")
    if device != CPU and torch.cuda.is_current_stream_capturing():
        raise UnavailableError("the first synchronised call is inside the capture of a CUDA graph")
    distributed.check_naming()
    return len(_kept) < MOST_KEPT


def _make(parent: Group, ballot: Ballot, device: int) -> Group:
    backend = _backends(parent)["cpu" if device == CPU else "cuda"]
    settings: dict[str, Any] = {"timeout": timedelta(seconds=timeouts.timeout_of(parent))}
    if backend.startswith("nccl"):
        # One block is enough for a few kilobytes, and finds room beside DDP's.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.min_ctas = options.config.max_ctas = 1
        distributed.set_options_timeout(options, settings["timeout"])
        settings |= {"pg_options": options, "device_id": torch.device("cuda", device)}
    name = f"{ballot.name}-{parent.group_name}"
    return distributed.new_group_named(name, ballot.ranks, backend=backend, **settings)


def release(in_step: bool) -> None:
    """Ends the groups that are not kept. Unless all their members call this now, it only forgets
    them, as NCCL may wait for the others."""
    for (*_, device), group in sorted(_passing.items(), key=lambda item: item[1].group_name):
        if in_step:
            if device != CPU:
                torch.cuda.synchronize(device)
            dist.destroy_process_group(group)
    _passing.clear()

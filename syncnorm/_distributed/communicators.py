"""Makes and ends our own process groups, each beside one of the user's. Only members take part."""

import contextlib
import functools
import threading
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._torch import distributed
from .ballot import Ballot, objection_in, outcome, wait_until
from .errors import UnavailableError
from .groups import CPU, Group

# Few blocks find room beside DDP's. A single one would leave NCCL one network card and one tree.
_MOST_BLOCKS = 8
_GRACE = 3.0  # Once a rank has failed, the others get so many seconds to end their set-up.


def backend_for(parent: Group, device: int) -> str | None:
    """None for a stand-in such as torch's fake group, or one that another library manages."""
    if type(parent) is not dist.ProcessGroup or distributed.store_of(parent) is None:
        return None
    backends = dict(pair.split(":") for pair in dist.get_backend_config(parent).split(","))  # type: ignore[misc,unused-ignore]
    name = backends.get("cpu" if device == CPU else "cuda", "")
    return name if name.startswith(("gloo", "nccl")) else None


def make(parent: Group, ballot: Ballot, device: int) -> Group:
    """Raises on all of the ballot's ranks, or on none: `UnavailableError` if they can go on.

    A rank that fails leaves the others waiting inside gloo or NCCL. So the set-up has a thread of
    its own, while this one listens for failures.
    """
    made: list[Group] = []
    mine: dict[str, Any] = {}
    attempt = functools.partial(_connect, parent, ballot, device, made)
    thread = threading.Thread(target=lambda: mine.update(outcome(attempt)), daemon=True)
    ballot.store = ballot.store.clone()  # A thread that waits in one keeps all others out.
    with distributed.next_group_named(ballot.name, thread):
        thread.start()
        wait_until(lambda: mine or objection_in(ballot.said("made")), ballot.timeout)
        thread.join(_GRACE)
    outcomes = ballot.gather("made", dict(mine))
    if all("result" in each for each in outcomes.values()):
        distributed.delete_setup_keys(made[0])
        ballot.gather("tidy", True)  # Until then, no rank may set a key there.
        return made[0]
    objection = objection_in(outcomes) or f"it has timed out after {ballot.timeout:g} s"
    if not all(outcomes.values()):
        raise RuntimeError(
            f"syncnorm cannot make the layers' process group: {objection}. With "
            "SYNCNORM_GROUP=shared the layers use the default group"
        )
    for group in made:
        end(group)
    if len(ballot.ranks) == parent.size():
        deed = "the layers share the default group, and so wait behind DDP's buckets"
        warnings.warn(f"{deed}, as syncnorm cannot make their own: {objection}", stacklevel=1)
    raise UnavailableError(objection)


def _connect(parent: Group, ballot: Ballot, device: int, made: list[Group]) -> None:
    backend, timeout = backend_for(parent, device) or "", timedelta(seconds=ballot.timeout)
    settings: dict[str, Any] = {"backend": backend, "timeout": timeout}
    if is_nccl := backend.startswith("nccl"):
        torch.cuda.set_device(device)
        settings |= distributed.nccl_settings_like(parent, timeout, _MOST_BLOCKS, device)
    made.append(dist.new_group(ballot.ranks, use_local_synchronization=True, **settings))
    if is_nccl:  # NCCL connects, and takes its memory, at the first call.
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(torch.zeros(1, dtype=torch.float64, device="cuda"), group=made[0])


def end(group: Any) -> None:
    """Ends it, or an exchange's, without waiting for other members. So none may have work on it."""
    with contextlib.suppress(RuntimeError):  # It has gone with the default group.
        if distributed.store_of(group := getattr(group, "group", group)) is not None:
            group.abort()
            dist.destroy_process_group(group)

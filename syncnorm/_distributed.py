"""All that syncnorm asks of torch.distributed."""

from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import finalize

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

Group: TypeAlias = "dist.ProcessGroup"

_AVAILABLE = dist.is_available()
STORE_ERRORS = (dist.DistStoreError, dist.DistNetworkError) if _AVAILABLE else ()

# Debug mode's hook, called before each collective with (group, layer, direction, channels).
watcher: Callable[[Group, str | None, str, int], None] | None = None

# By the group's id, for as long as it lives: quicker than a WeakKeyDictionary.
_nccl_calls: dict[int, tuple[Callable[..., Any], Any] | None] = {}


def resolve(process_group: Any) -> "Group | None":
    """The group to all-reduce over, or None for a local batch norm."""
    if process_group is None:
        # Reading WORLD makes torch.compile compile again once there is one. In torch 2.11 it
        # cannot tell that it is None.
        world = dist.group.WORLD if _AVAILABLE else None
        if world is None or (is_dynamo_compiling() and not dist.is_initialized()):
            return None
        return world if world.size() > 1 else None
    if isinstance(process_group, dist.ProcessGroup):
        return process_group
    if isinstance(process_group, tuple):
        return _restore(process_group)
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"rank {dist.get_rank()} is not a member of process_group: give each rank the group "
            "that it is in, as dist.new_subgroups() does"
        )
    raise TypeError(
        f"process_group must be a ProcessGroup or None, not {type(process_group).__name__} "
        "(from a DeviceMesh, take mesh.get_group(name))"
    )


def picklable(process_group: Any) -> Any:
    """A group cannot be saved, so the tuple of its ranks stands in for it."""
    if not (_AVAILABLE and isinstance(process_group, dist.ProcessGroup)):
        return process_group
    try:
        return tuple(ranks(process_group))
    except (KeyError, ValueError):  # The group has been destroyed, and its ranks forgotten.
        return ()


def _restore(saved_ranks: tuple[int, ...]) -> Group:
    world = dist.group.WORLD
    if world is not None and saved_ranks == tuple(range(world.size())):
        return world
    raise RuntimeError(
        f"this layer was saved with a process_group (ranks {list(saved_ranks)}), which a file "
        "cannot hold. Call convert_sync_batchnorm(model, process_group) with the group to use "
        "now, or set layer.process_group = None for the default group"
    )


def ranks(group: Group) -> list[int]:
    """The global ranks of a group's members."""
    return dist.get_process_group_ranks(group)


def _nccl_call(group: Group, tensor: Tensor) -> tuple[Callable[..., Any], Any] | None:
    """The all-reduce of the group's own NCCL backend, with its options.

    This is where dist.all_reduce ends up, so the watchdog, timeouts and flight recorder all see
    it; but the way there takes longer than the rest of the layer's forward.
    """
    if type(group) is not dist.ProcessGroup or not hasattr(group, "_get_backend"):
        return None
    backend: Any = group._get_backend(tensor.device)
    if type(backend) is not getattr(dist, "ProcessGroupNCCL", None):
        return None
    options = dist.AllreduceOptions()
    options.asyncOp = False  # On the current stream, with no events.
    return backend.allreduce, options


def all_reduce(
    sums: Tensor, group: Group, layer: str | None, direction: str, is_eager: bool = True
) -> None:
    """Adds up a 2C+1 buffer over the group, in place. Unless `is_eager`, a tracer can see it."""
    if watcher is not None:
        watcher(group, layer, direction, sums.numel() // 2)
    if is_eager and sums.is_cuda:
        try:
            call = _nccl_calls[id(group)]
        except KeyError:
            call = _nccl_calls[id(group)] = _nccl_call(group, sums)
            finalize(group, _nccl_calls.pop, id(group), None).atexit = False
        if call is not None:
            work = call[0]([sums], call[1])
            if work is not None:
                work.wait()
            return
    dist.all_reduce(sums, group=group)

"""Which group a layer asks for. Its `Job` finds the one that then carries its sums."""

from typing import Any, TypeAlias

import torch.distributed as dist

from .._torch.distributed import group_named

Group: TypeAlias = "dist.ProcessGroup"
DEFAULT = "default"  # What a layer without a group of its own asks for.
Asked: TypeAlias = "dist.ProcessGroup | str"
CPU = -1  # As a device's index.

AVAILABLE = dist.is_available()
STORE_ERRORS = (dist.DistStoreError, dist.DistNetworkError) if AVAILABLE else ()


def parent(asked: Asked) -> Group:
    """The group that the user has made."""
    group = dist.group.WORLD if isinstance(asked, str) else asked
    if group is None:
        raise RuntimeError("the default process group has been destroyed")
    return group


def is_alone(asked: "Asked | None") -> bool:
    return asked is None or parent(asked).size() == 1


def name_of(asked: Asked) -> str:
    """A graph can hold a group's name, but not the group."""
    return asked if isinstance(asked, str) else asked.group_name


def named(name: str) -> Asked:
    """Undoes `name_of`. An alias has the name after its last @."""
    name = name.rpartition("@")[2]
    return DEFAULT if name == DEFAULT else group_named(name)


def check_type(process_group: Any) -> None:
    """A rank that is no member of the group may still build the model."""
    if process_group is None or isinstance(process_group, (dist.ProcessGroup, tuple)):
        return
    if type(process_group) is not int or process_group != dist.GroupMember.NON_GROUP_MEMBER:
        raise TypeError(
            f"process_group must be a ProcessGroup or None, not {type(process_group).__name__}. "
            "For groups of a given size, take the first result of dist.new_subgroups(size), and "
            "from a DeviceMesh, mesh.get_group(name)"
        )


def picklable(process_group: Any) -> Any:
    """A group cannot be saved, so the tuple of its ranks stands in for it."""
    if not (AVAILABLE and isinstance(process_group, dist.ProcessGroup)):
        return process_group
    try:
        return tuple(ranks(process_group))
    except (KeyError, ValueError):  # The group has been destroyed, and its ranks forgotten.
        return ()


def restore(saved_ranks: tuple[int, ...]) -> Group:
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

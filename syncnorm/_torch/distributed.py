"""The private parts of torch.distributed. Each answers None where torch no longer has it."""

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CHANGED = AttributeError, TypeError


def _backend(group: Any, device: str) -> Any:
    try:
        return group._get_backend(torch.device(device))
    except (*_CHANGED, RuntimeError):
        return None


def _cuda_backend(group: Any) -> Any:
    return _backend(group, "cuda")


def is_nccl(group: Any) -> bool:
    """Whether the group's CUDA tensors go to NCCL, by whatever class."""
    backend = _cuda_backend(group)
    return "nccl" in (group if backend is None else backend).name().lower()


def nccl_backend(group: Any) -> Any:
    """The group's ProcessGroupNCCL, unless it has another or something is wrapped around it."""
    backend = _cuda_backend(group) if type(group) is dist.ProcessGroup else None
    plain = [getattr(dist, name, None) for name in ("ProcessGroupNCCL", "ProcessGroupNCCL2")]
    return backend if type(backend) in plain else None


def communicator_getter(group: Any) -> Callable[[], int] | None:
    """It gives the communicator for the current device, or 0 if torch must make the next call.
    It raises once the group is aborted or destroyed."""
    backend = nccl_backend(group)
    try:
        if type(backend._comm_ptr()) is not int:
            return None
        return _checked(backend) if type(backend).__name__.endswith("2") else backend._comm_ptr
    except _CHANGED:
        return None


def _checked(backend: Any) -> Callable[[], int]:
    """ProcessGroupNCCL2 has one communicator, whatever the device, and gives it without a check.
    It sets its error before it frees that, and afterwards gives 0."""
    get_error, get_communicator = backend.get_error, backend._comm_ptr
    success, is_first, has_had_one = type(get_error()).SUCCESS, True, False

    def communicator() -> int:
        nonlocal is_first, has_had_one
        if is_first:  # torch's call checks the device.
            is_first = False
            return 0
        pointer = get_communicator()
        if get_error() != success or (has_had_one and not pointer):
            raise dist.DistBackendError("the process group has been aborted or destroyed")
        has_had_one = bool(pointer)
        return pointer

    return communicator


def nccl_variable(name: str) -> str:
    """Of torch's. It also reads the older names, which lack the first word."""
    older = "" if name.endswith("NAN_CHECK") else os.environ.get(name.removeprefix("TORCH_"), "")
    return os.environ.get(name, older)


def is_set(variable: str) -> bool:
    return nccl_variable(variable).lower() in ("1", "y", "yes", "t", "true")


def timeout_of(group: Any) -> float:
    """In seconds, as it stands now."""
    backend = _cuda_backend(group) or _backend(group, "cpu")
    backend = getattr(backend, "wrapped_pg", backend)
    try:
        return backend.options._timeout.total_seconds()
    except (*_CHANGED, RuntimeError):
        return dist.default_pg_timeout.total_seconds()


def set_timeout(group: Any, timeout: timedelta) -> None:
    c10d = dist.distributed_c10d
    with contextlib.suppress(*_CHANGED, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)


def set_options_timeout(options: Any, timeout: timedelta) -> None:
    """torch warns if the two that it is given differ."""
    with contextlib.suppress(*_CHANGED):
        options._timeout = timeout


def on_extension(note: Callable[[timedelta], None]) -> None:
    """Has `note` told whenever the default group's timeout is extended for a while, which torch
    gives no way to read."""

    def noting(extend: Callable[..., None]) -> Callable[..., None]:
        def wrapper(owner: Any, timeout: timedelta) -> None:
            if owner is dist.group.WORLD or owner is _cuda_backend(dist.group.WORLD):
                note(timeout)
            extend(owner, timeout)

        return wrapper

    for owner in (dist.ProcessGroup, getattr(dist, "ProcessGroupNCCL", None)):
        if extend := getattr(owner, "_add_ephemeral_timeout", None):
            owner._add_ephemeral_timeout = noting(extend)  # type: ignore[union-attr,method-assign]


def store_of(group: Any) -> Any:
    """None for a group that another library manages, such as torchft's."""
    try:
        dist.get_process_group_ranks(group)
        if hasattr(group, "get_group_store"):
            return group.get_group_store()
        return dist.distributed_c10d._get_process_group_store(group)  # Before torch 2.9.
    except (*_CHANGED, KeyError, ValueError, RuntimeError):
        return None


_naming = threading.local()
_OURS = "syncnorm-"


@functools.cache
def check_naming() -> None:
    """torch names a group by how many this rank has made, so one that only some ranks make would
    give the user's later groups different names on different ranks. Ours are left uncounted."""
    c10d = dist.distributed_c10d
    count_and_name, names = c10d._process_group_name, c10d._world.pg_names

    def name(*args: Any, **kwargs: Any) -> Any:
        if wanted := getattr(_naming, "name", None):
            return wanted
        ours = {group: names.pop(group) for group in [*names] if names[group].startswith(_OURS)}
        try:
            return count_and_name(*args, **kwargs)
        finally:
            names.update(ours)

    c10d._process_group_name = name


def new_group_named(name: str, ranks: list[int], **settings: Any) -> Any:
    """Only its members call this. With a device bound to the default group, torch would split
    that group's communicator, which takes all of its ranks."""
    assert name.startswith(_OURS)
    world: Any = dist.group.WORLD
    bound, world.bound_device_id, _naming.name = world.bound_device_id, None, name
    try:
        return dist.new_group(ranks, use_local_synchronization=True, **settings)
    finally:
        world.bound_device_id, _naming.name = bound, None


def point_name(name: str, group: Any) -> None:
    """From now on, traced collectives on `name` go to the group."""
    dist.distributed_c10d._unregister_process_group(name)  # type: ignore[arg-type,unused-ignore]
    dist.distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type,unused-ignore]


def reserve_name(name: str, group: Any) -> None:
    """A compiler may look the name up before the graph has run."""
    try:
        group_named(name)
    except RuntimeError:
        point_name(name, group)


def group_named(name: str) -> Any:
    try:
        return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type,unused-ignore]
    except _CHANGED as error:
        raise RuntimeError(
            f"syncnorm cannot find a process group by its name in torch {torch.__version__}, so "
            "a synchronised layer cannot be compiled"
        ) from error


def traceable_all_reduce(tensor: Tensor, name: str) -> Tensor:
    """The sum over the group of that name, by ops that torch's compilers know as a collective."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(tensor, "sum", name))


def is_sharded(module: object) -> bool:
    """Whether FSDP has taken over the module, and so holds on to the layers in it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))

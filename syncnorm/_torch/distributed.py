"""The private parts of torch.distributed. If a backend's goes, calls go through torch with the
default timeout. If one of the tables of groups goes, the first synchronised call raises."""

import contextlib
import copy
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CHANGED = AttributeError, TypeError
_c10d: Any = getattr(dist, "distributed_c10d", None)


def _backend(group: Any, device: str = "cuda") -> Any:
    try:
        return group._get_backend(torch.device(device))
    except (*_CHANGED, RuntimeError):
        return None


def is_nccl(group: Any) -> bool:
    """Whether the group's CUDA tensors go to NCCL, by whatever class."""
    backend = _backend(group)
    return "nccl" in (group if backend is None else backend).name().lower()


def nccl_backend(group: Any) -> Any:
    """The group's ProcessGroupNCCL, unless it has another or something is wrapped around it."""
    backend = _backend(group) if type(group) is dist.ProcessGroup else None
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
    backend = _backend(group) or _backend(group, "cpu")
    backend = getattr(backend, "wrapped_pg", backend)
    try:
        return backend.options._timeout.total_seconds()
    except (*_CHANGED, RuntimeError):
        return dist.default_pg_timeout.total_seconds()


def set_timeout(group: Any, timeout: timedelta) -> None:
    with contextlib.suppress(*_CHANGED, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (getattr(_c10d, "set_timeout", None) or _c10d._set_pg_timeout)(timeout, group)


def follow_timeout(group: Any, parent: Any) -> None:
    """Before a call through torch on a group of ours, as the user may have changed the parent's."""
    if group is not parent and (seconds := timeout_of(parent)) != timeout_of(group):
        set_timeout(group, timedelta(seconds=seconds))


@contextlib.contextmanager
def noting_extensions(note: Callable[[float], None]) -> Iterator[None]:
    """Inside, `note` is told the seconds by which the default group's timeout is extended for a
    while, which torch gives no way to read."""

    def extend(original: Callable[..., None], owner: Any, timeout: timedelta) -> None:
        if owner is dist.group.WORLD or owner is _backend(dist.group.WORLD):
            note(timeout.total_seconds())
        original(owner, timeout)

    with contextlib.ExitStack() as undo:
        for cls in (dist.ProcessGroup, getattr(dist, "ProcessGroupNCCL", object)):
            if stored := vars(cls).get(name := "_add_ephemeral_timeout"):
                undo.callback(setattr, cls, name, stored)
                setattr(cls, name, lambda *call, f=getattr(cls, name): extend(f, *call))  # noqa: B008
        yield


def store_of(group: Any) -> Any:
    """None for a group that another library manages, such as torchft's."""
    return _c10d._world.pg_map.get(group, (None, None))[1]


def delete_setup_keys(group: Any) -> None:
    """Those by which the ranks have found each other. torch 2.8 cannot list them."""
    store = store_of(group)
    if group.rank() == 0 and not is_set("TORCH_GLOO_LAZY_INIT"):
        with contextlib.suppress(*_CHANGED, RuntimeError):
            for key in store.list_keys():
                store.delete_key(key)


class _Ranks(dict[int, int]):
    """Unlike a plain dict, it can have a finaliser."""


def when_destroyed(group: Any, end: Callable[[], None]) -> None:
    """torch has no hook for that, but drops its table of the group's ranks. Scripts and models may
    hold the group itself for longer."""
    tables, owner = _c10d._world.pg_group_ranks, group
    if group in tables:
        owner = tables[group] = _Ranks(tables[group])
    weakref.finalize(owner, end).atexit = False


def nccl_settings_like(parent: Any, timeout: timedelta, blocks: int, device: int) -> dict[str, Any]:
    """For `new_group`: the parent's options, with at most so many blocks and no least number."""
    backend, fresh = _backend(parent), dist.ProcessGroupNCCL.Options()
    backend = getattr(backend, "wrapped_pg", backend)
    options = copy.copy(getattr(backend, "options", fresh))
    options.is_high_priority_stream, options._timeout, options.split_from = True, timeout, None
    most, options.config.min_ctas = options.config.max_ctas, fresh.config.min_ctas
    options.config.max_ctas = min(most, blocks) if most > 0 else blocks
    # ProcessGroupNCCL2 must be told its device. The older class would then connect with the GIL.
    is_newer = type(backend).__name__.endswith("2")
    return {"pg_options": options, "device_id": torch.device("cuda", device) if is_newer else None}


@contextlib.contextmanager
def next_group_named(name: str, thread: threading.Thread) -> Iterator[None]:
    """Inside, that thread makes a group with its members alone. torch would name it by how many
    this rank has made, and split the communicator of a default group that has a device."""
    world, count_and_name = _c10d.GroupMember.WORLD, _c10d._process_group_name

    def named(*args: Any, **kwargs: Any) -> Any:
        return name if threading.current_thread() is thread else count_and_name(*args, **kwargs)

    bound, world.bound_device_id, _c10d._process_group_name = world.bound_device_id, None, named
    try:
        yield
    finally:
        world.bound_device_id, _c10d._process_group_name = bound, count_and_name


class _Names(dict[Any, str]):
    def __len__(self) -> int:
        return sum(not name.startswith("syncnorm-") for name in self.values())


def leave_our_groups_uncounted(until: contextlib.ExitStack) -> None:
    """Older torch hashes the length of its table of names into the name of the user's next group.
    With a group of ours on only some ranks, they would never find each other."""
    if type(_c10d._pg_names) is dict and "pg_names" in _c10d._hash_ranks_to_str.__code__.co_names:
        _c10d._pg_names = _Names(_c10d._pg_names)
        until.callback(lambda: setattr(_c10d, "_pg_names", {**_c10d._pg_names}))


@functools.cache
def _nobody() -> Any:
    """A group whose all-reduce leaves its tensors as they are."""

    class Nobody(dist.ProcessGroup):
        def allreduce(self, tensors: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
            future: Any = torch.futures.Future()
            future.set_result(tensors)
            return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined,unused-ignore]

    return Nobody(0, 1)  # type: ignore[call-arg,arg-type,unused-ignore]


def point_name(name: str, group: Any) -> None:
    """From now on, traced collectives on `name` go to the group, or with None to no rank."""
    group = _nobody() if group is None else group
    _c10d._unregister_process_group(name)
    _c10d._register_process_group(name, group)


def reserve_name(name: str, group: Any) -> None:
    """A compiler may look the name up before the graph has run."""
    try:
        group_named(name)
    except RuntimeError:
        point_name(name, group)


def group_named(name: str) -> Any:
    return _c10d._resolve_process_group(name)


def traceable_all_reduce(tensor: Tensor, name: str) -> Tensor:
    """The sum over the group of that name, by ops that torch's compilers know as a collective."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(tensor, "sum", name))

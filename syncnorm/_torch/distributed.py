"""The private parts of torch.distributed. Each answers None where torch no longer has it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CHANGED = AttributeError, TypeError


def _cuda_backend(group: Any) -> Any:
    try:
        return group._get_backend(torch.device("cuda"))
    except (*_CHANGED, RuntimeError):
        return None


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


def timeout_of(group: Any) -> float:
    """In seconds, as it stands now."""
    backend = _cuda_backend(group)
    backend = getattr(backend, "wrapped_pg", backend)
    try:
        return backend.options._timeout.total_seconds()
    except (*_CHANGED, RuntimeError):
        return dist.default_pg_timeout.total_seconds()


def store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)  # Before torch 2.9.


def group_named(name: str) -> Any:
    """A graph can hold a group's name, but not the group."""
    try:
        return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type,unused-ignore]
    except _CHANGED as error:
        raise RuntimeError(
            f"syncnorm cannot find a process group by its name in torch {torch.__version__}, so "
            "a synchronised layer cannot be compiled"
        ) from error


def traceable_all_reduce(tensor: Tensor, group: Any) -> Tensor:
    """The sum over the group, by the ops that torch's compilers know as a collective."""
    try:
        ops = torch.ops._c10d_functional
        return ops.wait_tensor(ops.all_reduce(tensor, "sum", group.group_name))
    except _CHANGED:
        dist.all_reduce(tensor, group=group)
        return tensor


def is_joining(ddp: Any) -> bool:
    """Whether a DDP model is inside `join()`."""
    return bool(getattr(getattr(ddp, "_join_config", None), "enable", False))


# DDP's method that refuses nn.SyncBatchNorm on the CPU. It does nothing else.
DDP_CPU_CHECK = "_passing_sync_batchnorm_handle"


def is_sharded(module: object) -> bool:
    """Whether FSDP has taken over the module, and so holds on to the layers in it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))

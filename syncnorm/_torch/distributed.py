"""The private parts of torch.distributed. Each answers None where torch no longer has it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CHANGED = AttributeError, TypeError


def nccl_backend(group: Any) -> Any:
    """The group's own NCCL backend, unless it has another or something is wrapped around it."""
    if type(group) is not dist.ProcessGroup:
        return None
    try:
        backend = group._get_backend(torch.device("cuda"))
    except (*_CHANGED, RuntimeError):
        return None
    return backend if type(backend) is getattr(dist, "ProcessGroupNCCL", None) else None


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

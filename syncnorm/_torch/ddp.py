"""The private parts of DDP and of Join. If one goes, its use raises."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

# DDP's method that refuses nn.SyncBatchNorm on the CPU. It does nothing else, and both the
# constructor and unpickling call it.
CPU_CHECK = "_passing_sync_batchnorm_handle"
START_OF_FORWARD, END_OF_FORWARD = "_pre_forward", "_post_forward"
FSDP_CHILD, FIRST, LAST = "_fsdp_wrapped_module", 2**64 - 1, 0


def running_ddp() -> Any:
    """The DDP model whose module is in its forward, or None."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)


def join_settings(ddp: Any) -> tuple[bool, bool]:
    """Of its last `Join`: `enable` and `throw_on_early_termination`."""
    return ddp._join_config.enable, ddp._join_config.throw_on_early_termination


def is_traced_whole(ddp: Any) -> bool:
    """With the Python reducer, the start and the end of forward do nothing, and are traced."""
    return getattr(ddp, "_use_python_reducer", False)


def unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile leaves it alone. Unlike `torch.compiler.disable`, this imports nothing yet."""
    return torch._disable_dynamo(function)


def on_next_join(take: Callable[[Any], None], hook: object) -> None:
    """Gives `take` the `Join` whose constructor has asked for `hook`, which is not told of it."""
    before = Join._set_joinable_configs

    def once(join: Join) -> None:
        put_back()
        take(join)
        before(join)

    def restore() -> None:
        if Join._set_joinable_configs is once:
            Join._set_joinable_configs = before  # type: ignore[method-assign]

    Join._set_joinable_configs = once  # type: ignore[method-assign,assignment]
    put_back = weakref.finalize(hook, restore)  # Also if no constructor gets that far.


def share_after_join(ddp: Any, tensors: list[Tensor]) -> None:
    """From the rank that DDP has just taken the parameters from."""
    if tensors:
        ddp._distributed_broadcast_coalesced(tensors, 2**28, ddp._authoritative_rank)


def number(nodes: Iterable[Any], place: int) -> None:
    """Autograd runs the ready node with the highest number first. Accumulators have `FIRST`."""
    for node in nodes:
        node._set_sequence_nr(place)

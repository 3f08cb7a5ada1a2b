"""The private parts of DistributedDataParallel and of Join. Without one, its feature is off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

# DDP's method that refuses nn.SyncBatchNorm on the CPU. It does nothing else.
CPU_CHECK = "_passing_sync_batchnorm_handle"
END_OF_FORWARD = "_post_forward"

Around = Callable[[Any, Callable[[], Any]], Any]


def running_ddp() -> Any:
    """The DDP model whose module is in its forward, or None."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)


def is_joining(ddp: Any) -> bool:
    """Whether a DDP model is inside `join()`, or has been."""
    return bool(getattr(getattr(ddp, "_join_config", None), "enable", False))


def trains_on_in_join(ddp: Any) -> bool:
    return is_joining(ddp) and not ddp._join_config.throw_on_early_termination


def joinables_of(join: Any) -> list[Any]:
    return join._joinables


def wrapped(method: Callable[..., Any], around: Around) -> Callable[..., Any]:
    """A part of DDP's forward that runs as `around(ddp, the part)`, unseen by torch.compile. With
    the Python reducer those parts do nothing, and Dynamo must be able to trace them."""
    unseen = torch._disable_dynamo(around)

    @functools.wraps(method)
    def wrapper(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(ddp, "_use_python_reducer", False):
            return method(ddp, *args, **kwargs)
        return unseen(ddp, functools.partial(method, ddp, *args, **kwargs))

    return wrapper


def wrap_start_of_forward(around: Around) -> None:
    if method := getattr(DistributedDataParallel, "_pre_forward", None):
        DistributedDataParallel._pre_forward = wrapped(method, around)  # type: ignore[method-assign]


@contextlib.contextmanager
def receiving_gradients(ddp: Any) -> Iterator[None]:
    """A rank that has finished adds zeros to DDP's buckets, and drops the totals. Inside, they
    become its gradients, as its part of a sharded optimiser steps with them."""

    def all_reduce_buckets() -> None:
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
        for bucket, work in [(each, ddp.reducer._run_comm_hook(each)) for each in buckets]:
            result, parameters = work.wait(), bucket.parameters()
            total = result if isinstance(result, torch.Tensor) else result[0]
            for each, values in zip(
                parameters, total.split([p.numel() for p in parameters]), strict=True
            ):
                strides = torch.empty_like(each, device="meta").stride()  # As DDP lays it out.
                each.grad = values.as_strided(each.shape, strides).to(each.dtype)

    before = {each: each.grad for each in ddp.parameters()}
    vars(ddp)["_match_all_reduce_for_bwd_pass"] = all_reduce_buckets
    try:
        yield
    finally:
        del vars(ddp)["_match_all_reduce_for_bwd_pass"]
        for each, gradient in before.items():
            each.grad = gradient

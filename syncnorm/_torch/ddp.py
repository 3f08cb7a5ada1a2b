"""The private parts of DistributedDataParallel and of Join. Without one, its feature is off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel, distributed
from torch.utils._pytree import tree_leaves

# DDP's method that refuses nn.SyncBatchNorm on the CPU. It does nothing else.
CPU_CHECK = "_passing_sync_batchnorm_handle"
START_OF_FORWARD, END_OF_FORWARD = "_pre_forward", "_post_forward"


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


def wrapped(method: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    """A part of DDP's forward that runs as `around(ddp, the part, its arguments)`, unseen by
    torch.compile. With the Python reducer those parts do nothing, and Dynamo must trace them."""
    unseen = torch._disable_dynamo(around)

    @functools.wraps(method)
    def wrapper(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(ddp, "_use_python_reducer", False):
            return method(ddp, *args, **kwargs)
        return unseen(ddp, functools.partial(method, ddp, **kwargs), *args)

    return wrapper


def wrap_for_good(name: str, around: Callable[..., Any]) -> None:
    if method := getattr(DistributedDataParallel, name, None):
        setattr(DistributedDataParallel, name, wrapped(method, around))


def first_bucket(ddp: Any) -> list[Tensor]:
    """Its parameters. DDP starts its buckets in their order, so all wait for this one."""
    try:
        return ddp.reducer._get_zeros_like_grad_buckets()[0].parameters()
    except (AttributeError, IndexError, RuntimeError):
        return []


def passes_one_node(output: Any) -> bool:
    """Whether DDP, looking for unused parameters, will send all of the output through one node of
    its own. It does not look into a dataclass."""
    leaves = {id(each) for each in tree_leaves(output)}
    tensors = [each for each in distributed._find_tensors(output) if each.requires_grad]
    return bool(tensors) and all(id(t) in leaves and t.grad_fn is not None for t in tensors)


def last_in_backward(parameter: Tensor) -> Tensor:
    """An empty tensor whose node autograd runs last. The parameter's gradient waits for that node,
    which adds nothing to it."""
    anchor = parameter.as_strided((0,), (1,))
    node: Any = anchor.grad_fn
    node._set_sequence_nr(0)
    node.register_prehook(functools.partial(_spare_hooks, parameter, node.next_functions[0][0]))
    return anchor


def _spare_hooks(parameter: Tensor, accumulator: Any, _: Any) -> None:
    """If nothing else has used the parameter, its hooks would be called without a gradient."""
    before = parameter._backward_hooks or {}
    for key, hook in list(before.items()):
        if getattr(hook, "func", None) is not _call_unless_none:
            before[key] = functools.partial(_call_unless_none, before, key, hook)
    if after := parameter._post_accumulate_grad_hooks:
        _hide_unless_accumulated(after, accumulator)


def _hide_unless_accumulated(hooks: dict[Any, Any], accumulator: Any) -> None:
    hidden: dict[Any, Any] = {}

    def hide(gradients: tuple[Any, ...]) -> None:
        if gradients[0] is None:
            hidden.update(hooks)
            hooks.clear()

    def restore(*_: Any) -> None:
        hooks.update(hidden)
        for handle in handles:
            handle.remove()

    handles = accumulator.register_prehook(hide), accumulator.register_hook(restore)


def _call_unless_none(hooks: dict[Any, Any], key: Any, hook: Any, gradient: Any) -> Any:
    if key in hooks:
        hooks[key] = hook
    return None if gradient is None else hook(gradient)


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

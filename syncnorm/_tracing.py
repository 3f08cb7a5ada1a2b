"""Who is watching a call. Tracers cannot see raw kernel launches, so each gets another route."""

import torch
from torch import Tensor
from torch.compiler import assume_constant_result, is_dynamo_compiling, is_exporting
from torch.fx import Proxy

from ._torch_private import count_dispatch_modes, is_jit_tracing, under_functorch


@assume_constant_result
def _is_really_exporting() -> bool:
    """Called for real, not traced: Dynamo in torch 2.11 takes is_exporting() to be always true."""
    return is_exporting()


def needs_torch_ops(input: object) -> bool:
    """Export, jit.trace, fx and torch.func get torch's own ops, which need no syncnorm to run."""
    if is_dynamo_compiling():
        return _is_really_exporting()
    return is_exporting() or is_jit_tracing() or isinstance(input, Proxy) or under_functorch()


def needs_custom_ops(input: Tensor) -> bool:
    """torch.compile, dispatch modes, tensor subclasses and meta tensors get our custom ops."""
    return (
        is_dynamo_compiling()
        or type(input) is not Tensor
        or count_dispatch_modes() > 0
        or input.is_meta
    )


def wants_double_backward() -> bool:
    """Inside a backward: whether it runs with `create_graph=True`."""
    return not is_dynamo_compiling() and torch.is_grad_enabled()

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


def is_unwatched(input: Tensor) -> bool:
    """Whether kernels can be launched directly. A call that is watched gets our custom ops, as
    under torch.compile, a dispatch mode, a tensor subclass or the meta device, or else torch's."""
    return not (
        is_dynamo_compiling()
        or type(input) is not Tensor
        or input.is_meta
        or count_dispatch_modes()
        or is_exporting()
        or is_jit_tracing()
        or under_functorch()
    )


def needs_torch_ops(input: object) -> bool:
    """Export, jit.trace, fx and torch.func get torch's own ops, which need no syncnorm to run."""
    if is_dynamo_compiling():
        return _is_really_exporting()
    return is_exporting() or is_jit_tracing() or isinstance(input, Proxy) or under_functorch()


def wants_double_backward() -> bool:
    """Inside a backward: whether it runs with `create_graph=True`."""
    return torch.is_grad_enabled() and not is_dynamo_compiling()

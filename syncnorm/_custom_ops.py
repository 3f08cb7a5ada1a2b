"""Registers a step as a custom op, which torch.compile puts in its graph as it is.

`torch.library.custom_op` would add Python wrappers for autograd that take longer than the step.
These ops need none: they run only inside an autograd.Function.
"""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("syncnorm", "FRAGMENT")
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides


def define(
    name: str, run: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Any:
    """The op `syncnorm::name`. Its schema comes from the annotations of `run`."""
    _library.define(name + torch.library.infer_schema(run, mutates_args=mutates), tags=_TAGS)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"syncnorm::{name}", fake, lib=_library)
    return getattr(torch.ops.syncnorm, name).default

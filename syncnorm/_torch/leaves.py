"""Has torch.fx record a layer as a leaf, so that its graph follows train(), eval() and groups."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from .modules import has_hooks


def is_traced_inside_a_model(layer: nn.Module, input: fx.Proxy) -> bool:
    return any(each is layer for each in _modules_below(getattr(input.tracer, "root", None)))


def _modules_below(root: nn.Module | None) -> list[nn.Module]:
    return [] if root is None else list(root.modules())[1:]


def record_call(
    layer: nn.Module,
    method: Callable[..., Any],
    function: Callable[..., Any],
    input: fx.Proxy,
    **kwargs: Any,
) -> Any:
    """For use in `method`, a forward that does what `function(layer, ...)` does.

    The tracer has already been through the layer's hooks and any forward around this one. Those
    must not run a second time, so such a layer is not recorded as a call of the module.
    """
    tracer: Any = input.tracer
    if type(layer).forward is method and not has_hooks(layer):
        return tracer.create_proxy("call_module", tracer.path_of_module(layer), (input,), kwargs)
    return tracer.create_proxy("call_function", function, (layer, input), kwargs)

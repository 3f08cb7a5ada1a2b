"""The layer norm's one entrance: finds the call's plan, or checks the call and picks its route."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import allow_in_graph, is_dynamo_compiling

from .._backend import on_device_of, warn_of_formulas
from .._checks import accumulator, check_distribution
from .._plan_cache import PlanCache
from .._torch.tensors import call_through, overriding
from .._torch.tracing import Route, is_plain_call, is_really_exporting, route, run_while_tracing
from . import formulas
from .autograd import LayerNormFunction, apply, native_function
from .call import Inputs, Options, Spec
from .checks import check_arguments, check_row_scale, check_settings
from .ops import TracedPlan
from .plan import EagerPlan, prepare


def _resized(plan: EagerPlan, inputs: tuple[Any, ...]) -> EagerPlan | None:
    """Only the C++ interpreter's guards need no call that has passed the gate."""
    spec, shape = plan.spec, tuple(inputs[0].shape)
    if plan.function is None:
        return None
    kept = max((dim + 1 for dim, size in enumerate(spec.scale_shape) if size != 1), default=0)
    resized = prepare(Spec(shape, *spec[1:-1], shape[:kept] + spec.scale_shape[kept:]))
    return resized if native_function(resized) else None


_plans = PlanCache(-1, _resized)


def dropout_residual_layer_norm(
    input: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    input_bias: Tensor | None = None,
    p: float = 0.0,
    eps: float = 1e-5,
    training: bool = True,
    mode: str = "upscale_in_train",
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    rms: bool = False,
    return_mask: bool = False,
    return_stats: bool = False,
    zero_centered_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    row_scale: Tensor | None = None,
) -> Any:
    """`layer_norm(z)` over the last dimension, for `z = residual + dropout(input + input_bias)`.

    Returns the output, or a tuple of: the output, `z` (`prenorm`), the boolean keep mask
    (`return_mask`), and the mean and rstd of each row (`return_stats`). See
    `FusedDropoutResidualLayerNorm` for the other arguments.
    """
    inputs = input, residual, weight, bias, input_bias, row_scale
    options = (
        p, eps, training, mode, prenorm, residual_in_fp32, rms, return_mask, return_stats,
        zero_centered_weight, out_dtype,
    )  # fmt: skip
    results = layer_norm(inputs, options)
    return results[0] if len(results) == 1 else tuple(results)


def layer_norm(inputs: Any, options: Any) -> list[Tensor]:
    """The results that the options ask for. The arguments are the records, or plain tuples of
    their fields, which are quicker to make."""
    if is_dynamo_compiling():  # It traces up to here, and records the rest as one node.
        if is_really_exporting():
            return _with_torch_ops(Inputs(*inputs), Options(*options), Route.TORCH_OPS)
        _record_as_one_node()
        return layer_norm_node((*inputs,), (*options,))
    for plan in _plans.alike(inputs, _key(inputs, options)) if is_plain_call() else ():
        results = plan.function and plan.function(plan, inputs, None, 0)
        if results or (plan.gate.knows(inputs) and (results := apply(plan, inputs))):
            return _asked_for(results, plan.spec.options)
    return _new_call(Inputs(*inputs), Options(*options))


def _key(inputs: Any, options: Any) -> tuple[Any, ...]:
    """Autocast decides which types a residual may have."""
    autocast = None
    if inputs[1] is not None:
        device = "cuda" if getattr(inputs[0], "is_cuda", False) is True else "cpu"
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return options, _is_for_backward(inputs), autocast


@run_while_tracing
def _record_as_one_node() -> None:
    allow_in_graph(layer_norm_node)


def layer_norm_node(inputs: tuple[Any, ...], options: tuple[Any, ...]) -> list[Tensor]:
    return layer_norm(inputs, options)


def _new_call(inputs: Inputs, options: Options) -> list[Tensor]:
    way = route(inputs)
    if way is not Route.TORCH_OPS and getattr(inputs.input, "is_nested", False):
        way = Route.FORMULAS
    if way in (Route.TORCH_OPS, Route.FORMULAS):
        return _with_torch_ops(inputs, options, way)
    if subclassed := overriding(inputs):
        return call_through(subclassed, lambda *t: layer_norm(t, options), inputs)
    check_arguments(inputs, options)
    if inputs.row_scale is not None:
        inputs = inputs._replace(row_scale=_by_leading_rows(inputs.row_scale, inputs.input))
    spec = Spec.of(inputs, options, _is_for_backward(inputs))
    if way is Route.CUSTOM_OPS:
        return _asked_for(LayerNormFunction.apply(*inputs, TracedPlan(spec)), options)
    with on_device_of(inputs.input):
        plan = prepare(spec)
        admitted = Inputs(*plan.gate.admit(inputs))
        _plans.add(admitted, _key(admitted, options), plan)
        return _asked_for(apply(plan, admitted), options)


def _by_leading_rows(row_scale: Tensor, input: Tensor) -> Tensor:
    """With the input's first dimensions and then ones, so that a division finds a row's scale."""
    if row_scale.requires_grad:
        row_scale = row_scale.detach()
    if row_scale.dtype not in (input.dtype, torch.float32):
        row_scale = row_scale.to(accumulator(input.dtype))
    sizes = [1] * (input.dim() - row_scale.dim()) + [*row_scale.shape]
    leading = max((dim + 1 for dim, size in enumerate(sizes) if size != 1), default=0)
    shape = *input.shape[:leading], *sizes[leading:]
    return row_scale if row_scale.shape == shape else row_scale.expand(shape)


def _is_for_backward(inputs: tuple[Any, ...]) -> bool:
    for tensor in inputs:
        if getattr(tensor, "requires_grad", None) is True:
            return torch.is_grad_enabled()
    return False


def _asked_for(results: tuple[Any, ...], options: Options) -> list[Tensor]:
    asked = [*results[:2]] if options.prenorm else [results[0]]
    if options.return_mask:
        asked.append(results[2])
    if options.return_stats:
        asked += results[3].view(2, *results[0].shape[:-1]).unbind()
    return asked


def _with_torch_ops(inputs: Inputs, options: Options, way: Route) -> list[Tensor]:
    check_settings(options.p, options.eps, options.mode, options.out_dtype)
    if isinstance(inputs.input, Tensor) and not inputs.input.is_nested:
        check_row_scale(inputs.row_scale, inputs.input)
    if way is Route.FORMULAS:
        check_distribution(inputs)
        warn_of_formulas(inputs.input)
    return formulas.forward(inputs, options)

"""The engine's one entrance: finds a call's plan, or checks the call and picks its route.

There are three routes. The *steps* run as a program. Under a compiler or a dispatch mode they are
*custom ops*. The norm's *formula* serves a graph that must run without syncnorm, and all that the
kernels cannot express.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import allow_in_graph, is_dynamo_compiling

from .._distributed import binding, debug, groups
from .._distributed.exchange import Detour, Exchange
from .._distributed.groups import Asked
from .._distributed.mismatch import NEEDS
from .._distributed.routing import TracedExchange, begin, known_exchange
from .._torch import tensors, tracing
from .._torch.autograd import in_backward, in_custom_forward
from .._torch.dynamo import is_our_capture
from . import ops
from .autograd import apply_in_python, connect, function_of
from .checks import as_number, check_call, check_distribution, warn_of_formulas
from .gate import fingerprint, has_strides
from .native import loader
from .norm import Norm, Spec
from .plan import cache, key_of, on_device, plan_of, remember

_norms: dict[str, Norm] = {}


def register(norm: Norm) -> Any:
    """Once for each norm, which it returns."""
    _norms[norm.name] = norm
    ops.define(norm)
    function_of(norm)  # Not later, as under a tracer: it tries a private name of torch.
    return norm


def call(
    norm: Norm, inputs: Any, options: Any, group: "Asked | None" = None, name: str | None = None
) -> Any:
    """The norm's output, or a tuple if it has several. `inputs` and `options` may be plain tuples
    of their records' fields, which are quicker to make. `name` is the layer's."""
    if is_dynamo_compiling():
        return _enter_graph(norm, inputs, options, group, name)
    if (result := _known_call(norm, inputs, options, group, name)) is not None:
        return result
    return _new_call(norm, norm.Inputs(*inputs), norm.Options(*options), group, name)


def _known_call(norm: Norm, inputs: Any, label: Hashable, group: Any, name: str | None) -> Any:
    """None unless the call is like one that has passed the checks. `label` holds its options."""
    native = loader.process.module  # As in `key_of`, less its call.
    try:
        key = (native.fingerprint if native else fingerprint)(inputs), norm, label
        plans = (known := cache.get(key)) or _resized(norm, inputs, label)
    except (IndexError, TypeError, RuntimeError):  # Bad arguments may have no hash or shape.
        return None
    for plan in plans:
        exchange, identity = None, 0
        if group is not None:
            # To set one up may take all ranks, so that waits for the checks.
            if (exchange := known_exchange(group, plan.device)) is None:
                return None
            exchange, identity = _link(norm, exchange, name, inputs)
        if (result := plan.enter(plan, inputs, exchange, identity)) is not None:
            if known is None:
                remember(key, plan)
            return result
    return None


def _key_of_kind(norm: Norm, inputs: Any, label: Hashable) -> Hashable:
    found: Any = fingerprint(inputs)
    return found and (len(found[0]), found[0][norm.width_dim], found[1:]), norm, label


def _resized(norm: Norm, inputs: Any, label: Hashable) -> list[Any]:
    """The plan of a checked call that differs only in its sizes, for this call's."""
    for other in cache.get(_key_of_kind(norm, inputs, label), ()):
        input, (_, device, types, options, *_) = inputs[0], other.spec
        if input.layout is torch.strided and norm.is_checked_for_good(input, options):
            sizes = tuple(input.shape), norm.strides(input, options, False)
            if has_strides(input, sizes[1]):
                spec = Spec(
                    norm, device, types, options, norm.needs_backward(inputs), False, *sizes
                )
                return [connect(plan_of(spec))]
    return []


def _own_tensor(norm: Norm, inputs: Any) -> Tensor | None:
    """One that tells this layer from others."""
    first, second = norm.marks_of(inputs)
    return first if second is None else second


def _link(norm: Norm, exchange: Exchange, name: str | None, inputs: Any) -> tuple[Exchange, int]:
    """The exchange and the identity of an eager call."""
    own = binding.tag(name) or binding.identify(None, _own_tensor(norm, inputs))
    identity = exchange.bits | own
    if not is_grad_enabled():
        return exchange, identity
    if inputs[0].requires_grad or tensors.is_wrapper(inputs[0]):
        return exchange, identity | NEEDS
    if norm.needs_backward(inputs):
        return exchange.without_input_gradient(identity)
    return exchange, identity


def _new_call(norm: Norm, inputs: Any, options: Any, group: Any, name: str | None) -> Any:
    input, options = inputs[0], norm.Options(*map(as_number, options))
    if tracing.is_recorded(input):
        return norm.formula(inputs, options, group is not None, True)
    if tracing.needs_formula(inputs):
        check_distribution(inputs)
        warn_of_formulas(input)
        return norm.formula(inputs, options, group is not None, False)
    if subclassed := tensors.overriding(inputs):
        return tensors.call_through(
            subclassed, lambda *t: call(norm, t, options, group, name), inputs
        )
    if tracing.needs_custom_ops(inputs):
        result = _as_custom_ops(norm, inputs, options, group, name)
    else:
        result = _as_program(norm, inputs, options, group, name)
    is_in_place = getattr(options, "inplace", False)
    return input.copy_(result) if is_in_place and result is not input else result


def _as_program(norm: Norm, inputs: Any, options: Any, group: Any, name: str | None) -> Any:
    label: Hashable = options
    if norm.screen is not None:
        inputs = norm.screen(inputs, options, group is not None, False)
        if in_backward() or in_custom_forward():  # The next such call must come here too.
            label = (options,)
        if (result := _known_call(norm, inputs, label, group, name)) is not None:
            return result
    given, options = check_call(norm, inputs, options, groups.is_alone(group))
    with on_device(given[0].device):
        plan = plan_of(norm.spec(given, options, norm.needs_backward(given), False))
        admitted = plan.part().gate.admit(given)
        connect(plan)
        if norm.is_checked_for_good(given[0], options):
            remember(key_of(norm, admitted, label), plan)
            remember(_key_of_kind(norm, admitted, label), plan, 1)
        exchange, identity = None, 0
        if group is not None:
            exchange = begin(group, plan.device, name, given[0].shape[norm.width_dim])
            exchange, identity = _link(norm, exchange, name, given)
        if (result := plan.enter(plan, admitted, exchange, identity)) is None:
            result = apply_in_python(plan, admitted, exchange, identity)
    plan.part().write_back(given, admitted)
    return result


def _as_custom_ops(norm: Norm, inputs: Any, options: Any, group: Any, name: str | None) -> Any:
    inputs, options = check_call(norm, inputs, options, groups.is_alone(group))
    input, spec = inputs[0], norm.spec(inputs, options, norm.needs_backward(inputs), True)
    exchange: Any = None
    identity, device = 0, input.device.index if input.is_cuda else groups.CPU
    if group is not None and tensors.is_traced(input):
        identity = spec.for_backward and (NEEDS if input.requires_grad else ops.MAY_SKIP)
        exchange = TracedExchange(group, device, identity == ops.MAY_SKIP)
    elif group is not None and not input.is_meta:
        # A mode on one rank must not take that rank to another exchange.
        with on_device(input.device):
            real = begin(group, device, name, spec.shape[norm.width_dim])
        exchange, identity = Detour(real), _link(norm, real, name, inputs)[1]
    return apply_in_python(ops.TracedPlan(spec), inputs, exchange, int(identity))


def _enter_graph(norm: Norm, inputs: Any, options: Any, group: Any, name: str | None) -> Any:
    """Dynamo traces up to here, and records the rest of the call as one node."""
    if tracing.is_really_exporting():
        return norm.formula(norm.Inputs(*inputs), norm.Options(*options), group is not None, True)
    if group is not None and debug.watcher is not None and not is_our_capture():
        eagerly = torch.compiler.disable(call, reason=debug.RUNS_EAGERLY)
        return eagerly(norm, inputs, options, group, name)
    _record_as_one_node()
    group = None if group is None else groups.name_of(group)
    return graph_node((*inputs,), (*options,), group, name, norm.name)


@tracing.run_while_tracing
def _record_as_one_node() -> None:
    allow_in_graph(graph_node)
    if not is_our_capture():
        binding.forget_tensors()


def graph_node(inputs: Any, options: Any, group: str | None, name: str | None, of: str) -> Any:
    """A call in Dynamo's graph, which holds only the names of its group and of its norm."""
    norm = _norms[of]
    if group is not None and name is None and not tensors.is_traced(inputs[0]):
        name = binding.name_by_tensor(_own_tensor(norm, inputs))  # The graph runs as it is.
    return call(norm, inputs, options, None if group is None else groups.named(group), name)

"""Batch norm's one entrance: finds the call's plan, or checks the call and picks its route."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import allow_in_graph, is_dynamo_compiling

from .._backend import on_device_of, warn_of_formulas
from .._checks import check_distribution
from .._distributed import binding, debug, groups
from .._distributed.groups import Asked
from .._distributed.routing import begin, known_exchange, link
from .._gate import has_strides
from .._plan_cache import PlanCache, Shortcuts
from .._torch.dynamo import is_our_capture
from .._torch.tensors import call_through, is_traced, overriding
from .._torch.tracing import Route, is_plain_pass, is_really_exporting, route, run_while_tracing
from . import formulas
from .activations import activate
from .autograd import SyncBatchNormFunction, apply, native_function
from .call import Add, Inputs, Options, Spec
from .checks import as_number, check_activation, check_arguments, check_mask, is_checked_for_good
from .layout import dense_strides
from .ops import traced_call
from .plan import EagerPlan, prepare, write_back
from .repeats import counted_once


def _resized(plan: EagerPlan, inputs: tuple[Any, ...]) -> EagerPlan | None:
    input, spec = inputs[0], plan.spec
    if input.layout is not torch.strided or not is_checked_for_good(input, spec.options):
        return None
    if plan.function is None and not _is_like_checked(inputs):  # C++ guards against those.
        return None
    if (strides := dense_strides(input)) != input.stride() and not has_strides(input, strides):
        return None
    resized = prepare(Spec(tuple(input.shape), strides, *spec[2:]))
    return resized if native_function(resized) or resized.gate.learns(inputs) else None


def _is_like_checked(inputs: tuple[Any, ...]) -> bool:
    """What the route and the checks look at besides forms and options."""
    if route(inputs) is not Route.EAGER:
        return False
    return not any(each is not None and each.requires_grad for each in inputs[4:])


_plans = PlanCache(1, _resized)
_shortcuts: Shortcuts[EagerPlan] = Shortcuts()  # Of plain passes alone.


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    process_group: Any = None,
    num_batches_tracked: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    inplace: bool = False,
    skip_nonfinite: bool = True,
    mask: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(input) + residual)`, with the statistics of all ranks together.

    In training, every rank of the group must make the call, and the running statistics and
    `num_batches_tracked` are updated in place. See `SyncBatchNorm` for the arguments.
    """
    batches = num_batches_tracked if training else None
    inputs = Inputs(input, weight, bias, residual, mask, running_mean, running_var, batches)
    options = Options(
        training, True, momentum, eps, activation, negative_slope, inplace, skip_nonfinite
    )
    return batch_norm(inputs, options, groups.resolve(process_group) if training else None, None)


def batch_norm(inputs: Any, options: Any, group: "Asked | None", name: str | None) -> Tensor:
    """`inputs` and `options` are the records, or plain tuples of their fields, which are quicker
    to make. `name` is the layer's."""
    if is_dynamo_compiling():
        return _enter_graph(inputs, options, group, name)
    if (plan := _shortcuts.get(inputs, options)) is not None:  # noqa: SIM102
        if (output := _try_plan(plan, inputs, group, name)) is not None:
            return output
    for plan in _plans.alike(inputs, options) if is_plain_pass() else ():
        if (output := _try_plan(plan, inputs, group, name)) is not None:
            if plan.function is not None:
                _shortcuts.add(inputs, options, plan)
            return output
    return _new_call(Inputs(*inputs), Options(*options), group, name)


def _try_plan(plan: EagerPlan, inputs: Any, group: "Asked | None", name: str | None) -> Any:
    """None unless the call is like the one that passed the checks for this plan."""
    exchange, identity = None, 0
    if group is not None:
        # To set one up may take all ranks, so that waits for the checks.
        if (exchange := known_exchange(group, plan.device)) is None:
            return None
        exchange, identity = link(exchange, name, inputs)
    if plan.function is not None:
        outputs = plan.function(plan, inputs, exchange, identity)
        return outputs and outputs[0]
    return apply(plan, Inputs(*inputs), exchange, identity) if plan.gate.knows(inputs) else None


def _is_transposed_sequence(input: Any) -> bool:
    """It is common, and the gate's copy of it would take the checks at each call."""
    if type(input) is not Tensor or input.layout is not torch.strided or input.is_nested:
        return False
    if input.dim() != 3 or input.is_contiguous() or not input.mT.is_contiguous():
        return False
    return (
        input.untyped_storage().nbytes()
        >= (input.storage_offset() + input.numel()) * input.itemsize
    )


def _new_call(inputs: Inputs, options: Options, group: "Asked | None", name: str | None) -> Tensor:
    way = route(inputs)
    if way is Route.EAGER and not options.inplace and _is_transposed_sequence(inputs.input):
        return batch_norm(inputs._replace(input=inputs.input.contiguous()), options, group, name)
    options = options._replace(momentum=as_number(options.momentum), eps=as_number(options.eps))
    if way in (Route.TORCH_OPS, Route.FORMULAS):
        return _with_torch_ops(inputs, options, group, way)
    if subclassed := overriding(inputs):
        return call_through(subclassed, lambda *t: batch_norm(t, options, group, name), inputs)
    counted = inputs
    if way is Route.EAGER:
        counted = counted_once(inputs, options, group is not None) if options.training else inputs
        for plan in _plans.alike(counted, options):  # As in a checkpoint's passes.
            if (output := _try_plan(plan, counted, group, name)) is not None:
                return output
    check_arguments(inputs, options, is_alone=groups.is_alone(group))
    input, batches = inputs.input, counted.num_batches_tracked
    if batches is not None and batches.dim():
        counted = counted._replace(num_batches_tracked=batches.view(()))
    spec = Spec.of(counted, options, torch.is_grad_enabled(), in_op=way is Route.CUSTOM_OPS)
    if spec.in_op:
        output = SyncBatchNormFunction.apply(*counted[:4], traced_call(spec, counted, group, name))
    else:
        with on_device_of(input):
            output = _plan_and_run(spec, counted, group, name)
    return input.copy_(output) if options.inplace and output is not input else output


def _plan_and_run(spec: Spec, inputs: Inputs, group: "Asked | None", name: str | None) -> Tensor:
    plan = prepare(spec)
    admitted = Inputs(*plan.gate.admit(inputs))
    if is_checked_for_good(inputs.input, spec.options):
        _plans.add(admitted, spec.options, plan)
    exchange, identity = None, 0
    if group is not None:
        exchange, identity = link(begin(group, plan.device, name, spec.shape[1]), name, inputs)
    output = apply(plan, admitted, exchange, identity)
    if spec.options.training:
        write_back(inputs, admitted)
    return output


def _with_torch_ops(inputs: Inputs, options: Options, group: "Asked | None", way: Route) -> Tensor:
    if options.training and not options.tracks:
        inputs = inputs.without_running()
    if way is Route.FORMULAS:
        check_distribution(inputs)
        warn_of_formulas(inputs.input)
    if group is not None:
        raise RuntimeError(
            "torch.export, ONNX export, torch.jit.trace, torch.func, forward-mode AD and DTensors "
            "cannot synchronise a SyncBatchNorm. Call model.eval() first, or for this rank's batch "
            "alone run inside `with syncnorm.local(model):`"
        )
    if way is Route.FORMULAS:
        check_arguments(inputs, options, is_alone=True)
        inputs = counted_once(inputs, options, False) if options.training else inputs
    else:  # A tracer's sizes are not numbers.
        check_activation(options.activation, options.negative_slope)
        if isinstance(inputs.input, Tensor):
            check_mask(inputs.mask, inputs.input)
    if not options.inplace:
        return formulas.forward(inputs, options)
    output = formulas.forward(inputs._replace(input=inputs.input.clone()), options)
    return inputs.input.copy_(output)


def _enter_graph(inputs: Any, options: Any, group: "Asked | None", name: str | None) -> Tensor:
    """Dynamo traces up to here, and records the rest of the call as one node."""
    if is_really_exporting():
        return _with_torch_ops(Inputs(*inputs), Options(*options), group, Route.TORCH_OPS)
    if group is not None and debug.watcher is not None and not is_our_capture():
        eagerly = torch.compiler.disable(batch_norm, reason=debug.RUNS_EAGERLY)
        return eagerly(inputs, options, group, name)
    _record_as_one_node()
    return batch_norm_node(
        (*inputs,), (*options,), None if group is None else groups.name_of(group), name
    )


@run_while_tracing
def _record_as_one_node() -> None:
    allow_in_graph(batch_norm_node)
    if not is_our_capture():
        binding.forget_tensors()


def batch_norm_node(
    inputs: tuple[Any, ...],
    options: tuple[Any, ...],
    group: str | None,
    name: str | None,
    add: tuple[bool, bool] | None = None,
) -> Tensor:
    """`add` is the one that fusion has folded in, if any."""
    if group is not None and name is None and not is_traced(inputs[0]):
        name = binding.name_by_tensor(Inputs(*inputs).own)  # Dynamo's graph runs as it is.
    asked = None if group is None else groups.named(group)
    if add is not None and not Add(*add).is_fusable(inputs[0], inputs[3]):
        return unfused(inputs, options, asked, name, Add(*add))
    return batch_norm(inputs, options, asked, name)


def unfused(inputs: Any, options: Any, group: "Asked | None", name: str | None, add: Add) -> Tensor:
    inputs, options = Inputs(*inputs), Options(*options)
    alone = inputs._replace(residual=None), options._replace(activation=None)
    total = add.run(batch_norm(*alone, group, name), inputs.residual)
    return activate(total, options.activation, options.negative_slope)

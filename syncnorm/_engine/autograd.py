"""Connects a plan to autograd: by a node of the C++ interpreter, or by one in Python."""

import functools
from collections.abc import Sequence
from itertools import repeat
from operator import is_not
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .._distributed.mismatch import is_backward_needed
from .._torch.autograd import direct_apply
from .._torch.tensors import is_traced
from .checks import warn_of_formulas
from .gate import is_beyond_kernels
from .norm import Norm
from .plan import Plan, argument_names


class _Function(torch.autograd.Function):
    """The tensors that can get a gradient are given twice: in `call`, and again for autograd."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], input: Any, *_: Any) -> Any:
        plan, forward, inputs, exchange, identity = call
        norm, results = plan.spec.norm, forward.run(inputs, exchange, identity)
        if results[0] is input:
            ctx.mark_dirty(input)
        count = len(norm.outputs)
        ctx.save_for_backward(*results[count:-1])
        ctx.call, ctx.kept = (plan, exchange, identity), results[-1]
        if count == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        if constants := [each for each in results[norm.differentiable : count] if each is not None]:
            ctx.mark_non_differentiable(*constants)
        if results[1] is results[0]:
            return results[0], results[0].detach(), *results[2:count]
        return (*results[:count],)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        gradients = gradients[: ctx.call[0].spec.norm.differentiable]
        tensors = *gradients, *ctx.saved_tensors, ctx.kept
        return None, *_backward(*ctx.call, ctx.needs_input_grad[1:], *tensors)


def _backward(plan: Any, exchange: Any, identity: int, needs: Any, *tensors: Any) -> Sequence[Any]:
    """`tensors` are the outputs' gradients, the saved tensors and the kept one."""
    spec = plan.spec
    given = (*map(is_not, tensors[: spec.norm.differentiable], repeat(None)),)
    if not given[0]:  # Other outputs, or other ranks, need this backward all the same.
        shape, _, dtype = spec.norm.forms(spec)[spec.norm.outputs[0]]
        tensors = torch.zeros(shape, dtype=dtype, device=spec.device), *tensors[1:]
    is_constant = not (exchange is None or needs[0] or is_traced(tensors[-1]))
    if is_constant := is_constant and not is_backward_needed(tensors[-1], identity):
        exchange = None
    part = plan.parts.get((needs, given, None, ())) or plan.part(needs, given)
    needs_formulas = torch.is_grad_enabled()
    if not part.gate.passes(tensors):
        if is_beyond_kernels(tensors, spec.in_op):
            _check_alone(exchange)
            warn_of_formulas(tensors[0])
            needs_formulas = True
        elif not needs_formulas:
            part = plan.part_for(needs, given, None, tensors)
            tensors = part.gate.admit(tensors)
    if not needs_formulas:
        return part.run(tensors, exchange, identity)
    named = SimpleNamespace(**dict(zip(argument_names(spec.norm, False), tensors, strict=True)))
    return spec.norm.gradients(plan, named, needs, (exchange, identity, is_constant))


def _check_alone(exchange: Any) -> None:
    if exchange is not None:
        raise RuntimeError(
            "a synchronised layer got a gradient or a saved tensor that cannot be sent to other "
            "ranks: one that is batched, has a forward-mode tangent, or wraps other tensors. Call "
            "model.eval() first, or run the forward pass in syncnorm.local(model)"
        )


@functools.cache
def function_of(norm: Norm) -> tuple[Any, Any]:
    """Its class, by whose name profilers show the norm, and the quickest way to apply that."""
    function = type(f"{norm.name.title().replace('_', '')}Function", (_Function,), {})
    return function, direct_apply(function)


def apply_in_python(plan: Any, inputs: Any, exchange: Any, identity: int) -> Any:
    """For tensors that have passed the gate, or a plan of custom ops."""
    norm = plan.spec.norm
    function, directly = function_of(norm)
    call = plan, plan.part(), inputs, exchange, identity
    return (function.apply if plan.spec.in_op else directly)(call, *inputs[: norm.trainable])


class _Node(NamedTuple):
    """How a forward program and its backward ones make a node in C++. Its fields are the norm's."""

    name: str
    trainable: int
    differentiable: int
    outputs: int
    # Given the plan, `needs`, `given`, and any gradients that are not dense, it gives the program,
    # or None for `fallback`. It is None itself where the plan has no backward.
    backward: Any
    fallback: Any  # For all that fails the program's gate.


def _native_backward(plan: Plan, needs: tuple[bool, ...], given: Any, gradients: Any) -> Any:
    part = plan.part_for(needs, given, None, gradients)
    # Only Python can ask whether another rank's input needs a gradient.
    must_ask = not needs[0] and any(step.is_summed for step in part.direction.steps)
    return None if must_ask else part.in_native()


@functools.cache
def _node(norm: Norm, for_backward: bool) -> _Node:
    name = f"{function_of(norm)[0].__name__}Backward"
    counts = norm.trainable, norm.differentiable, len(norm.outputs)
    return _Node(name, *counts, _native_backward if for_backward else None, _backward)


def connect(plan: Plan) -> Plan:
    """Sets `plan.enter(plan, inputs, exchange, identity)`, which gives the result, in autograd's
    graph. Unless the inputs pass the gate as they are, it does nothing and gives None."""
    if plan.enter is not None:
        return plan
    norm, forward = plan.spec.norm, plan.part()
    if plan.native and forward.direction.results[0] != "input":  # Its node overwrites nothing.
        plan.enter = forward.in_native().function(_node(norm, plan.spec.for_backward))
        return plan
    passes, apply, trainable = forward.gate.passes, function_of(norm)[1], norm.trainable

    def enter(plan: Plan, inputs: Any, exchange: Any, identity: int) -> Any:
        if not passes(inputs):
            return None
        return apply((plan, forward, inputs, exchange, identity), *inputs[:trainable])

    plan.enter = enter
    return plan

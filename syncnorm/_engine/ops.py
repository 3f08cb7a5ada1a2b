"""Each norm's directions as custom ops, for torch.compile and dispatch modes.

An op runs a whole direction, or one step. A call is traced with its collectives between the steps,
and `merging` moves them inside where it can. On real tensors, the ops are given their call's
identity. A graph's have the alias of a group instead, and find the identity each time they run.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from .._distributed import groups, routing
from .._distributed.binding import identify, name_by_tensor
from .._distributed.exchange import BACKWARD, FORWARD
from .._distributed.mismatch import NEEDS, is_backward_needed, send_to_host
from .._torch import custom_ops
from .._torch.inductor import rewrite_graphs_with
from .._torch.tensors import is_traced
from .._torch.tracing import is_profiled, label
from . import plan
from .gate import has_strides, strided
from .merging import merge
from .norm import DRAW_SEED, SEEDS, Norm, Spec
from .plan import LAST, Work
from .program import Sized, form_of

# In the place of an identity, a graph's forward has 0 without a backward, `NEEDS` if its input
# needs a gradient, and else this.
MAY_SKIP = 1
# `after` only orders the ops. `call` holds the spec's constants and the work's.
_REST = "Tensor? carried, Tensor? after, str? alias, int identity, int? step, str call"

# The same gradient, made to depend on `sums`, so that their all-reduce is not dead code.
_after = custom_ops.define(
    "after",
    "(Tensor gradient, Tensor sums) -> Tensor",
    lambda gradient, sums: gradient.clone(),
    lambda gradient, sums: torch.empty_like(gradient),
)


def define(norm: Norm) -> None:
    """Forward has two, as Inductor in torch 2.11 fails if all mutable arguments are None."""
    kinds = ("forward", ()), ("backward", ()), ("forward_updating", norm.changes)
    for suffix, changes in kinds[: 2 + bool(norm.changes)]:
        is_forward = suffix != "backward"
        names = plan.argument_names(norm, is_forward)
        tensors = (f"Tensor{f'(a{i}!)' * (n in changes)}? {n}" for i, n in enumerate(names))
        results = ", ".join(["Tensor"] * len(plan.made_names(norm, is_forward)))
        schema = f"({', '.join(tensors)}, {_REST}) -> ({results})"
        run, fake = partial(_forward if is_forward else _backward, norm), partial(_fake, norm)
        custom_ops.define(f"{norm.name}_{suffix}", schema, run, fake, mark=len(names) + 2)


@lru_cache(1024)
def _decoded(norm: Norm, text: str, step: int | None) -> tuple[Any, Any, bool, Work]:
    types, options, for_backward, needs, given = custom_ops.decode(text)
    return norm.Inputs(*types), norm.Options(*options), for_backward, Work(needs, given, step)


def _first_saved(norm: Norm, tensors: Sequence[Any]) -> int:
    return next(at for at in range(norm.differentiable, len(tensors)) if tensors[at] is not None)


def _spec(norm: Norm, tensors: Sequence[Any], text: str) -> Spec:
    """Backward reads the layout off its first saved tensor."""
    types, options, for_backward, work = _decoded(norm, text, None)
    if work.needs is None:
        return norm.spec(tensors[: len(types)], options, for_backward, True)
    like = tensors[_first_saved(norm, tensors)]
    sizes = tuple(like.shape), norm.strides(like, options, True)
    return Spec(norm, tensors[0].device, types, options, for_backward, True, *sizes)


def _fake(norm: Norm, *arguments: Any) -> tuple[Any, ...]:
    *tensors, _, _, _, _, step, text = arguments
    spec, work = _spec(norm, tensors, text), _decoded(norm, text, step)[-1]
    sized, make = Sized(spec, norm.forms(spec), None), tensors[0].new_empty_strided
    forms = [name and form_of(name)(sized) for name in plan.outline(spec, work)[1].results]
    return tuple(form and make(*form[:2], dtype=form[2]) for form in forms)


def _run(norm: Norm, tensors: tuple[Any, ...], step: int | None, text: str, *ranks: Any) -> Any:
    """`ranks` are the exchange and the identity."""
    for part in plan.cache.get(plan.key_of(norm, tensors, (step, text)), ()):
        if (results := part.try_run(tensors, *ranks)) is not None:
            return results
    with plan.on_device(tensors[0].device):
        part = plan.plan_of(_spec(norm, tensors, text)).part_for(
            *_decoded(norm, text, step)[-1][:3], tensors
        )
        admitted = part.gate.admit(tensors)
        results = part.run(admitted, *ranks)
    plan.remember(plan.key_of(norm, admitted, (step, text)), part)
    part.write_back(tensors, admitted)
    return results


def _forward(norm: Norm, *arguments: Any) -> Any:
    if not (norm.marks and is_profiled()) or arguments[-2] not in (None, LAST):
        return _run_forward(norm, *arguments)
    with label(next(filter(None, map(name_by_tensor, norm.marks_of(arguments))), None)):
        return _run_forward(norm, *arguments)


def _run_forward(norm: Norm, *arguments: Any) -> Any:
    *tensors, carried, _, alias, identity, step, text = arguments
    inputs = given = norm.Inputs(*tensors)
    (_, options, for_backward, _), exchange = _decoded(norm, text, step), None
    if step not in (None, LAST):
        inputs = given._replace(**dict.fromkeys(norm.changes))
    elif norm.screen is not None:
        inputs = norm.screen(given, options, alias is not None or carried is not None, True)
    if alias is not None:
        exchange, identity = _link_forward(norm, given, alias, identity, step)
    if step == LAST and norm.marks:
        carried = carried.clone()  # An op cannot return its argument.
        if for_backward and not identity & NEEDS:
            send_to_host(carried, identity)
    return _run(norm, (*inputs, carried), step, text, exchange, identity)


def _link_forward(norm: Norm, inputs: Any, alias: str, flags: int, step: int | None) -> Any:
    """The exchange, unless the graph's own collective stands beside this op, and the identity."""
    input, asked = inputs[0], groups.named(alias)
    first, second = norm.marks_of(inputs)
    # Backward has only the first, so a call that must then read its own mark goes by that.
    name = name_by_tensor(first) or (name_by_tensor(second) if flags != MAY_SKIP else None)
    if step:
        exchange = routing.exchange_of(asked, input.get_device())
    else:
        exchange = routing.begin(asked, input.get_device(), name, input.shape[norm.width_dim])
    if step == 0:
        routing.aim(alias, exchange)
    identity = exchange.bits | identify(name, first if second is None else second)
    if flags == MAY_SKIP:
        exchange, identity = exchange.without_input_gradient(identity)
    return exchange if step is None else None, identity | flags & NEEDS


def _backward(norm: Norm, *arguments: Any) -> Any:
    *tensors, carried, _, alias, identity, step, text = arguments
    exchange: Any = None
    if alias is not None:
        asked, kept = groups.named(alias), tensors[-1]
        mark = tensors[norm.differentiable + norm.saved.index(norm.marks[0])]
        device, needs = kept.get_device(), _decoded(norm, text, step)[-1].needs or ()
        exchange = routing.known_exchange(asked, device) or routing.exchange_of(asked, device)
        identity = exchange.bits | identify(name_by_tensor(mark), mark)
        if not needs[0] and not is_backward_needed(kept, identity):
            exchange = None
        if not needs[0] and step is not None:
            routing.aim(alias, exchange)
    return _run(norm, (*tensors, carried), step, text, exchange if step is None else None, identity)


class TracedPlan:
    """A plan whose programs are calls of the ops. Each op has a plan, and its gate, inside. So
    this also stands for its own `Part` and that one's gate."""

    def __init__(self, spec: Spec, *work: Any) -> None:
        self.spec, self._work, self.parts, self.gate = spec, Work(*work), dict[Any, Any](), self

    def part(self, *work: Any) -> "TracedPlan":
        return TracedPlan(self.spec, *work)

    def part_for(self, needs: Any, given: Any, *_: Any) -> "TracedPlan":
        return self.part(needs, given)

    def passes(self, _: object) -> bool:
        return False

    def admit(self, tensors: Sequence[Any]) -> list[Any]:
        """A hook may have changed the layout of the tensor from which backward's op reads it."""
        spec, admitted = self.spec, [strided(tensors[0]), *tensors[1:]]
        at = _first_saved(spec.norm, tensors)
        if not is_traced(like := tensors[at]) and not has_strides(like, spec.strides):
            admitted[at] = like.new_empty_strided(like.shape, spec.strides).copy_(like)
        return admitted

    def run(self, tensors: Sequence[Any], exchange: Any, identity: int, seed: Any = None) -> Any:
        """Forward draws a seed, unless it is given one."""
        spec, work, norm = self.spec, self._work, self.spec.norm
        is_forward, direction = work.needs is None, plan.direction_of(spec, work)
        names, made = plan.argument_names(norm, is_forward), plan.made_names(norm, is_forward)
        values, carried, steps = dict(zip(names, tensors, strict=True)), made[-1], direction.steps
        name = f"{norm.name}_{'forward' if is_forward else 'backward'}"
        first = last = getattr(torch.ops.syncnorm, name).default
        if any(values[each] is not None for each in direction.changes):
            last = getattr(torch.ops.syncnorm, f"{name}_updating").default
        alias = getattr(exchange, "alias" if is_forward else "backward_alias", None)
        text = custom_ops.encode((spec.types, spec.options, spec.for_backward, *work[:2]))

        def add_op(op: Any, step: int | None) -> None:
            given = *(values[each] for each in names), values.get(carried)
            results = zip(made, op(*given, None, alias, identity, step, text), strict=True)
            values.update({each: result for each, result in results if result is not None})

        is_split = exchange is not None or DRAW_SEED in steps
        for index, step in enumerate(steps) if is_split else ():
            if step is DRAW_SEED:  # Inside our op, two calls on one input would share a seed.
                values["seed"] = (
                    torch.randint(SEEDS, (1,), device=spec.device) if seed is None else seed
                )
            elif step.is_summed:
                rewrite_graphs_with(first, merge)
                add_op(first, index)
                way = FORWARD if is_forward else BACKWARD
                values[carried] = exchange.all_reduce(values[carried], way, identity)
            elif step.makes:
                add_op(last, LAST)
        if not is_split:
            add_op(last, None)
        results = [each and values[each] for each in direction.results]
        if exchange is not None and work.needs is not None and not work.needs[0]:
            return [None if each is None else _after(each, values[carried]) for each in results]
        return results

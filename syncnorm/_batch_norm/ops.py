"""The local steps as custom ops, for torch.compile and dispatch modes.

A call is traced with its collectives between the ops. `merging` moves them inside where it can.
On real tensors, the ops are given their call's identity. A graph's have the alias of a group
instead, and find the identity each time that they run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float64

from .._backend import on_device_of
from .._distributed import groups, routing
from .._distributed.binding import identify, name_by_tensor
from .._distributed.exchange import Detour, Exchange
from .._distributed.mismatch import NEEDS, send_to_host
from .._gate import has_strides, strided
from .._torch.custom_ops import decoder, define, encode, optional_tensors, present, spread
from .._torch.inductor import rewrite_graphs_with
from .._torch.tensors import is_traced
from .._torch.tracing import is_profiled, label
from . import layout, masking, merging, op_plans
from .call import RUNNING, Inputs, LocalGradients, Needs, Options, Saved, Spec
from .plan import EagerPlan, Plan, write_back
from .repeats import counted_once

_options, _needs = decoder(Options), decoder(Needs)
_SUMS_ONLY = Options(True, False, 0.0, 0.0, None, 0.0, False, False)


def _fake_sums(input: Tensor) -> Tensor:
    return input.new_empty(2 * input.shape[1] + 1, dtype=float64)


def _run_local_stats(
    input: Tensor, mask: Tensor | None, rough: Tensor | None, *rest: Any
) -> Tensor:
    """The layer's own tensors keep the compiler from giving two layers with one input a single
    all-reduce, which a rank that runs eagerly would not. In a graph, that goes to `alias`."""
    weight, own, alias, identity = rest
    with on_device_of(input):
        plan, inputs = op_plans.admit(Inputs(input, mask=mask), _SUMS_ONLY, False)
        if alias is not None:
            name = op_plans.name_in_graph(weight, own, identity)
            exchange = routing.begin(groups.named(alias), plan.device, name, input.shape[1])
            routing.aim(alias, exchange)
            identity = op_plans.link(exchange, Inputs(input, own), name, identity)[1]
        return plan.steps.local_stats(inputs, rough, identity)


local_stats = define(
    "local_stats",
    f"(Tensor input, {optional_tensors(['mask', 'rough', 'weight', 'own'])}, str? alias, "
    "int identity) -> Tensor",
    _run_local_stats,
    lambda input, *_: _fake_sums(input),
)


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    if not is_profiled():
        return _forward(*arguments)
    inputs = Inputs(*arguments[: len(Inputs._fields)])
    with label(name_by_tensor(inputs.weight) or name_by_tensor(inputs.running_mean)):
        return _forward(*arguments)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Given `sums`, only the second step, and else both. A mutating op cannot return a list, so an
    empty tensor stands for a result that is absent."""
    *tensors, sums, alias, _, identity, text, for_backward = arguments
    given, options = Inputs(*tensors), _options(text)
    if masking.recent:
        masking.check_graphs_masks()
    if options.training:
        given = counted_once(given, options, sums is not None or alias is not None)
    if sums is None:
        output, *_, bits, _, statistics = op_plans.forward(
            given, options, for_backward, alias, identity
        )
    else:
        with on_device_of(given.input):
            plan, inputs = op_plans.admit(given, options, for_backward)
            sums, may_skip = sums.clone(), for_backward and not identity & NEEDS
            if alias is not None:
                name = op_plans.name_in_graph(given.weight, given.running_mean, identity)
                exchange = routing.exchange_of(groups.named(alias), plan.device)
                identity = op_plans.link(exchange, given, name, identity)[1]
            if may_skip and not identity & NEEDS:
                send_to_host(sums, identity)
            if inputs.num_batches_tracked is not None:
                inputs.num_batches_tracked.add_(1)
            output, statistics, bits = plan.steps.affine(inputs, sums, identity)
        if options.training and inputs is not given:
            write_back(given, inputs)
    return output, _or_empty(statistics, output), _or_empty(bits, output)


def _or_empty(result: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty((0,)) if result is None else result


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, (text, for_backward) = Inputs(*arguments[: len(Inputs._fields)]), arguments[-2:]
    output, kept, bits = layout.empty_like(inputs.input), None, None
    spec = Spec.of(inputs._replace(input=output), _options(text), for_backward, in_op=True)
    if spec.options.training:
        kept = _fake_sums(output)
    elif for_backward:
        kept = output.new_empty(2 * output.shape[1], dtype=float64)
    if spec.saves_bits:
        size = layout.open_bits_bytes(spec.shape, spec.strides, output.dtype, output.device)
        bits = output.new_empty(size, dtype=torch.uint8)
    return output, _or_empty(kept, output), _or_empty(bits, output)


def _define_forward(name: str, mutated: tuple[str, ...]) -> Any:
    tensors = optional_tensors(Inputs._fields, mutated)
    rest = "Tensor? sums, str? alias, Tensor? after, int identity, str options, bool for_backward"
    schema = f"({tensors}, {rest}) -> (Tensor, Tensor, Tensor)"
    return define(name, schema, _run_forward, _fake_forward, mark=len(Inputs._fields) + 1)


# There are two, as Inductor in torch 2.11 fails on an op whose mutable arguments are all None.
forward, forward_updating = (
    _define_forward("forward", ()),
    _define_forward("forward_updating", RUNNING),
)

# Every backward op starts with these arguments. `gives_g` is the spec's.
_BACKWARD = (
    f"Tensor gradient, {optional_tensors(Saved._fields)}, Tensor statistics, str options, "
    "bool gives_g, str? alias, int identity"
)
_SAVED, _STATISTICS, _OPTIONS, _GIVES_G, _ALIAS, _IDENTITY, _OWN = slice(1, 8), *range(8, 14)
_WEIGHT = _SAVED.start + Saved._fields.index("weight")


def _admit_backward(arguments: tuple[Any, ...]) -> tuple[EagerPlan, Tensor, Saved, Tensor]:
    options = _options(arguments[_OPTIONS])
    return op_plans.admit_backward(arguments[:_OPTIONS], options, arguments[_GIVES_G])


def _identity(arguments: tuple[Any, ...]) -> int:
    weight, is_graph = arguments[_WEIGHT], arguments[_ALIAS] is not None
    return identify(name_by_tensor(weight), weight) if is_graph else arguments[_IDENTITY]


def _run_backward_stats(*arguments: Any) -> list[Tensor]:
    with on_device_of(arguments[0]):
        plan, gradient, saved, statistics = _admit_backward(arguments)
        needs, identity = _needs(arguments[_OWN]), _identity(arguments)
        if (alias := arguments[_ALIAS]) is not None and not needs.input:
            routing.aim(alias, op_plans.backward_link(alias, saved.weight, statistics, False)[0])
        return present(plan.steps.backward_stats(gradient, saved, statistics, needs, identity))


def _fake_backward_stats(*arguments: Any) -> list[Tensor]:
    saved, needs, gives_g = Saved(*arguments[_SAVED]), _needs(arguments[_OWN]), arguments[_GIVES_G]
    models = (saved.weight, needs.weight), (saved.bias, needs.bias), (saved.values, gives_g)
    results = [layout.empty_like(like) for like, exists in models if exists and like is not None]
    return [_fake_sums(saved.values), *results]


backward_stats = define(
    "backward_stats",
    f"({_BACKWARD}, str needs) -> Tensor[]",
    _run_backward_stats,
    _fake_backward_stats,
)


def _run_backward_data(*arguments: Any) -> Tensor:
    with on_device_of(arguments[0]):
        plan, gradient, saved, statistics = _admit_backward(arguments)
        sums, identity = arguments[_OWN], _identity(arguments)
        return plan.steps.backward_data(gradient, saved, statistics, sums, identity)


def _fake_backward_data(*arguments: Any) -> Tensor:
    return layout.empty_like(Saved(*arguments[_SAVED]).values)


backward_data = define(
    "backward_data",
    f"({_BACKWARD}, Tensor? sums) -> Tensor",
    _run_backward_data,
    _fake_backward_data,
)


def _run_backward(*arguments: Any) -> list[Tensor]:
    """The results of `backward_stats`, with the sums of all ranks, and the input gradient."""
    text, gives_g, alias, _, of_needs, needs_input, _ = arguments[_OPTIONS:]
    needs = Needs(needs_input, *_needs(of_needs)[1:3], True)
    call = op_plans.backward_link(alias, arguments[_WEIGHT], arguments[_STATISTICS], needs_input)
    gradient, (grad_input, *parameters, g, sums) = op_plans.backward(
        arguments[:_OPTIONS], _options(text), gives_g, needs, *call
    )
    return present([sums, *parameters, None if g is gradient else g, grad_input])


define(
    "backward",
    f"({_BACKWARD}, str needs, bool needs_input, Tensor? after) -> Tensor[]",
    _run_backward,
    lambda *a: _fake_backward_stats(*a) + [_fake_backward_data(*a)] * a[_OWN + 1],
    mark=_OWN + 1,
)

# The same gradient, made to depend on `sums`, so that their all-reduce is not dead code.
after = define(
    "after",
    "(Tensor gradient, Tensor sums) -> Tensor",
    lambda gradient, sums: gradient.clone(),
    lambda gradient, sums: torch.empty_like(gradient),
)


class _OpSteps:
    def __init__(self, spec: Spec, exchange: Exchange | None) -> None:
        self.spec, self.options, self._is_alone = spec, encode(spec.options), exchange is None
        self._alias = getattr(exchange, "alias", None)
        self._backward = self.options, spec.gives_g, getattr(exchange, "backward_alias", None)

    def local_stats(self, inputs: Inputs, rough: Tensor | None, identity: int) -> Any:
        """With no collective in between, the second op takes both steps."""
        if not self._is_alone:
            tensors = inputs.input, inputs.mask, rough, inputs.weight, inputs.own
            return local_stats(*tensors, self._alias, identity)

    def affine(
        self, inputs: Inputs, sums: Tensor | None, identity: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        spec, training = self.spec, self.spec.options.training
        updates = training and spec.options.tracks and any(t is not None for t in inputs.running)
        op, constants = forward_updating if updates else forward, (self.options, spec.for_backward)
        output, kept, bits = op(*inputs, sums, self._alias, None, identity, *constants)
        return output, kept, bits if spec.saves_bits else None

    def backward_stats(
        self,
        grad_output: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        identity: int,
    ) -> LocalGradients:
        gives_g = self.spec.gives_g
        results = backward_stats(
            grad_output, *saved, statistics, *self._backward, identity, encode(needs)
        )
        return LocalGradients(*spread(results, (True, needs.weight, needs.bias, gives_g)))

    def backward_data(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Tensor,
        sums: Tensor | None,
        identity: int,
    ) -> Tensor:
        return backward_data(gradient, *saved, statistics, *self._backward, identity, sums)

    def finish(self, sums: Tensor, _: int) -> None:
        """No ticket is open, and only forward's marks of such a layer are read."""


class TracedPlan(Plan):
    """A plan whose steps are the ops. Each op has an eager plan, and its gate, inside."""

    def __init__(self, spec: Spec, exchange: Exchange | None) -> None:
        self.spec, self.steps = spec, _OpSteps(spec, exchange)
        for first_step in () if exchange is None else (local_stats, backward_stats):
            rewrite_graphs_with(first_step, merging.merge)

    def admit_backward(self, grad_output: Tensor, saved: Saved) -> tuple[Tensor, Saved]:
        """An op reads the layout off the saved values, and the open bits are in forward's."""
        spec, values = self.spec, saved.values
        if saved.open_bits is not None and not has_strides(values, spec.strides):
            values = values.new_empty_strided(spec.shape, spec.strides).copy_(values)
        field = "output" if saved.input is None else "input"
        return strided(grad_output), saved._replace(**{field: values.to(spec.types.input)})

    def backward(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        exchange: Exchange | None,
        identity: int,
    ) -> Sequence[Any]:
        *gradients, sums = super().backward(gradient, saved, statistics, needs, exchange, identity)
        if exchange is not None and not needs.input:
            gradients = [None if each is None else after(each, sums) for each in gradients]
        return *gradients, sums


def traced_call(
    spec: Spec, inputs: Inputs, group: "groups.Asked | None", name: str | None
) -> tuple[Plan, Inputs, Exchange | None, int]:
    """The plan, the inputs, the exchange and the identity."""
    exchange: Exchange | None = None
    input, identity = inputs.input, 0
    device = input.device.index if input.is_cuda else groups.CPU
    if group is not None and is_traced(input):
        needs = [spec.for_backward and t is not None and t.requires_grad for t in inputs[:4]]
        identity = NEEDS if needs[0] else op_plans.MAY_SKIP * any(needs)
        exchange = routing.TracedExchange(group, device, identity == op_plans.MAY_SKIP)
    elif group is not None and not input.is_meta:
        # A mode on one rank must not take that rank to another exchange.
        with on_device_of(input):
            real = routing.begin(group, device, name, spec.shape[1])
        exchange, identity = Detour(real), routing.link(real, name, inputs)[1]
    return TracedPlan(spec, exchange), inputs, exchange, identity

"""The local steps as custom ops, for torch.compile and dispatch modes.

A call is traced with its collectives between the ops. `merging` moves them inside where it can.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float64

from .._backend import on_device_of
from .._exchange.choice import aim_alias
from .._exchange.exchange import Exchange
from .._exchange.names import identify, name_by_weight
from .._gate import has_strides, strided
from .._torch.custom_ops import decoder, define, encode, optional_tensors, present, spread
from .._torch.inductor import rewrite_graphs_with
from .._torch.tensors import is_traced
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
    weight, _, alias = rest
    with on_device_of(input):
        plan, inputs = op_plans.admit(Inputs(input, mask=mask), _SUMS_ONLY, False)
        if alias is not None:
            aim_alias(alias, plan.device, name_by_weight(weight))
        return plan.steps.local_stats(inputs, rough)


local_stats = define(
    "local_stats",
    f"(Tensor input, {optional_tensors(['mask', 'rough', 'weight', 'own'])}, str? alias) -> Tensor",
    _run_local_stats,
    lambda input, *_: _fake_sums(input),
)


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Given `sums`, only the second step, and else both. A mutating op cannot return a list, so an
    empty tensor stands for a result that is absent."""
    *tensors, sums, group, _, text, for_backward = arguments
    given, options = Inputs(*tensors), _options(text)
    if masking.recent:
        masking.check_graphs_masks()
    if options.training:
        given = counted_once(given, options, sums is not None or group is not None)
    if sums is None:
        output, *_, bits, _, statistics = op_plans.forward(given, options, for_backward, group)
    else:
        with on_device_of(given.input):
            plan, inputs = op_plans.admit(given, options, for_backward)
            if inputs.num_batches_tracked is not None:
                inputs.num_batches_tracked.add_(1)
            output, statistics, bits = plan.steps.affine(inputs, sums.clone())
        if options.training and inputs is not given:
            write_back(given, inputs)
    return output, _or_empty(statistics, output), _or_empty(bits, output)


def _or_empty(result: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty((0,)) if result is None else result


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, (text, for_backward) = Inputs(*arguments[: len(Inputs._fields)]), arguments[-2:]
    output, kept, bits = torch.empty_like(inputs.input), None, None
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
    rest = "Tensor? sums, str? group, Tensor? after, str options, bool for_backward"
    schema = f"({tensors}, {rest}) -> (Tensor, Tensor, Tensor)"
    return define(name, schema, _run_forward, _fake_forward, mark=len(Inputs._fields) + 1)


# There are two, as Inductor in torch 2.11 fails on an op whose mutable arguments are all None.
forward, forward_updating = (
    _define_forward("forward", ()),
    _define_forward("forward_updating", RUNNING),
)

# Every backward op starts with these arguments. `gives_g` is the spec's, and `name` the layer's, if
# the call knows it.
_BACKWARD = (
    f"Tensor gradient, {optional_tensors(Saved._fields)}, Tensor statistics, str options, "
    "bool gives_g, str? name"
)
_SAVED, _OPTIONS, _GIVES_G, _NAME, _OWN = slice(1, 8), 9, 10, 11, 12
_WEIGHT = _SAVED.start + Saved._fields.index("weight")


def _admit_backward(arguments: tuple[Any, ...]) -> tuple[EagerPlan, Tensor, Saved, Tensor]:
    options = _options(arguments[_OPTIONS])
    return op_plans.admit_backward(arguments[:_OPTIONS], options, arguments[_GIVES_G])


def _identity(arguments: tuple[Any, ...]) -> int:
    return identify(arguments[_NAME] or name_by_weight(arguments[_WEIGHT]), arguments[_WEIGHT])


def _run_backward_stats(*arguments: Any) -> list[Tensor]:
    with on_device_of(arguments[0]):
        plan, gradient, saved, statistics = _admit_backward(arguments)
        needs, identity = _needs(arguments[_OWN]), _identity(arguments)
        return present(plan.steps.backward_stats(gradient, saved, statistics, needs, identity))


def _fake_backward_stats(*arguments: Any) -> list[Tensor]:
    saved, needs, gives_g = Saved(*arguments[_SAVED]), _needs(arguments[_OWN]), arguments[_GIVES_G]
    models = (saved.weight, needs.weight), (saved.bias, needs.bias), (saved.values, gives_g)
    results = [torch.empty_like(like) for like, exists in models if exists and like is not None]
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
    return torch.empty_like(Saved(*arguments[_SAVED]).values)


backward_data = define(
    "backward_data",
    f"({_BACKWARD}, Tensor? sums) -> Tensor",
    _run_backward_data,
    _fake_backward_data,
)


def _run_backward(*arguments: Any) -> list[Tensor]:
    """The results of `backward_stats`, with the sums of all ranks, and the input gradient."""
    text, gives_g, _, of_needs, needs_input, group, _ = arguments[_OPTIONS:]
    needs = Needs(needs_input, *_needs(of_needs)[1:3], True)
    gradient, (grad_input, *parameters, g, sums) = op_plans.backward(
        arguments[:_OPTIONS], _options(text), gives_g, needs, group, _identity(arguments)
    )
    return present([sums, *parameters, None if g is gradient else g, grad_input])


define(
    "backward",
    f"({_BACKWARD}, str needs, bool needs_input, str group, Tensor? after) -> Tensor[]",
    _run_backward,
    lambda *a: _fake_backward_stats(*a) + [_fake_backward_data(*a)] * a[_OWN + 1],
    mark=_OWN + 2,
)

# The same gradient, made to depend on `sums`, so that their all-reduce is not dead code.
after = define(
    "after",
    "(Tensor gradient, Tensor sums) -> Tensor",
    lambda gradient, sums: gradient.clone(),
    lambda gradient, sums: torch.empty_like(gradient),
)


class _OpSteps:
    def __init__(self, spec: Spec, alias: str | None, name: str | None) -> None:
        self.spec, self.options, self.alias, self.name = spec, encode(spec.options), alias, name

    def local_stats(self, inputs: Inputs, rough: Tensor | None) -> Any:
        """With no collective in between, the second op takes both steps."""
        if self.alias is not None:
            alias = self.alias if is_traced(inputs.input) else None
            return local_stats(inputs.input, inputs.mask, rough, inputs.weight, inputs.own, alias)

    def affine(
        self, inputs: Inputs, sums: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        spec, training = self.spec, self.spec.options.training
        updates = training and spec.options.tracks and any(t is not None for t in inputs.running)
        op = forward_updating if updates else forward
        output, kept, bits = op(*inputs, sums, None, None, self.options, spec.for_backward)
        return output, kept, bits if spec.saves_bits else None

    def backward_stats(
        self,
        grad_output: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        _: int,
    ) -> LocalGradients:
        gives_g = self.spec.gives_g
        results = backward_stats(
            grad_output, *saved, statistics, self.options, gives_g, self.name, encode(needs)
        )
        return LocalGradients(*spread(results, (True, needs.weight, needs.bias, gives_g)))

    def backward_data(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Tensor,
        sums: Tensor | None,
        _: int,
    ) -> Tensor:
        constants = self.options, self.spec.gives_g, self.name
        return backward_data(gradient, *saved, statistics, *constants, sums)

    def finish(self, sums: Tensor, _: int) -> None:
        """No ticket is open, and the marks of such a layer go unread."""


class TracedPlan(Plan):
    """A plan whose steps are the ops. Each op has an eager plan, and its gate, inside."""

    def __init__(self, spec: Spec, alias: str | None, name: str | None) -> None:
        """`alias` is that of the group, if there is one."""
        self.spec, self.steps = spec, _OpSteps(spec, alias, name)
        for first_step in () if alias is None else (local_stats, backward_stats):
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

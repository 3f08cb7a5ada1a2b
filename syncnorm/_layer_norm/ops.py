"""The layer norm's steps as custom ops, for torch.compile and dispatch modes."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from .._backend import on_device_of
from .._checks import accumulator
from .._gate import strided
from .._torch.custom_ops import decoder, define, encode, optional_tensors, present, spread
from .call import SEEDS, Incoming, Inputs, Options, Results, Saved, Spec, Types, shape_of
from .plan import Plan, prepare

_options, _types = decoder(Options), decoder(Types)


def _run_forward(*arguments: Any) -> list[Tensor]:
    *tensors, seed, options, for_backward = arguments
    inputs = Inputs(*tensors)
    with on_device_of(inputs.input):
        plan = prepare(Spec.of(inputs, _options(options), for_backward))
        if not plan.gate.knows(inputs):
            inputs = Inputs(*plan.gate.admit(inputs))
        return present(plan.steps.forward(inputs, seed))


def _fake_forward(*arguments: Any) -> list[Tensor]:
    *tensors, _, options, for_backward = arguments
    input, spec = tensors[0], Spec.of(Inputs(*tensors), _options(options), for_backward)
    results = [input.new_empty(spec.shape, dtype=spec.out_dtype)]
    if spec.makes_z:
        results.append(input.new_empty(spec.shape, dtype=spec.z_dtype))
    if spec.options.return_mask:
        results.append(input.new_empty(spec.shape, dtype=torch.bool))
    if spec.makes_stats:
        results.append(input.new_empty((2, prod(spec.shape[:-1])), dtype=accumulator(input.dtype)))
    return results


_forward = define(
    "layer_norm_forward",
    f"({optional_tensors(Inputs._fields)}, Tensor? seed, str options, bool for_backward) "
    "-> Tensor[]",
    _run_forward,
    _fake_forward,
)


def _run_backward(*arguments: Any) -> list[Tensor]:
    incoming, saved = Incoming(*arguments[:2]), Saved(*arguments[2:-4])
    seed, options, types, needs = arguments[-4:]
    like, call = incoming.grad_output, (_types(types), _options(options))
    with on_device_of(like):
        plan = prepare(Spec(tuple(like.shape), like.device, *call, True, shape_of(saved.row_scale)))
        incoming, saved = plan.admit_backward(incoming, saved)
        return present(plan.steps.backward(incoming, saved, seed, _types(needs)))


def _fake_backward(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    shapes = [grad_output.shape] * 2 + [grad_output.shape[-1:]] * 3
    wanted = zip(shapes, _types(arguments[-1]), strict=False)
    return [grad_output.new_empty(shape, dtype=t) for shape, t in wanted if t is not None]


_backward = define(
    "layer_norm_backward",
    f"({optional_tensors(Incoming._fields + Saved._fields)}, Tensor? seed, str options, str types, "
    "str needs) -> Tensor[]",
    _run_backward,
    _fake_backward,
)


class _OpSteps:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.options = spec, encode(spec.options)

    def draw_seed(self) -> Tensor:
        """By torch's op: inside ours, two calls on one input would be merged and share a mask."""
        return torch.randint(SEEDS, (1,), device=self.spec.device)

    def forward(self, inputs: Inputs, seed: Tensor | None) -> Results:
        spec = self.spec
        results = _forward(*inputs, seed, self.options, spec.for_backward)
        exists = True, spec.makes_z, spec.options.return_mask, spec.makes_stats
        return Results(*spread(results, exists))

    def backward(
        self, incoming: Incoming, saved: Saved, seed: Tensor | None, needs: Types
    ) -> list[Tensor | None]:
        types = encode(self.spec.types), encode(needs)
        results = _backward(*incoming, *saved, seed, self.options, *types)
        return spread(results, (dtype is not None for dtype in needs[:5]))


class TracedPlan(Plan):
    """A plan whose steps are the ops. Each op has an eager plan, and its gate, inside."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, _OpSteps(spec))

    def admit_backward(self, incoming: Incoming, saved: Saved) -> tuple[Incoming, Saved]:
        return incoming._replace(grad_output=strided(incoming.grad_output)), saved


def keep_mask(spec: Spec, seed: Tensor) -> Tensor:
    """The mask that a call with this seed had. Only the steps know how it is drawn."""
    options = spec.options._replace(prenorm=False, return_mask=True, return_stats=False)
    zeros = torch.zeros(spec.shape, dtype=spec.types.input, device=spec.device)
    return _forward(*Inputs(zeros), seed, encode(options), False)[1]

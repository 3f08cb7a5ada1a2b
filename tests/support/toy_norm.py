"""A norm that the engine has never seen: `weight * x / |x|`, row by row."""

from types import SimpleNamespace
from typing import NamedTuple

import torch

from syncnorm._engine.checks import check_eps
from syncnorm._engine.norm import Direction, Norm, Step, contiguous, vector
from syncnorm._engine.route import call, register


class Inputs(NamedTuple):
    input: torch.Tensor
    weight: torch.Tensor


class Options(NamedTuple):
    eps: float


def scale(call, given, made):
    made.statistics.copy_((given.input.square().sum(-1) + call.spec.options.eps).rsqrt())
    made.output.copy_(given.input * made.statistics.unsqueeze(-1) * given.weight)


def differentiate(call, given, made):
    inverse = given.statistics.unsqueeze(-1)
    unit, g = given.input * inverse, given.grad_output * given.weight
    if made.grad_input is not None:
        made.grad_input.copy_((g - unit * (g * unit).sum(-1, keepdim=True)) * inverse)
    if made.grad_weight is not None:
        made.grad_weight.copy_((given.grad_output * unit).flatten(0, -2).sum(0))


class UnitNorm(Norm):
    name, Inputs, trainable, Options = "unit_norm", Inputs, 2, Options
    saved, least_dims = ("input", "weight"), 2
    shape_reasons = {"weight": "a value for each column"}  # noqa: RUF012
    cpu = SimpleNamespace(scale=scale, differentiate=differentiate)

    def check(self, inputs, options, is_alone):
        check_eps(options.eps, allow_zero=True)
        return inputs, options

    def forms(self, spec):
        whole = contiguous(spec.shape, spec.types.input)
        return {
            "input": whole,
            "weight": vector(spec.shape[-1], spec.types.weight),
            "output": whole,
            "statistics": contiguous(spec.shape[:-1], spec.types.input),
        }

    def forward(self, kind):
        step = Step("scale", ("output", "statistics"))
        return Direction([step], ("output", *self.saved, "statistics"))

    def backward(self, kind, needs, given):
        made = dict(zip(("grad_input", "grad_weight"), needs, strict=True))
        return Direction([Step.making("differentiate", made)], [*made])

    def formula(self, inputs, options, is_synchronised, is_recorded):
        input, weight = inputs
        return input * (input.square().sum(-1, keepdim=True) + options.eps).rsqrt() * weight


UNIT_NORM = register(UnitNorm())


def unit_norm(input, weight, eps=0.0):
    return call(UNIT_NORM, (input, weight), (eps,))

"""Both directions for every call of one spec, and the forms that its tensors must have.

The exchange is each call's own, so that no cached plan keeps a process group alive.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend import runs_programs
from .._distributed.exchange import Exchange
from .._gate import Form, Gate, vector
from .._plan_cache import SHARED_PLANS
from . import algorithm, layout, programs
from .call import Inputs, Needs, Saved, Spec, Steps
from .masks import mask_form
from .reference import ReferenceSteps

_BACKWARD_NAMES = (
    "the output's gradient",
    *(f"the saved {name}" for name in ("input", "output", "weight", "bias", "residual")),
    *("the saved activation bits", "the saved mask"),
)


class Plan:
    spec: Spec
    steps: Steps

    def forward(self, inputs: Inputs, exchange: Exchange | None, identity: int) -> Sequence[Any]:
        return algorithm.forward(self.spec, self.steps, inputs, exchange, identity)

    def backward(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        exchange: Exchange | None,
        identity: int,
    ) -> Sequence[Any]:
        call = gradient, saved, statistics, needs, exchange, identity
        return algorithm.backward(self.spec, self.steps, *call)

    def admit_backward(self, grad_output: Tensor, saved: Saved) -> tuple[Tensor, Saved]:
        """The same tensors, in the form in which the steps need them."""
        raise NotImplementedError


class EagerPlan(Plan):
    """A plan whose steps take raw memory, with the gate for each direction."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.device = spec, -1 if spec.device.type == "cpu" else spec.device.index
        self.function: Any = None  # Both directions as one node of the C++ interpreter.

    @functools.cached_property
    def steps(self) -> Steps:  # type: ignore[override]
        return ReferenceSteps(self.spec)

    def forms(self) -> tuple[Form | None, ...]:
        """Of the `Inputs`."""
        spec, channels, types = self.spec, self.spec.shape[1], self.spec.types
        whole = Form(spec.shape, spec.strides, types.input)
        return (
            whole,
            vector(channels, types.weight),
            vector(channels, types.bias),
            whole if types.residual else None,
            mask_form(spec.shape, spec.strides) if types.mask else None,
            vector(channels, types.running_mean),
            vector(channels, types.running_var),
            Form((), (), torch.int64) if types.num_batches_tracked else None,
        )

    def backward_forms(self) -> tuple[Form | None, ...]:
        """Of the output's gradient, and of `Saved`."""
        spec, (whole, weight, bias, _, mask, *_) = self.spec, self.forms()
        assert whole is not None
        values = (None, whole) if spec.options.inplace else (whole, None)
        bits = None
        if spec.saves_bits:
            bits = vector(layout.open_bits_bytes(*whole, spec.device), torch.uint8)
        return whole, *values, weight, bias, whole if spec.saves_residual else None, bits, mask

    @functools.cached_property
    def gate(self) -> Gate:
        return Gate(self.spec.device, Inputs._fields, self.forms())

    @functools.cached_property
    def backward_gate(self) -> Gate:
        return Gate(self.spec.device, _BACKWARD_NAMES, self.backward_forms())

    def admit_backward(self, grad_output: Tensor, saved: Saved) -> tuple[Tensor, Saved]:
        tensors = grad_output, *saved
        if self.backward_gate.knows(tensors):
            return grad_output, saved
        grad_output, *rest = self.backward_gate.admit(tensors)
        return grad_output, Saved(*rest)


class ProgramPlan(EagerPlan):
    """On a GPU, each direction is one program."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.runner = programs.runner_for(spec)

    @functools.cached_property
    def steps(self) -> Steps:  # type: ignore[override]
        return programs.SingleSteps(self.runner)

    def forward(self, inputs: Inputs, exchange: Exchange | None, identity: int) -> Sequence[Any]:
        return self.runner.run(programs.forward, (), inputs, exchange, identity)

    def backward(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        exchange: Exchange | None,
        identity: int,
    ) -> Sequence[Any]:
        tensors = gradient, *saved, statistics
        return self.runner.run(programs.backward, (needs,), tensors, exchange, identity)


@functools.lru_cache(SHARED_PLANS)
def prepare(spec: Spec) -> EagerPlan:
    return ProgramPlan(spec) if runs_programs(spec.device) else EagerPlan(spec)


def write_back(originals: Inputs, admitted: Inputs) -> None:
    """After a training call: running statistics that the gate had to copy get their new values."""
    for original, copy in zip(originals.running, admitted.running, strict=True):
        if original is not None and copy is not None and copy is not original:
            original.data.copy_(copy)

"""Both directions for every call of one spec, and the forms that its tensors must have."""

import functools
from math import prod
from typing import Any

from .._backend import runs_programs
from .._checks import accumulator
from .._gate import Form, Gate, vector
from .._plan_cache import SHARED_PLANS
from . import programs
from .call import Incoming, Inputs, Saved, Spec, Steps, Types, contiguous_strides
from .reference import ReferenceSteps

_BACKWARD_NAMES = (
    *("the output's gradient", "z's gradient"),
    *(f"the saved {name}" for name in ("z", "weight", "statistics", "row_scale")),
)


@functools.lru_cache(256)
def _needs(types: Types, scales_input: bool, flags: tuple[bool, ...]) -> tuple[Types, bool]:
    # With nothing between them, the input and the residual have one gradient.
    is_shared = not scales_input and types.input == types.residual and flags[0] and flags[1]
    needs = Types(*(t if f else None for t, f in zip(types, (*flags, False), strict=True)))
    return needs._replace(residual=None) if is_shared else needs, is_shared


class Plan:
    def __init__(self, spec: Spec, steps: Steps) -> None:
        self.spec, self.steps = spec, steps
        self.drops, self._scales_input = spec.options.drops, spec.scales_input

    def needs(self, flags: tuple[bool, ...]) -> tuple[Types, bool]:
        """The gradients to compute for these inputs, and whether the input's is the residual's."""
        return _needs(self.spec.types, self._scales_input, flags)

    def admit_backward(self, incoming: Incoming, saved: Saved) -> tuple[Incoming, Saved]:
        """The same tensors, in the form in which the steps need them."""
        raise NotImplementedError


class EagerPlan(Plan):
    """A plan whose steps take raw memory, with the gate for each direction."""

    def __init__(self, spec: Spec) -> None:
        self.runner = programs.runner_for(spec) if runs_programs(spec.device) else None
        self.function: Any = None  # Both directions as one node of the C++ interpreter.
        steps = ReferenceSteps(spec) if self.runner is None else programs.SingleSteps(self.runner)
        super().__init__(spec, steps)

    def forms(self) -> tuple[Form | None, ...]:
        """Of the `Inputs`."""
        spec, types, strides = self.spec, self.spec.types, self.spec.strides
        shape, scale_shape = spec.shape, spec.scale_shape
        return (
            Form(shape, strides, types.input),
            Form(shape, strides, types.residual) if types.residual else None,
            *(vector(shape[-1], dtype) for dtype in types.parameters),
            Form(scale_shape, contiguous_strides(scale_shape), types.row_scale)
            if types.row_scale
            else None,
        )

    def backward_forms(self, has_grad_z: bool) -> tuple[Form | None, ...]:
        """Of `Incoming` and `Saved`."""
        spec, (_, _, weight, _, _, row_scale) = self.spec, self.forms()
        strides, rows = spec.strides, prod(spec.shape[:-1])
        output, z = (
            Form(spec.shape, strides, spec.out_dtype),
            Form(spec.shape, strides, spec.z_dtype),
        )
        stats = Form((2, rows), (rows, 1), accumulator(spec.types.input))
        return output, z if has_grad_z else None, z, weight, stats, row_scale

    @functools.cached_property
    def gate(self) -> Gate:
        return Gate(self.spec.device, Inputs._fields, self.forms())

    @functools.cached_property
    def backward_gates(self) -> list[Gate]:
        """Without and with a gradient for z."""
        forms = map(self.backward_forms, (False, True))
        return [Gate(self.spec.device, _BACKWARD_NAMES, each) for each in forms]

    def admit_backward(self, incoming: Incoming, saved: Saved) -> tuple[Incoming, Saved]:
        gate, tensors = self.backward_gates[incoming.grad_z is not None], (*incoming, *saved)
        if gate.knows(tensors):
            return incoming, saved
        admitted = gate.admit(tensors)
        return Incoming(*admitted[:2]), Saved(*admitted[2:])


prepare = functools.lru_cache(SHARED_PLANS)(EagerPlan)

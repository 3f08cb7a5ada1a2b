"""Both directions of the layer norm, for every call of one spec."""

import functools
from math import prod

from .._backend import cuda_backend
from .._checks import accumulator
from .._gate import Form, Gate, vector
from .._plan_cache import MOST_PLANS
from .call import Incoming, Saved, Spec, Steps, Types, contiguous_strides
from .reference import ReferenceSteps


class Plan:
    def __init__(self, spec: Spec, steps: Steps) -> None:
        self.spec, self.steps, self.drops = spec, steps, spec.options.drops
        self.returns_stats = spec.options.return_stats
        # With nothing between them, the input and the residual have one gradient.
        self._is_plain_sum = not spec.scales_input and spec.types.input == spec.types.residual
        self._needs: dict[tuple[bool, ...], tuple[Types, bool]] = {}

    def needs(self, flags: tuple[bool, ...]) -> tuple[Types, bool]:
        """The gradients to compute for these inputs, and whether the input's is the residual's."""
        if flags not in self._needs:
            is_shared = self._is_plain_sum and flags[0] and flags[1]
            types = Types(*(t if f else None for t, f in zip(self.spec.types, flags, strict=True)))
            self._needs[flags] = types._replace(residual=None) if is_shared else types, is_shared
        return self._needs[flags]

    def admit_backward(self, incoming: Incoming, saved: Saved) -> tuple[Incoming, Saved]:
        """The same tensors, in the form in which the steps need them."""
        raise NotImplementedError


class EagerPlan(Plan):
    """A plan whose steps take raw memory, with the gate for each direction."""

    def __init__(self, spec: Spec) -> None:
        on_cpu = spec.device.type == "cpu"
        super().__init__(
            spec,
            ReferenceSteps(spec) if on_cpu else cuda_backend("layer_norm.steps").CudaSteps(spec),
        )
        types, rows, width = spec.types, prod(spec.shape[:-1]), spec.shape[-1]
        whole = Form(spec.shape, spec.strides, types.input)
        z, weight = whole._replace(dtype=spec.z_dtype), vector(width, types.weight)
        row_scale = None
        if types.row_scale is not None:
            shape = spec.scale_shape
            row_scale = Form(shape, contiguous_strides(shape), types.row_scale)
        self.gate = Gate(
            spec.device,
            {
                "input": whole,
                "residual": whole._replace(dtype=types.residual) if types.residual else None,
                "weight": weight,
                "bias": vector(width, types.bias),
                "input_bias": vector(width, types.input_bias),
                "row_scale": row_scale,
            },
        )
        self.backward_gates = [  # Without and with a gradient for z.
            Gate(
                spec.device,
                {
                    "the output's gradient": whole._replace(dtype=spec.out_dtype),
                    "z's gradient": grad_z,
                    "the saved z": z,
                    "the saved weight": weight,
                    "the saved statistics": Form((2, rows), (rows, 1), accumulator(types.input)),
                    "the saved row_scale": row_scale,
                },
            )
            for grad_z in (None, z)
        ]

    def admit_backward(self, incoming: Incoming, saved: Saved) -> tuple[Incoming, Saved]:
        gate, tensors = self.backward_gates[incoming.grad_z is not None], (*incoming, *saved)
        if gate.knows(tensors):
            return incoming, saved
        admitted = gate.admit(tensors)
        return Incoming(*admitted[:2]), Saved(*admitted[2:])


prepare = functools.lru_cache(MOST_PLANS)(EagerPlan)

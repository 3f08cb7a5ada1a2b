"""The distributed algorithm: in each direction a local step, an all-reduce, a local step."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._backend import cuda_backend
from .._exchange.exchange import BACKWARD, CLOSED, FORWARD, Exchange
from .._gate import Form, Gate, vector
from .._plan_cache import MOST_PLANS
from . import layout
from .call import Inputs, Needs, Saved, Spec, Steps
from .masks import mask_form
from .reference import ReferenceSteps

Gradients = tuple[Tensor | None, ...]  # In the order of `Needs`.


class Plan:
    """Both directions, for every call of one spec. The exchange is each call's own, so that no
    cached plan keeps a process group alive."""

    def __init__(self, spec: Spec, steps: Steps) -> None:
        self.spec, self.steps = spec, steps
        self._training, self._inplace = spec.options.training, spec.options.inplace
        self._saves_residual, self._gives_g = spec.saves_residual, spec.gives_g
        self._rounds = range(1 + spec.is_centred if self._training else 0)

    def forward(
        self, inputs: Inputs, exchange: Exchange | None, layer: int
    ) -> tuple[Tensor, tuple[Any, ...], Tensor | None]:
        """Returns the output, the values of `Saved`, and the statistics."""
        sums, slot = None, 0 if exchange is None else exchange.slot()
        try:
            for _ in self._rounds:
                sums = self.steps.local_stats(inputs, sums, slot, layer)
                if exchange is not None:
                    sums = exchange.all_reduce(sums, FORWARD, layer)
            output, statistics, open_bits = self.steps.affine(inputs, sums, slot)
        except BaseException:
            _abandon(exchange)
            raise
        values = (None, output) if self._inplace else (inputs.input, None)
        residual = inputs.residual if self._saves_residual else None
        saved = *values, inputs.weight, inputs.bias, residual, open_bits, inputs.mask
        return output, saved, statistics

    def backward(
        self,
        gradient: Tensor,
        saved: Saved,
        statistics: Tensor,
        needs: Needs,
        exchange: Exchange | None,
        layer: int,
    ) -> tuple[Gradients, Tensor | None]:
        """Returns the gradients, and the sums of all ranks."""
        grad_input = grad_weight = grad_bias = sums = None
        slot = 0 if exchange is None else exchange.slot()
        try:
            if self._training or needs.weight or needs.bias or self._gives_g:
                local = self.steps.backward_stats(gradient, saved, statistics, needs, slot, layer)
                sums, grad_weight, grad_bias, g = local
                gradient = gradient if g is None else g
                if exchange is not None:  # Even if this rank needs no input gradient: another may.
                    sums = exchange.all_reduce(sums, BACKWARD, layer)
            if needs.input:
                totals = sums if self._training else None
                grad_input = self.steps.backward_data(gradient, saved, statistics, totals, slot)
            elif exchange is not None:
                exchange.write_ticket(CLOSED)
        except BaseException:
            _abandon(exchange)
            raise
        return (grad_input, grad_weight, grad_bias, gradient if needs.residual else None), sums

    def admit_backward(self, grad_output: Tensor, saved: Saved) -> tuple[Tensor, Saved]:
        """The same tensors, in the form in which the steps need them."""
        raise NotImplementedError


def _abandon(exchange: Exchange | None) -> None:
    if exchange is not None:
        exchange.abandon()


class EagerPlan(Plan):
    """A plan whose steps take raw memory, with the gate for each direction."""

    def __init__(self, spec: Spec) -> None:
        on_cpu = spec.device.type == "cpu"
        super().__init__(
            spec,
            ReferenceSteps(spec) if on_cpu else cuda_backend("batch_norm.steps").CudaSteps(spec),
        )
        self.device = -1 if on_cpu else spec.device.index
        channels, types = spec.shape[1], spec.types
        whole = Form(spec.shape, spec.strides, types.input)
        weight, bias = vector(channels, types.weight), vector(channels, types.bias)
        mask_shape, mask_strides = mask_form(spec.shape, spec.strides)
        mask = Form(mask_shape, mask_strides, torch.bool) if types.mask else None
        self.gate = Gate(
            spec.device,
            {
                "input": whole,
                "weight": weight,
                "bias": bias,
                "residual": whole if types.residual else None,
                "mask": mask,
                "running_mean": vector(channels, types.running_mean),
                "running_var": vector(channels, types.running_var),
                "num_batches_tracked": Form((), (), torch.int64)
                if types.num_batches_tracked
                else None,
            },
        )
        bits = None
        if spec.saves_bits:
            bits = vector(layout.open_bits_bytes(*whole, spec.device), torch.uint8)
        self.backward_gate = Gate(
            spec.device,
            {
                "the output's gradient": whole,
                "the saved input": None if self._inplace else whole,
                "the saved output": whole if self._inplace else None,
                "the saved weight": weight,
                "the saved bias": bias,
                "the saved residual": whole if self._saves_residual else None,
                "the saved activation bits": bits,
                "the saved mask": mask,
            },
        )

    def admit_backward(self, grad_output: Tensor, saved: Saved) -> tuple[Tensor, Saved]:
        tensors = grad_output, *saved
        if self.backward_gate.knows(tensors):
            return grad_output, saved
        grad_output, *rest = self.backward_gate.admit(tensors)
        return grad_output, Saved(*rest)


prepare = functools.lru_cache(MOST_PLANS)(EagerPlan)


def write_back(originals: Inputs, admitted: Inputs) -> None:
    """After a training call: running statistics that the gate had to copy get their new values."""
    for original, copy in zip(originals.running, admitted.running, strict=True):
        if original is not None and copy is not None and copy is not original:
            original.data.copy_(copy)

"""Batch norm, as the engine sees it. Each direction is a step, an all-reduce and a step.

`statistics` are what forward normalises with, in float64: in training the sums of x and x² and the
count, and in eval a copy of the running mean and variance. `sums` are those of g and of g times
the normalised input, with g the gradient at the activation's input. `_distributed/mismatch.py`
explains the marks in the last place of both.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor, float64

from .._engine.norm import Direction, Form, Norm, Spec, Step, vector
from .._engine.route import register
from . import cpu, first_pass, formulas, layout, mask_blocks
from .activations import is_piecewise
from .call import (
    MASK_SHAPE,
    RUNNING,
    Inputs,
    Options,
    activates_sum,
    check_arguments,
    is_centred,
    passes_on_g,
    saves_bits,
)
from .cuda import launches
from .pool import Pool

_PER_CHANNEL = "a value for each of the input's channels (dimension 1)"


class BatchNorm(Norm):
    name, Inputs, trainable, Options = "sync_batch_norm", Inputs, 4, Options
    saved = "input", "output", "weight", "bias", "residual", "open_bits", "mask", "choices"
    changes, marks = RUNNING, ("weight", "running_mean")
    least_dims, input_shape, width_dim = 2, "(N, C, *)", 1
    shape_reasons = dict.fromkeys(["weight", "bias", *RUNNING[:2]], _PER_CHANNEL) | {
        "residual": "the input's shape",
        "mask": MASK_SHAPE,
    }
    cpu, cuda = cpu, launches
    check = staticmethod(check_arguments)
    gradients = staticmethod(formulas.backward)

    def forward(self, kind: Spec) -> Direction:
        options = kind.options
        rounds = 1 + is_centred(kind) if options.training else 0
        sum_up = Step("local_stats", ("statistics",), is_summed=True)
        output = "input" if options.inplace and not kind.in_op else "output"
        made = {
            "output": output != "input",
            "open_bits": saves_bits(kind),
            "choices": kind.for_backward and options.pool,
            "statistics": kind.for_backward and not options.training,
        }
        values = (None, output) if options.inplace else ("input", None)
        is_smooth = activates_sum(kind) and not is_piecewise(options.activation)
        saved = *values, "weight", "bias", "residual" if is_smooth else None, *self.saved[5:]
        changes = RUNNING if options.training and options.tracks else ()
        steps = [sum_up] * rounds + [Step.making("affine", made)]
        return Direction(steps, (*[output] * len(self.outputs), *saved, "statistics"), changes)

    def backward(self, kind: Spec, needs: Sequence[bool], given: Sequence[bool]) -> Direction:
        """Where the residual's gradient is g, that takes the place of the output's. Elsewhere the
        sum of a fork's two does."""
        (input, weight, bias, residual), training = needs, kind.options.training
        gives_g = passes_on_g(kind) or any(given[1:])
        made = {"sums": True, "grad_weight": weight, "grad_bias": bias, "grad_output": gives_g}
        steps = [Step.making("backward_stats", made, is_summed=training)]
        steps *= bool(training or weight or bias or gives_g)
        if input:
            steps.append(Step("backward_data", ("grad_input",)))
        elif training:
            steps.append(Step("compare_marks"))
        grad_residual = "grad_output" if residual else None
        return Direction(steps, ("grad_input", "grad_weight", "grad_bias", grad_residual))

    def forms(self, spec: Spec) -> dict[str, Form | None]:
        channels, types, options = spec.shape[1], spec.types, spec.options
        whole, sums = Form(spec.shape, spec.strides, types.input), vector(2 * channels + 1, float64)
        is_used = options.tracks or not options.training
        bits = layout.open_bits_bytes(*whole, spec.device) if saves_bits(spec) else 0
        output = whole
        if options.pool:
            _, _, height, width = shape = Pool(*options.pool).output_shape(spec.shape)
            strides = height * width * channels, 1, width * channels, channels
            output = Form(shape, strides, types.input)
        return {
            "input": whole,
            "weight": vector(channels, types.weight),
            "bias": vector(channels, types.bias),
            "residual": types.residual and whole,
            "mask": types.mask and layout.mask_form(spec.shape, spec.strides),
            "running_mean": vector(channels, types.running_mean) if is_used else None,
            "running_var": vector(channels, types.running_var) if is_used else None,
            "num_batches_tracked": Form((), (), torch.int64),
            "output": output,
            "twin": output,
            "choices": Form(*output[:2], torch.uint8),
            "open_bits": vector(bits, torch.uint8),
            "statistics": sums if options.training else vector(2 * channels, float64),
            "sums": sums,
        }

    def reads_slice(self, spec: Spec, gap: int) -> bool:
        _, channels, inner = layout.split(spec.shape, spec.strides)
        is_in_vectors = gcd(channels, gap) * inner * spec.types.input.itemsize % 16 == 0
        return is_in_vectors and not spec.options.pool

    def strides(self, input: Tensor, options: Any, in_op: bool) -> tuple[int, ...]:
        return layout.dense_strides(input, options.inplace and not in_op)

    def dtypes(self, name: str, input: Tensor, options: Any) -> tuple[torch.dtype, ...]:
        exact = {"residual": (input.dtype,), "mask": (torch.bool,)}
        return exact.get(name, (input.dtype, torch.float32))

    def is_checked_for_good(self, input: Tensor, options: Any) -> bool:
        return not options.inplace and input.numel() != input.shape[1]

    def screen(self, inputs: Any, options: Any, is_synchronised: bool, in_op: bool) -> Any:
        if in_op:
            mask_blocks.check_graphs_masks()
        elif not options.inplace and layout.is_transposed_sequence(inputs.input):
            inputs = inputs._replace(input=inputs.input.contiguous())
        return first_pass.counted_once(inputs, options, is_synchronised)

    def formula(self, inputs: Any, options: Any, is_synchronised: bool, is_recorded: bool) -> Any:
        return formulas.forward(self, inputs, options, is_synchronised, is_recorded)


class ForkedBatchNorm(BatchNorm):
    """It gives its output twice, for two branches. Backward then takes both of their gradients,
    which autograd would have added in a pass of its own."""

    name, outputs, differentiable = "forked_batch_norm", ("output", "twin"), 2

    def formula(self, *call: Any) -> Any:  # type: ignore[override]
        return (super().formula(*call),) * 2


BATCH_NORM: BatchNorm = register(BatchNorm())
FORKED_BATCH_NORM: BatchNorm = register(ForkedBatchNorm())

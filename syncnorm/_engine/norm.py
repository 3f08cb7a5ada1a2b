"""How a norm describes itself to the engine. CONTRIBUTING.md shows how to add one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which a tensor of this type is computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Form(NamedTuple):
    """A tensor, as a step expects it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def with_gap(self, dim: int, gap: int) -> "Form":
        """That of a slice, from a tensor that is `gap` wider in this dimension."""
        width, row = self.shape[dim], self.shape[dim] * self.strides[dim]
        strides = (step // width * (width + gap) if step >= row else step for step in self.strides)
        return Form(self.shape, (*strides,), self.dtype)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:  # A tracer's size must not be compared.
        strides.append(strides[-1] * (max(size, 1) if type(size) is int else size))
    return tuple(reversed(strides))


def contiguous(shape: tuple[int, ...], dtype: torch.dtype | None) -> Form | None:
    return None if dtype is None else Form(shape, contiguous_strides(shape), dtype)


def vector(length: int, dtype: torch.dtype | None) -> Form | None:
    return None if dtype is None else Form((length,), (1,), dtype)


class Spec(NamedTuple):
    """All that a plan depends on. Without its sizes, it is a *kind* of call."""

    norm: "Norm"
    device: torch.device
    types: Any  # The norm's `Inputs`, with each tensor's dtype in its place.
    options: Any
    for_backward: bool
    in_op: bool  # A custom op overwrites no input, and leaves no byte of a result undefined.
    shape: tuple[int, ...]  # The input's,
    strides: tuple[int, ...]  # as the steps take it.


class Step(NamedTuple):
    """A norm's work on one rank. Each device has a function of this name, which is given the
    tensors so far, and fills in those that the step `makes`. They replace any of the same name."""

    name: str
    makes: tuple[str, ...] = ()
    is_summed: bool = False  # The tensor that it carries over is then added up across ranks.

    @classmethod
    def making(cls, name: str, made: Mapping[str, Any], is_summed: bool = False) -> "Step":
        """It makes those names whose values are true."""
        return cls(name, tuple(each for each, is_made in made.items() if is_made), is_summed)


# The engine's own step. It draws an int64 below `SEEDS` from torch's generator, and so follows
# manual_seed, graph replays and checkpointing.
DRAW_SEED, SEEDS = Step("draw_seed", ("seed",)), 2**62


class Direction(NamedTuple):
    steps: Sequence[Step]
    # Forward: the outputs, the saved tensors and the kept one. Backward: the inputs' gradients.
    # Each is None or a name, which stands for None too if there is no such tensor. If the first two
    # outputs are one tensor, the caller gets two on that memory, each with a gradient of its own.
    results: Sequence[str | None]
    changes: tuple[str, ...] = ()  # The inputs that it updates.


class Call(NamedTuple):
    """What a step on the CPU knows besides its tensors."""

    spec: Spec
    identity: int  # Of the layer: see `_distributed/mismatch.py`.
    is_whole: bool  # The direction's steps run together, and not each in a custom op of its own.


class Norm:
    """One object stands for each norm. Its tensors go by name, and that of the gradient of `x` is
    `grad_x`. If it has the option `inplace`, that puts the first output in the input."""

    name: str
    Inputs: Any  # A NamedTuple of optional tensors that starts with `input`,
    trainable: int  # of which so many can get a gradient.
    Options: Any  # A NamedTuple of constants.
    outputs: tuple[str, ...] = ("output",)
    differentiable = 1  # So many of those have a gradient.
    saved: tuple[str, ...]  # For backward. The first that is present has the input's shape.
    # Forward carries this one from step to step, and backward `sums`. It reaches backward without
    # passing saved-tensor hooks, since one that rounds would ruin it.
    kept = "statistics"
    changes: tuple[str, ...] = ()  # The inputs that a call may update.
    # If it synchronises: two inputs by which a compiled graph knows the layer. The first is saved.
    marks: tuple[str, ...] = ()

    least_dims, input_shape = 1, "(*, width)"
    width_dim = -1  # Calls that differ only in the input's other sizes need no new checks.
    shape_reasons: Mapping[str, str] = {}  # The inputs to check, each with what its shape means.

    # The functions of the steps. On the CPU each takes a `Call`, and for a GPU a `Builder`; then
    # the tensors that it is given, and those that it makes. `cuda` also has `sizes(spec, gpu)`.
    cpu: Any
    cuda: Any = None
    compiles_width = False  # Whether its kernels are compiled for the width.
    vectors: tuple[str, ...] = ()  # Unless these start on 16 bytes, other kernels serve the call.

    # `screen(inputs, options, is_synchronised, in_op)` gives the inputs that this pass takes. It
    # sees each call in a checkpoint, but of other calls only the first of a kind.
    screen: Callable[[Any, Any, bool, bool], Any] | None = None

    def check(self, inputs: Any, options: Any, is_alone: bool, /) -> tuple[Any, Any]:
        """Refuses bad input, besides the shapes, types and devices, which the engine checks.
        Returns the inputs and options as the steps take them."""
        return inputs, options

    def dtypes(self, name: str, input: Tensor, options: Any) -> tuple[torch.dtype, ...]:
        """Those that the named input may have."""
        return input.dtype, torch.float32

    def is_checked_for_good(self, input: Tensor, options: Any) -> bool:
        """Whether a like call can skip the checks, as they look at nothing but forms."""
        return True

    def strides(self, input: Tensor, options: Any, in_op: bool) -> tuple[int, ...]:
        return contiguous_strides(input.shape)

    def reads_slice(self, spec: Spec, gap: int) -> bool:
        """Whether backward can read an output's gradient in place, where that is a slice of a
        tensor that is `gap` wider, as after a `cat`."""
        return False

    def forms(self, spec: Spec) -> dict[str, Form | None]:
        """Of each named tensor but the gradients. An input that is absent has None."""
        raise NotImplementedError

    def forward(self, kind: Spec) -> Direction:
        raise NotImplementedError

    def backward(self, kind: Spec, needs: Sequence[bool], given: Sequence[bool]) -> Direction:
        """For the inputs that need a gradient, and the outputs that have one. The first output's
        is zeros if it has none."""
        raise NotImplementedError

    def formula(
        self, inputs: Any, options: Any, is_synchronised: bool, is_recorded: bool, /
    ) -> Any:
        """The result in torch's own ops, for transforms, and for export and fx, where it
        `is_recorded`. The arguments have not been checked."""
        raise NotImplementedError

    def gradients(
        self, plan: Any, given: Any, needs: Sequence[bool], ranks: tuple[Any, int, bool], /
    ) -> Sequence[Tensor | None]:
        """Backward in torch's own ops. `ranks` are the exchange, the identity, and whether no
        rank's input needs a gradient."""
        raise NotImplementedError(f"{self.name} has no double backward and no batched gradients")

    @functools.cached_property
    def marks_of(self) -> Callable[[Sequence[Any]], Any]:
        return itemgetter(*map(self.Inputs._fields.index, self.marks))

    def needs_backward(self, inputs: Sequence[Any]) -> bool:
        return torch.is_grad_enabled() and any(
            getattr(each, "requires_grad", None) is True for each in inputs[: self.trainable]
        )

    def spec(self, inputs: Any, options: Any, for_backward: bool, in_op: bool) -> Spec:
        input, types = inputs[0], (None if each is None else each.dtype for each in inputs)
        sizes = tuple(input.shape), self.strides(input, options, in_op)
        return Spec(self, input.device, self.Inputs(*types), options, for_backward, in_op, *sizes)

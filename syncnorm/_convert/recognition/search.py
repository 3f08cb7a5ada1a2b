"""Finds out whether another library's layer is a layer norm, for one kind of input.

The other modules here show its forward to be a plain formula, and record the ops. Replayed in
float64 beside ours, they say which formula it is. No class is known by name.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._layer_norm import formulas
from ..._torch.tracing import unobserved
from . import NotPlainError
from .objects import Run
from .reads import Reads
from .tensors import Node, Tape

_FREE_SIZES = 2, 3, 5, 7, 11, 13, 17, 19  # For the dimensions that are not normalised.
_ANY_WIDTH = 29  # For a layer that has none of its own.
_TOLERANCE = 1e-12  # Of the largest value.
# Of the input, the weight and the bias, after those at which eps decides.
_SCALES = (1.0, 1.0, 1.0), (1e15, 1e8, 1.0), (1e-15, 1.0, 0.0)


class Kind(NamedTuple):
    """All of an input that a plain formula may depend on, besides its width and autocast."""

    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # Of its dimensions in memory.


class Norm(NamedTuple):
    """What a layer computes."""

    shape: tuple[int, ...]  # What it normalises: the last dimensions, or dimension 1.
    is_channels_first: bool
    weight: str | None  # The names of its tensors.
    bias: str | None
    eps: float
    rms: bool
    zero_centered: bool
    dtype: torch.dtype  # Of the output.
    order: tuple[int, ...]


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions, from the outermost in memory."""
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def recognise(
    layer: nn.Module, cls: type[nn.Module], reads: Reads, kind: Kind, shape: Sequence[int]
) -> Norm | str:
    """What `cls.forward` computes for such input, or why it is not known to be a layer norm."""

    def like_real(tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    return _search(layer, cls, reads, [(kind, *each) for each in _axes(layer, shape)], like_real)


def reason_to_leave(layer: nn.Module) -> str | None:
    """Unless it is a layer norm for some float32 input on the CPU."""
    if [*layer.children(), *layer.buffers()]:
        return "it has buffers or children"
    if len(inspect.signature(type(layer).forward).parameters) != 2:
        return "its forward does not take just one tensor"
    shapes = [tuple(n for n in each if n != 1) or (1,) for each in _stated_shapes(layer)]
    trials = [
        (Kind(torch.float32, torch.device("cpu"), tuple(range(rank))), shape, is_first)
        for shape in dict.fromkeys([*shapes, *_stated_shapes(layer), (_ANY_WIDTH,)])
        for others in (2, 3, 1, 4)
        for is_first in (False, True)[: 1 + (len(shape) == 1 and others > 1)]
        for rank in [others + len(shape)]
    ]
    found = _search(layer, type(layer), None, trials, _on_cpu)
    return found if isinstance(found, str) else None


def _on_cpu(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=torch.float32, device="cpu")


def _stated_shapes(layer: nn.Module) -> list[tuple[int, ...]]:
    """Guesses at what it normalises. FSDP1 turns parameters into plain attributes."""
    values = *layer.parameters(recurse=False), *vars(layer).values()
    shapes = [tuple(each.shape) for each in values if isinstance(each, Tensor)]
    stated = vars(layer).get("normalized_shape")
    if isinstance(stated, (int, tuple, list)):
        shapes.append((stated,) if isinstance(stated, int) else tuple(stated))
    return [shape for shape in shapes if shape]


def _axes(layer: nn.Module, shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], bool]]:
    for stated in dict.fromkeys([*_stated_shapes(layer), tuple(shape[-1:])]):
        if tuple(shape[-len(stated) :]) == stated:
            yield stated, False
    if len(shape) > 2:
        yield (shape[1],), True


def _search(
    layer: nn.Module,
    cls: type[nn.Module],
    reads: Reads | None,
    trials: Sequence[tuple[Kind, tuple[int, ...], bool]],
    small: Callable[[Tensor], Tensor],
) -> Norm | str:
    reasons = []
    for trial in trials:
        try:
            with unobserved():
                return _Trial(layer, cls, reads or Reads(layer), small, *trial).norm()
        except NotPlainError as deed:
            reasons.append(f"its forward {deed}")
        except Exception:  # It does not take such input, or uses a stand-in in an unknown way.
            continue
    return reasons[0] if reasons else "its forward is not known to be a plain formula"


class _Trial:
    def __init__(
        self,
        layer: nn.Module,
        cls: type[nn.Module],
        reads: Reads,
        small: Callable[[Tensor], Tensor],
        kind: Kind,
        shape: tuple[int, ...],
        is_channels_first: bool,
    ) -> None:
        self._shape, self._is_first = shape, is_channels_first
        unused = itertools.cycle([size for size in _FREE_SIZES if size not in shape][:3])
        free = [*itertools.islice(unused, len(kind.order) - len(shape))]
        sizes = (free[0], *shape, *free[1:]) if is_channels_first else (*free, *shape)
        input = torch.empty_permuted(sizes, kind.order, dtype=kind.dtype, device=kind.device)
        self._tape = Tape(free)
        self._input, run = (
            Node(self._tape, input.zero_(), True),
            Run(layer, reads, self._tape, small),
        )
        self._output = run.forward(cls, self._input)
        self._parameters = {k: v for k, v in run.parameters.items() if v in self._tape.used}
        self._generator = torch.Generator().manual_seed(0)

    def norm(self) -> Norm:
        input, output = self._input.small, self._output.small
        if self._tape.dtypes - {input.dtype, output.dtype, torch.float32, torch.float64}:
            raise NotPlainError("rounds to a type that is neither its input's nor its output's")
        sizes = {node.small.numel() for node in self._parameters.values()}
        fits = sizes <= {math.prod(self._shape)} and len(self._parameters) <= 2
        if fits and output.shape == input.shape:
            for norm in self._candidates():
                if all(self._agrees(norm, self._sample(norm, *scales)) for scales in _SCALES):
                    return norm
        raise NotPlainError("computes something else than a layer norm or an RMS norm")

    def _candidates(self) -> Iterator[Norm]:
        """Those that agree on input so small that eps decides."""
        names = [*self._parameters, None, None][:2]
        result = self._output.small.dtype, order_of(self._output.small)
        for eps in dict.fromkeys([*(n for n in self._tape.addends if 0 < n < math.inf), 0.0]):
            for weight, bias in dict.fromkeys(itertools.permutations(names)):
                norm = Norm(self._shape, self._is_first, weight, bias, eps, False, False, *result)
                sample = self._sample(norm, math.sqrt(eps) or 1.0, 1.0, 1.0)
                for rms, zero_centered in itertools.product((False, True), repeat=2):
                    norm = norm._replace(rms=rms, zero_centered=zero_centered)
                    if (weight or not zero_centered) and self._agrees(norm, sample):
                        yield norm

    def _sample(self, norm: Norm, *scales: float) -> tuple[Any, ...]:
        """An input, a weight, a bias, and what the forward makes of them."""
        given, values = {}, []
        nodes = self._input, *map(self._parameters.get, (norm.weight or "", norm.bias or ""))
        for node, scale in zip(nodes, scales, strict=True):
            if node is not None:
                noise = torch.empty(node.small.shape, dtype=torch.float64, device="cpu")
                given[node] = scale * noise.uniform_(-1, 3, generator=self._generator)
            values.append(None if node is None else given[node])
        return *values, self._tape.replay(given, self._output)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(1, -1) if self._is_first else tensor.flatten(-len(self._shape))

    def _agrees(self, norm: Norm, sample: tuple[Any, ...]) -> bool:
        input, weight, bias, found = sample
        exact = formulas.normalise(self._rows(input), norm.eps, norm.rms)[0]
        exact = exact if weight is None else exact * (weight.flatten() + norm.zero_centered)
        exact = exact if bias is None else exact + bias.flatten()
        return bool((self._rows(found) - exact).abs().max() <= _TOLERANCE * exact.abs().max())

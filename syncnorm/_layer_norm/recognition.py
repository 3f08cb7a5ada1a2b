"""Finds out whether another library's layer is a layer norm, by running it beside the formula.

A stand-in with random parameters runs on the CPU, forward and backward, in both modes, on inputs
of several ranks and sizes. No class is known by name.
"""

import inspect
import itertools
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch.modules import stand_in, tables
from . import formulas

_LEADING = 2, 3, 2, 2  # The sizes of a probe's other dimensions.
_ANY_WIDTH = (29,)  # For a layer that has none of its own. It is a prime, so groups cannot fit.
_USUAL_EPS = 1e-5, 1e-6  # For a class that keeps no eps as an attribute.
# Of the largest value. Float32 is within 1e-6, and dividing by width - 1 is off by 1 / (2 width).
_TOLERANCE = 3e-6


class Norm(NamedTuple):
    """What a layer computes."""

    weight: str | None  # The names of its parameters.
    bias: str | None
    shape: tuple[int, ...] | None  # What it normalises. None is one dimension of any size.
    eps: float | None  # None is the epsilon of the type in which it computes.
    rms: bool
    zero_centered: bool
    # For each rank of input at which it does so: whether it is dimension 1, not the last.
    is_channels_first: Mapping[int, bool]

    def eps_for(self, dtype: torch.dtype) -> float:
        wide = torch.promote_types(dtype, torch.float32)
        return torch.finfo(wide).eps if self.eps is None else self.eps


def settings_of(layer: nn.Module) -> dict[str, Any]:
    """All that a forward may depend on, besides its mode and the values of its parameters."""
    public = {name: value for name, value in vars(layer).items() if not name.startswith("_")}
    absent = {name: None for name, value in tables(layer)[0].items() if value is None}
    others = "training", *_parameters_of(layer)
    return {name: value for name, value in (public | absent).items() if name not in others}


def _parameters_of(layer: nn.Module) -> dict[str, Tensor]:
    """FSDP1 turns them into plain attributes."""
    plain = {name: value for name, value in vars(layer).items() if torch.is_tensor(value)}
    return dict(layer.named_parameters(recurse=False)) | plain


_known: dict[Any, Norm | None] = {}


def recognise(layer: nn.Module, cls: type[nn.Module]) -> Norm | None:
    """What `cls.forward` computes for this layer, if our kernels can do the same."""
    shapes = {name: tuple(p.shape) for name, p in _parameters_of(layer).items()}
    settings = settings_of(layer)
    if [*layer.children(), *layer.buffers()]:
        return None
    if len(inspect.signature(cls.forward).parameters) != 2:
        return None
    is_plain = all(isinstance(v, (Real, str, tuple, type(None))) for v in settings.values())
    key = cls, repr((shapes, settings))
    if not is_plain or key not in _known:
        with ThreadPoolExecutor(1) as fresh:  # It has none of this thread's modes and hooks.
            _known[key] = fresh.submit(_search, layer, cls, shapes, settings).result()
    return _known[key]


def _search(
    layer: nn.Module, cls: type[nn.Module], shapes: dict[str, Any], settings: dict[str, Any]
) -> Norm | None:
    stated = settings.get("normalized_shape")
    shape = next(iter(shapes.values()), (stated,) if isinstance(stated, int) else stated)
    if len(shapes) > 2 or any(each != shape for each in shapes.values()) or shape == ():
        return None
    weight, bias = [*shapes, None, None][:2]
    epsilons = [v for n, v in settings.items() if "eps" in n and isinstance(v, Real | None)]
    forms = itertools.product(
        epsilons or _USUAL_EPS, (False, True), (False, True)[: 1 + bool(weight)]
    )
    trial = _Trial(layer, cls, shapes)
    for eps, rms, zero_centered in forms:
        norm = Norm(weight, bias, shape and tuple(shape), eps, rms, zero_centered, {})  # type: ignore[arg-type]
        if axes := _axes(trial, norm):
            return norm._replace(is_channels_first=axes)
    return None


def _axes(trial: "_Trial", norm: Norm) -> dict[int, bool]:
    shape = norm.shape or _ANY_WIDTH
    found: dict[int, bool] = {}
    for others in range(len(_LEADING) + 1):
        axes = [False, True] if others > 1 and len(shape) == 1 else [False]
        agreeing = [axis for axis in axes if trial.agrees(norm, _LEADING[:others], axis)]
        if len(agreeing) > 1:  # It picks the axis by size, which real input can leave open.
            return {}
        found |= {others + len(shape): axis for axis in agreeing}
    return found


class _NoSurprises(TorchFunctionMode):
    """Refuses what a trial cannot vouch for: other ranks, and ops that act only on rare values."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
        if re.search(r"^torch\.distributed|c10d|clamp|clip|nan|inf|\.(item|where|__bool__)$", name):
            raise NotImplementedError(name)
        return function(*args, **(kwargs or {}))


class _Trial:
    def __init__(self, layer: nn.Module, cls: type[nn.Module], shapes: dict[str, Any]) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.parameters = {name: nn.Parameter(self._random(size)) for name, size in shapes.items()}
        self.twin = stand_in(layer, cls, self.parameters)

    def _random(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def agrees(self, norm: Norm, leading: tuple[int, ...], is_channels_first: bool) -> bool:
        """On inputs so small that eps decides, of usual size, and large."""
        shape = *leading, *(norm.shape or _ANY_WIDTH)
        for size, training in (
            (max(norm.eps_for(torch.float32), 1e-20) ** 0.5, True),
            (1, False),
            (1e4, True),
        ):
            x = self._random(shape)
            x.view(-1)[::2] += 4  # Every row has a mean, and a deviation far above rounding.
            self.twin.training = training
            if not self._agrees_on(norm, (size * x).requires_grad_(), is_channels_first):
                return False
        return True

    def _agrees_on(self, norm: Norm, x: Tensor, is_channels_first: bool) -> bool:
        leaves, grad, before = (
            [x, *self.parameters.values()],
            self._random(x.shape),
            {**vars(self.twin)},
        )
        try:
            with _NoSurprises():
                output = self.twin.forward(
                    x.movedim(-1, 1).contiguous() if is_channels_first else x
                )
            output = output.movedim(1, -1) if is_channels_first else output
            found = output, *torch.autograd.grad(output, leaves, grad)
        except Exception:  # It does not take such input.
            return False
        if any(before.get(name) is not value for name, value in vars(self.twin).items()):
            return False  # It keeps a record of its calls.

        rows = x.double().flatten(-len(norm.shape or _ANY_WIDTH))
        exact, _, rstd = formulas.normalise(rows, norm.eps_for(x.dtype), norm.rms)
        gain: Any = 1 if norm.weight is None else self.parameters[norm.weight].double()
        gain = gain + norm.zero_centered
        exact = exact.view(x.shape) * gain + self.parameters.get(norm.bias or "", 0)
        wanted = exact, *torch.autograd.grad(exact, leaves, grad)
        scales = [each.abs().max() for each in wanted]
        scales[1] = (grad * gain).abs().max() * rstd.max()  # That one is a difference of terms.
        triples = zip(found, wanted, scales, strict=True)
        return all(
            a.shape == b.shape and (a - b).abs().max() <= _TOLERANCE * scale
            for a, b, scale in triples
        )

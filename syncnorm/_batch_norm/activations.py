"""The activations that batch norm can end with.

Each is one row here, and one functor of the same name in kernels/batch_norm/activation.cuh.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEFAULT_SLOPE = 0.01


class Spelling(NamedTuple):
    """A function, method or module class of torch or timm that can mean the activation."""

    name: str  # In lower case, without underscores.
    parameters: Mapping[str, Any] = {}  # Those after the input, in order, with their defaults.
    required: Mapping[str, Any] = {}  # The values for which it does mean the activation.


class Activation(NamedTuple):
    """Each function takes the activation's input and `negative_slope`."""

    spellings: tuple[Spelling, ...]
    function: Callable[[Tensor, float], Tensor]
    # A smooth activation has a derivative, and backward needs its input.
    derivative: Callable[[Tensor], Tensor] | None = None
    # A piecewise one passes the gradient on, except where it is closed: one bit says enough.
    is_closed: Callable[[Tensor], Tensor] | None = None
    leaks: bool = False  # Where closed, it multiplies by `negative_slope`, so it can be inverted.

    def backward(self, gradient: Tensor, value: Tensor, negative_slope: float) -> Tensor:
        """The gradient at the activation's input `value`, in differentiable ops."""
        if self.is_closed is not None:
            return self.let_through(gradient, self.is_closed(value), negative_slope)
        assert self.derivative is not None
        return gradient * self.derivative(value)

    def let_through(self, gradient: Tensor, closed: Tensor, negative_slope: float) -> Tensor:
        return torch.where(closed, gradient * negative_slope if self.leaks else 0, gradient)


def _silu_derivative(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def _hardswish_derivative(x: Tensor) -> Tensor:
    return torch.where(x <= -3, 0, torch.where(x >= 3, 1, x / 3 + 0.5))


def _gelu_derivative(x: Tensor) -> Tensor:
    return (1 + torch.erf(x * math.sqrt(0.5))) / 2 + x * (-x * x / 2).exp() / math.sqrt(2 * math.pi)


def _gelu_tanh_derivative(x: Tensor) -> Tensor:
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    t = torch.tanh(scale * x * (1 + cubic * x * x))
    return (1 + t + x * (1 - t * t) * scale * (1 + 3 * cubic * x * x)) / 2


def _mish_derivative(x: Tensor) -> Tensor:
    t = F.softplus(x, threshold=40).tanh()
    return t + x * x.sigmoid() * (1 - t * t)


_EXACT, _TANH = {"approximate": "none"}, {"approximate": "tanh"}

ACTIVATIONS = {
    "relu": Activation((Spelling("relu"),), lambda x, _: F.relu(x), is_closed=lambda x: x <= 0),
    "leaky_relu": Activation(
        (Spelling("leakyrelu", {"negative_slope": DEFAULT_SLOPE}),),
        F.leaky_relu,
        is_closed=lambda x: ~(x > 0),  # At a NaN too, as in torch.
        leaks=True,
    ),
    "relu6": Activation(
        (
            Spelling("relu6"),
            Spelling("hardtanh", {"min_val": -1, "max_val": 1}, {"min_val": 0, "max_val": 6}),
        ),
        lambda x, _: F.relu6(x),
        is_closed=lambda x: (x <= 0) | (x >= 6),
    ),
    "silu": Activation(
        (Spelling("silu"), Spelling("swish")), lambda x, _: F.silu(x), _silu_derivative
    ),
    "hardswish": Activation(
        (Spelling("hardswish"),), lambda x, _: F.hardswish(x), _hardswish_derivative
    ),
    "gelu": Activation(
        (Spelling("gelu", _EXACT, _EXACT),), lambda x, _: F.gelu(x), _gelu_derivative
    ),
    "gelu_tanh": Activation(
        (Spelling("gelu", _EXACT, _TANH), Spelling("gelutanh")),
        lambda x, _: F.gelu(x, approximate="tanh"),
        _gelu_tanh_derivative,
    ),
    "mish": Activation((Spelling("mish"),), lambda x, _: F.mish(x), _mish_derivative),
}


def activate(value: Tensor, name: str | None, negative_slope: float) -> Tensor:
    return value if name is None else ACTIVATIONS[name].function(value, negative_slope)


def is_piecewise(name: str | None) -> bool:
    return name is not None and ACTIVATIONS[name].is_closed is not None


_SPELLED: dict[str, list[tuple[str, Spelling]]] = {}
for _name, _activation in ACTIVATIONS.items():
    for _spelling in _activation.spellings:
        _SPELLED.setdefault(_spelling.name, []).append((_name, _spelling))

_HOMES = nn.ReLU.__module__, "timm.layers.activations"


def recognise(spelled: str, argument: Callable[[int, str, Any], Any]) -> tuple[str, float] | None:
    """The activation and slope that a function or class of this name means, if any.

    `argument(position, name, default)` gives the value of one of its parameters.
    """
    for name, spelling in _SPELLED.get(spelled.lower().replace("_", ""), ()):
        given = {k: argument(i, k, v) for i, (k, v) in enumerate(spelling.parameters.items())}
        is_constant = all(isinstance(value, (int, float, str)) for value in given.values())
        if is_constant and all(given[key] == value for key, value in spelling.required.items()):
            return name, given.get("negative_slope", DEFAULT_SLOPE)
    return None


def of_module(module: nn.Module) -> tuple[str, float] | None:
    """The activation and slope that one of torch's or timm's modules computes, if any."""
    cls = type(module)
    if cls.__module__ not in _HOMES or cls.forward.__module__ not in _HOMES:
        return None
    return recognise(cls.__name__, lambda _, name, default: getattr(module, name, default))

"""Stand-ins for tensors. They record each op, and run it on a small tensor for its type and layout.

Each op of the table is differentiable, writes nothing, and treats all values and sizes alike.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._engine.norm import FLOAT_TYPES, accumulator
from . import NotPlainError, StandIn, inside

_OPS = frozenset(
    """
    add sub subtract mul multiply div divide true_divide addcmul
    neg pow square sqrt rsqrt reciprocal
    mean sum var std var_mean std_mean norm vector_norm layer_norm rms_norm
    permute transpose movedim moveaxis unsqueeze contiguous
    """.split()
)
_CASTS = "to", "type_as", "float", "double", "half", "bfloat16"
_ON_PARAMETERS = "view", "reshape", "flatten"  # On the input, they depend on its sizes and strides.
_KEYWORDS = frozenset(
    """
    input other exponent dim axis keepdim keepdims unbiased correction p ord dtype device
    memory_format normalized_shape weight bias eps
    """.split()
)
_ATTRIBUTES = "dtype", "device", "is_cuda", "is_cpu", "ndim", "dim"


def _is_torchs(function: Any) -> bool:
    """Not a wrapper that a tool has put in its place."""
    home = getattr(function, "__globals__", {}).get("__name__")
    return inspect.isbuiltin(function) or home in ("torch.functional", F.__name__)


FUNCTIONS = {
    function: name
    for home in (torch, torch.linalg, F)
    for name in (*_OPS, *_ON_PARAMETERS)
    if _is_torchs(function := getattr(home, name, None))
}


@dataclass(eq=False)
class Node:
    """A tensor of the formula."""

    tape: "Tape"
    small: Tensor
    follows_input: bool

    def __str__(self) -> str:
        return "a tensor's values"


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Node, ...]


class Tape:
    """The ops of one run. `free_sizes` are the small input's sizes that stand for any size."""

    def __init__(self, free_sizes: Collection[int]) -> None:
        self.free_sizes = free_sizes
        self.steps: list[_Step] = []
        self.used: set[Node] = set()
        self.addends: list[float] = []  # The numbers that may be its eps.
        self.dtypes: set[torch.dtype] = set()  # In which the input's values have been held.

    def record(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if unknown := kwargs.keys() - _KEYWORDS:
            raise NotPlainError(f"calls {name} with {', '.join(sorted(unknown))}")
        args, kwargs = _unwrapped(args), {key: _unwrapped(value) for key, value in kwargs.items()}
        if name == "rms_norm" and [*args[3:], kwargs.get("eps")][0] is None:
            default = torch.finfo(accumulator(args[0].small.dtype)).eps
            args, kwargs = args[:3], kwargs | {"eps": default}
        made = _call(function, args, kwargs, lambda node: node.small)
        if name in _CASTS:
            function, args, kwargs = operator.pos, args[:1], {}
        operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Node)]
        follows_input = any(each.follows_input for each in operands)
        if follows_input and name in _ON_PARAMETERS:
            raise NotPlainError(f"calls {name} on its input")
        smalls = made if isinstance(made, tuple) else (made,)
        for small in smalls:
            if small.dtype not in FLOAT_TYPES or small.device != operands[0].small.device:
                raise NotPlainError(f"makes a tensor of {small.dtype} on {small.device}")
            self.dtypes |= {small.dtype} if follows_input else set()
        if name in ("add", "layer_norm", "rms_norm"):
            self.addends += [float(v) for v in (*args, *kwargs.values()) if isinstance(v, Real)]
        results = tuple(Node(self, small, follows_input) for small in smalls)
        kwargs.pop("dtype", None)
        self.steps.append(_Step(function, args, kwargs, results))
        self.used.update(operands)
        stand_ins = tuple(map(TensorStandIn, results))
        return stand_ins if isinstance(made, tuple) else stand_ins[0]

    def replay(self, given: Mapping[Node, Tensor], output: Node) -> Tensor:
        """With no casts, so in the type of the given tensors."""
        values = dict(given)
        for function, args, kwargs, results in self.steps:
            made = _call(function, args, kwargs, values.__getitem__)
            values.update(zip(results, made if isinstance(made, tuple) else (made,), strict=True))
        return values[output]


def _unwrapped(value: Any) -> Any:
    if type(value) is TensorStandIn:
        return inside(value)
    if issubclass(type(value), StandIn):
        raise NotPlainError(f"depends on {inside(value)}")
    return tuple(map(_unwrapped, value)) if isinstance(value, (tuple, list)) else value


def _call(function: Any, args: Any, kwargs: Any, value_of: Callable[[Node], Tensor]) -> Any:
    def real(value: Any) -> Any:
        return value_of(value) if isinstance(value, Node) else value

    return function(*map(real, args), **{key: real(value) for key, value in kwargs.items()})


def _operator(name: str, function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: "TensorStandIn", *other: Any) -> Any:
        operands = (*other, self) if is_reflected else (self, *other)
        return inside(self).tape.record(name, function, *operands)

    return method


class TensorStandIn(StandIn):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:  # type: ignore[override]
        node = inside(self)
        if name in _ATTRIBUTES:
            return getattr(node.small, name)
        if name in ("shape", "size"):
            free = node.tape.free_sizes if node.follows_input else ()
            shape = tuple(StandIn("a size") if n in free else n for n in node.small.shape)
            return (
                shape if name == "shape" else lambda dim=None: shape if dim is None else shape[dim]
            )
        if name not in (*_OPS, *_CASTS, *_ON_PARAMETERS) or not hasattr(Tensor, name):
            raise NotPlainError(f"uses Tensor.{name}")
        return functools.partial(node.tape.record, name, getattr(Tensor, name), self)

    def __getitem__(self, index: Any) -> Any:  # type: ignore[override]
        for each in index if type(index) is tuple else (index,):
            if each is not None and each is not ... and each != slice(None):
                raise NotPlainError("takes a part of a tensor")
        return inside(self).tape.record("getitem", operator.getitem, self, index)

    def _write(self, *_: Any) -> NoReturn:
        raise NotPlainError("changes a tensor in place")

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _write
    __neg__, __pow__ = _operator("neg", operator.neg), _operator("pow", operator.pow)
    __add__, __radd__ = _operator("add", operator.add), _operator("add", operator.add, True)
    __sub__, __rsub__ = _operator("sub", operator.sub), _operator("sub", operator.sub, True)
    __mul__, __rmul__ = _operator("mul", operator.mul), _operator("mul", operator.mul, True)
    __truediv__ = _operator("div", operator.truediv)
    __rtruediv__ = _operator("div", operator.truediv, True)

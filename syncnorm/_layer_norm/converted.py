"""Another library's layer norm, with our kernels in the place of its forward."""

import warnings
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._backend import warn_of_formulas
from .._checks import FLOAT_TYPES
from .._torch.modules import stand_in, tables
from .._torch.tensors import PLAIN_TYPES, is_dtensor, is_wrapper
from .._torch.tracing import needs_torch_ops
from .call import Options
from .functional import layer_norm
from .recognition import Norm, recognise, settings_of

MEMO = "_syncnorm_memo"


class _Like(NamedTuple):
    """How to give what the layer's own forward gives, for one kind of call."""

    options: Options
    dtype: torch.dtype
    common_dtype: torch.dtype | None  # For all tensors, if the kernels do not take their mix.
    order: tuple[int, ...] | None  # Of the output's dimensions in memory, unless the kernels' own.


class _Memo:
    """What is known of a layer, for as long as its attributes stay the same."""

    def __init__(self, layer: "Converted") -> None:
        self.read = attrgetter("_origin", *settings_of(layer))
        self.settings, self.norm = self.read(layer), recognise(layer, layer._origin)
        self.calls: dict[tuple[Any, ...], _Like] = {}


class Converted(nn.Module):
    """The first base of each converted layer's class. The second, `_origin`, is the one it had."""

    _origin: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        # A compiler or a tracer does better with the layer's own ops.
        if not is_dynamo_compiling() and len(given) == 1 and _is_for_kernels(given[0]):
            memo = self.__dict__.get(MEMO)
            if memo is None or memo.read(self) != memo.settings:
                memo = self.__dict__[MEMO] = _Memo(self)
            if (output := _run(self, memo, given[0])) is not None:
                return output
        return self._origin.forward(self, *args, **kwargs)

    def _get_name(self) -> str:
        return f"syncnorm.LayerNorm[{self._origin.__name__}]"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != MEMO}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, (self._origin,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        return stand_in(self, self._origin, {})


_made: dict[type, Any] = {}


def class_for(origin: Any) -> type[Converted]:
    """It keeps the name and the module, by which libraries pick how to start and trace a layer."""
    members = {"_origin": origin, "__module__": origin.__module__}
    if origin not in _made:
        _made[origin] = type(origin.__name__, (Converted, origin), members)
    return _made[origin]


def restore(origin: type[nn.Module]) -> Converted:
    """Pickles name this function, so it must stay importable from here."""
    return object.__new__(class_for(origin))


def _is_for_kernels(input: Any) -> bool:
    if type(input) not in PLAIN_TYPES and (not isinstance(input, Tensor) or is_wrapper(input)):
        if is_dtensor(input) or (isinstance(input, Tensor) and input.is_nested):
            warn_of_formulas(input)
        return False
    is_float = input.dtype in FLOAT_TYPES and (input.is_cuda or input.is_cpu)
    return is_float and not needs_torch_ops(input)


def _run(layer: Converted, memo: _Memo, input: Tensor) -> Tensor | None:
    """None if the layer's own forward must do it."""
    norm = memo.norm
    is_first = None if norm is None else norm.is_channels_first.get(input.dim())
    if norm is None or is_first is None or input.is_nested:
        warnings.warn(
            f"syncnorm's kernels cannot stand in for this {layer._origin.__name__} with its "
            f"present attributes and this {input.dim()}D input, so it runs its own forward",
            stacklevel=1,
        )
        return None
    rows, shape = input.movedim(1, -1) if is_first else input, norm.shape
    if not rows.shape[-1] or (shape is not None and rows.shape[-len(shape) :] != shape):
        return None  # It raises its own error.

    weight, bias = _parameter(layer, norm.weight), _parameter(layer, norm.bias)
    tensors: Any = rows, None, weight, bias, None, None
    like = _find_like(layer, memo, norm, input, tensors)
    if like.common_dtype is not None:
        tensors = tuple(t if t is None else t.to(like.common_dtype) for t in tensors)
    if shape is not None and len(shape) > 1:
        flat = tuple(t if t is None else t.flatten(-len(shape)) for t in tensors)
        output = layer_norm(flat, like.options)[0].unflatten(-1, shape)
    else:
        output = layer_norm(tensors, like.options)[0]
    output = output.movedim(-1, 1) if is_first else output
    if like.order is not None:
        back = sorted(range(input.dim()), key=like.order.__getitem__)
        output = output.permute(like.order).contiguous().permute(back)
    return output if like.common_dtype is None else output.to(like.dtype)


def _parameter(layer: nn.Module, name: str | None) -> Tensor | None:
    if name is None:
        return None
    parameters, _ = tables(layer)
    return parameters[name] if name in parameters else getattr(layer, name)


def _order(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _find_like(layer: Converted, memo: _Memo, norm: Norm, input: Tensor, tensors: Any) -> _Like:
    _, _, weight, bias, _, _ = tensors
    device = "cuda" if input.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    order = input.dim() if input.is_contiguous() else _order(input)
    types = input.dtype, weight is None or weight.dtype, bias is None or bias.dtype
    key = device, autocast, order, types
    if key not in memo.calls:
        memo.calls[key] = _ask_own_forward(layer, norm, input, {*types} - {True})
    return memo.calls[key]


def _ask_own_forward(layer: Converted, norm: Norm, input: Tensor, types: set[Any]) -> _Like:
    """Its output's type and layout depend on its class, the device and autocast: so it is given a
    small input like this one."""
    rank, shape, is_first = input.dim(), norm.shape or (2,), norm.is_channels_first[input.dim()]
    sizes = (2, *shape, *[2] * (rank - 2)) if is_first else (*[2] * (rank - len(shape)), *shape)
    order = tuple(range(rank)) if input.is_contiguous() else _order(input)
    small = torch.empty_permuted(sizes, order, dtype=input.dtype, device=input.device)
    with torch.no_grad():
        output = layer._origin.forward(layer, small.zero_())

    dtype, common = output.dtype, None
    has_float64 = torch.float64 in (*types, dtype)
    if types - {input.dtype, torch.float32} or (has_float64 and dtype != input.dtype):
        common = torch.float64 if has_float64 else torch.float32
    options = Options(
        p=0.0,
        eps=norm.eps_for(input.dtype),
        training=True,
        mode="upscale_in_train",
        prenorm=False,
        residual_in_fp32=False,
        rms=norm.rms,
        return_mask=False,
        return_stats=False,
        zero_centered_weight=norm.zero_centered,
        out_dtype=common or dtype,
    )
    is_as_kernels = (output.movedim(1, -1) if is_first else output).is_contiguous()
    return _Like(options, dtype, common, None if is_as_kernels else _order(output))

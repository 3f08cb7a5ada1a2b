"""Another library's layer norm, with our kernels in the place of its forward."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._engine.autograd import connect
from .._engine.checks import warn_of_formulas
from .._engine.norm import FLOAT_TYPES
from .._engine.plan import Plan, plan_of
from .._engine.route import call
from .._layer_norm.call import Inputs, Options
from .._layer_norm.norm import LAYER_NORM
from .._torch.autograd import has_saved_tensor_hooks
from .._torch.modules import stand_in, tables
from .._torch.tensors import PLAIN_TYPES, is_fake
from .._torch.tracing import has_function_modes, is_recorded, is_transformed
from .recognition.reads import Reads
from .recognition.search import Kind, Norm, order_of, recognise

MEMO = "_syncnorm_memo"
_MOST_VERDICTS = 8  # For one kind of input: they differ in its width, or in what was read.


class _Like(NamedTuple):
    """How to give what the layer's own forward gives."""

    norm: Norm
    options: Options
    common_dtype: torch.dtype | None  # For all tensors, if the kernels do not take their mix.
    order: tuple[int, ...] | None  # Of the output's dimensions in memory, unless the kernels' own.


class _Shortcut(NamedTuple):
    """For a call just like the last two, straight to the plan, whose gate looks at the tensors
    and the tracers."""

    reads: Reads
    norm: Norm
    device: str
    modes: tuple[Any, ...]
    plan: Plan


class _Memo:
    """What has been found out about a layer, by the kind of input and the state of autocast."""

    def __init__(self) -> None:
        self.accepted: dict[Any, list[tuple[Reads, _Like]]] = {}
        self.refused: dict[Any, list[tuple[Reads, str]]] = {}
        self.has_met_mode_in_checkpoint = False
        self.last_shape: torch.Size | None = None
        self.shortcut: _Shortcut | None = None


class Converted(nn.Module):
    """The first base of each converted layer's class. The second, `_origin`, is the one it had."""

    _origin: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A compiler or a tracer does better with the layer's own ops.
        if not is_dynamo_compiling():
            input = args[0] if len(args) == 1 and not kwargs else _named_input(self, args, kwargs)
            if (results := _take_shortcut(self, input)) is not None:
                return results[0]
            if _is_for_kernels(input):
                return _run(self, input)
        return self._origin.forward(self, *args, **kwargs)

    def _get_name(self) -> str:
        return f"syncnorm.LayerNorm[{self._origin.__name__}]"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != MEMO}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, (self._origin,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        return stand_in(self, self._origin)


_made: dict[type, Any] = {}


def class_for(origin: Any) -> type[Converted]:
    """It keeps the name and the module, by which libraries pick how to start and trace a layer."""
    members = {"_origin": origin, "__module__": origin.__module__}
    if origin not in _made:
        _made[origin] = type(origin.__name__, (Converted, origin), members)
    return _made[origin]


def restore(origin: type[nn.Module]) -> Converted:
    """Pickles name this function."""
    return object.__new__(class_for(origin))


def _named_input(layer: Converted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    code = getattr(layer._origin.forward, "__code__", None)
    if args or code is None or code.co_argcount < 2 or code.co_posonlyargcount > 1:
        return None
    return kwargs[code.co_varnames[1]] if (*kwargs,) == code.co_varnames[1:2] else None


def _modes(device: str) -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return autocast, torch.is_grad_enabled(), has_function_modes()


def _take_shortcut(layer: Converted, input: Any) -> Any:
    memo = layer.__dict__.get(MEMO)
    if memo is None or (shortcut := memo.shortcut) is None:
        return None
    reads, norm, device, modes, plan = shortcut
    if modes != _modes(device) or not reads.hold(layer):
        return None
    get: Any = tables(layer)[0].get
    return plan.enter(plan, (input, None, get(norm.weight), get(norm.bias), None, None), None, 0)


def _shortcut(
    layer: Converted, reads: Reads, like: _Like, input: Tensor, by_name: Any
) -> _Shortcut | None:
    """Only where the kernels take the tensors as they are."""
    norm = like.norm
    is_direct = like.common_dtype is like.order is None and not norm.is_channels_first
    uses_all = by_name.keys() <= {norm.weight, norm.bias} & tables(layer)[0].keys()
    if not (is_direct and uses_all and len(norm.shape) == 1 and input.is_contiguous()):
        return None
    inputs = Inputs(input, None, by_name.get(norm.weight), by_name.get(norm.bias))
    if any(each.dim() != 1 for each in by_name.values()):
        return None
    spec = LAYER_NORM.spec(inputs, like.options, LAYER_NORM.needs_backward(inputs), False)
    return _Shortcut(
        reads, norm, spec.device.type, _modes(spec.device.type), connect(plan_of(spec))
    )


def _is_for_kernels(input: Any) -> bool:
    if type(input) not in PLAIN_TYPES or input.is_nested or is_transformed():
        if isinstance(input, Tensor) and not is_recorded(input) and not is_fake(input):
            warn_of_formulas(input)
        return False
    is_float = input.dtype in FLOAT_TYPES and (input.is_cuda or input.is_cpu)
    is_dense = input.layout is torch.strided and input.dim() > 0
    return is_float and is_dense and not is_recorded(input) and input.numel() > 0


def _run(layer: Converted, input: Tensor) -> Any:
    memo = layer.__dict__.get(MEMO) or layer.__dict__.setdefault(MEMO, _Memo())
    memo.shortcut = None
    if _is_under_mode(memo):
        return _run_own(layer, input, "a TorchFunctionMode must see its ops")
    device = "cuda" if input.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    order = input.dim() if input.is_contiguous() else order_of(input)
    key = input.dtype, input.get_device(), order, autocast
    for reads, like in memo.accepted.get(key, ()):
        tensors = reads.tensors_if_unchanged(layer)
        if tensors is not None and _fits(like.norm, input):
            if input.shape == memo.last_shape and not memo.has_met_mode_in_checkpoint:
                memo.shortcut = _shortcut(layer, reads, like, input, tensors)
            memo.last_shape = input.shape
            return _run_kernels(like, input, tensors)
    for reads, reason in memo.refused.get(key, ()):
        if reads.tensors_if_unchanged(layer) is not None:
            return _run_own(layer, input, reason)

    reads, kind = Reads(layer), Kind(input.dtype, input.device, order_of(input))
    found = recognise(layer, layer._origin, reads, kind, input.shape)
    if isinstance(found, str):
        output = _run_own(layer, input, found)  # If it raises, the fault was this input's.
        memo.refused[key] = [(reads, found), *memo.refused.get(key, ())][:_MOST_VERDICTS]
        return output
    tensors = reads.tensors_if_unchanged(layer)
    if tensors is None:
        return _run_own(layer, input, "what its forward reads has changed meanwhile")
    like = _like(found, input.dtype, tensors)
    memo.accepted[key] = [(reads, like), *memo.accepted.get(key, ())][:_MOST_VERDICTS]
    return _run_kernels(like, input, tensors)


def _is_under_mode(memo: _Memo) -> bool:
    """A mode around a checkpoint does not reach its second pass, which must make the same calls."""
    if has_function_modes():
        memo.has_met_mode_in_checkpoint |= has_saved_tensor_hooks()
        return True
    return memo.has_met_mode_in_checkpoint and has_saved_tensor_hooks()


def _fits(norm: Norm, input: Tensor) -> bool:
    shape = input.shape
    return (shape[1:2] if norm.is_channels_first else shape[-len(norm.shape) :]) == norm.shape


def _run_own(layer: Converted, input: Tensor, reason: str) -> Any:
    output = layer._origin.forward(layer, input)
    warnings.warn(
        f"syncnorm's kernels cannot stand in for this {layer._origin.__name__}, so it runs its "
        f"own forward: {reason}",
        stacklevel=1,
    )
    return output


def _run_kernels(like: _Like, input: Tensor, by_name: dict[Any, Tensor]) -> Tensor:
    norm, options, common_dtype, order = like
    rows = input.movedim(1, -1) if norm.is_channels_first else input
    if len(norm.shape) > 1:
        rows = rows.flatten(-len(norm.shape))
    weight, bias = _flat(by_name.get(norm.weight)), _flat(by_name.get(norm.bias))
    tensors: Any = rows, None, weight, bias, None, None
    if common_dtype is not None:
        tensors = tuple(t if t is None else t.to(common_dtype) for t in tensors)
    output = call(LAYER_NORM, tensors, options)[0]
    if len(norm.shape) > 1:
        output = output.unflatten(-1, norm.shape)
    output = output.movedim(-1, 1) if norm.is_channels_first else output
    if order is not None:
        back = sorted(range(input.dim()), key=order.__getitem__)
        output = output.permute(order).contiguous().permute(back)
    return output if common_dtype is None else output.to(norm.dtype)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.dim() == 1 else tensor.flatten()


def _like(norm: Norm, input_dtype: torch.dtype, by_name: dict[Any, Tensor]) -> _Like:
    types = {by_name[name].dtype for name in (norm.weight, norm.bias) if name}
    dtype, common = norm.dtype, None
    has_float64 = torch.float64 in (*types, input_dtype, dtype)
    if types - {input_dtype, torch.float32} or (has_float64 and dtype != input_dtype):
        common = torch.float64 if has_float64 else torch.float32
    options = Options(
        p=0.0,
        eps=norm.eps,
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
    dims = range(len(norm.order))
    of_kernels = (0, *dims[2:], 1) if norm.is_channels_first else tuple(dims)
    return _Like(norm, options, common, None if norm.order == of_kernels else norm.order)

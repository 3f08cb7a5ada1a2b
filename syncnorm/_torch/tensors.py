"""What a `Tensor` can be besides memory. If a name without a stand-in goes, its use raises."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from .private import private

PLAIN_TYPES = (Tensor, nn.Parameter)
_PROBE = torch.empty(2, device="cpu")

# Autograd's zeros that have no memory. Without this call they are refused, like freed tensors.
is_lazy_zeros = private(
    "Tensor._is_zerotensor", lambda _: False, lambda ask: ask(torch.empty(0)) is False
)


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


# It is 0 once the storage is freed. The public form makes a Python object for each new storage.
storage_address = private(
    "_C._data_address", _storage_address, lambda get: get(_PROBE[1:]) == _storage_address(_PROBE)
)


def _guard(make: Any, *tensors: Tensor) -> Callable[..., bool]:
    return make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _tells_tensors_apart(make: Any) -> bool:
    square = torch.empty(2, 2, device="cpu", dtype=torch.float32)
    check = _guard(make, square)
    with torch.inference_mode(not torch.is_inference_mode_enabled()):  # Other dispatch keys.
        if check(square):
            return False
    return check(square.clone()) and not any(map(check, (square.T, square[:1], square.double())))


_TensorGuards = private("_C._dynamo.guards.TensorGuards", bool, _tells_tensors_apart)


def guard_for(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether other tensors are like these in all but values, under the same modes. It is
    one call into C++. If torch's guard goes, it always says no, and the gate looks for itself."""
    return (lambda *_: False) if _TensorGuards is bool else _guard(_TensorGuards, *tensors)


def is_wrapper(value: object) -> bool:
    """Whether a tensor's class defines what each op does, as DTensor and FakeTensor do."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def _is_instance(value: object, module: str, name: str) -> bool:
    """A module that has not been imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_fake(value: object) -> bool:
    return _is_instance(value, "torch._subclasses.fake_tensor", "FakeTensor")


def is_traced(tensor: Tensor) -> bool:
    """Whether it has no values, however it is wrapped."""
    fakes = sys.modules.get("torch._subclasses.fake_tensor")
    return type(tensor) is not Tensor and fakes is not None and fakes.is_fake(tensor)


def is_pending(value: object) -> bool:
    """Whether it is the result of a functional collective that has yet to be waited for."""
    return _is_instance(value, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def has_storage(tensor: Tensor) -> bool:
    """Not so for wrappers, nor for the batched and tracked tensors of `vmap` and `torch.func`."""
    if is_wrapper(tensor):
        return False
    try:
        tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return False
    return True


def overriding(values: Iterable[Any]) -> list[Tensor]:
    """The subclass tensors whose `__torch_function__` has yet to see this call."""
    subclassed = [v for v in values if isinstance(v, Tensor) and type(v) not in PLAIN_TYPES]
    return [t for t in subclassed if not is_wrapper(t) and has_torch_function((t,))]


def call_through(subclassed: list[Tensor], call: Callable[..., Any], values: Iterable[Any]) -> Any:
    """`call(*values)` by way of their `__torch_function__`, so that the results keep the class."""
    return handle_torch_function(call, subclassed, *values)


# It is -1 unless forward-mode AD may be on, and far quicker to ask than each tensor is.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level", 0)


def has_tangent(values: Iterable[Any]) -> bool:
    return dual_level() != -1 and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def version(tensor: Tensor) -> int:
    """It grows with each write. A tensor from inference mode keeps no count."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def write(target: Tensor, values: Tensor) -> None:
    """`copy_`, also where torch.func lets only its own batch norm write to a captured tensor."""
    is_captured = is_tracked(values) and not torch._C._functorch.is_functorch_wrapped_tensor(target)
    with torch._C._DisableFuncTorch() if is_captured else contextlib.nullcontext():
        target.copy_(torch.func.debug_unwrap(values) if is_captured else values)


def is_tracked(value: object) -> bool:
    is_real = isinstance(value, Tensor) and not torch.compiler.is_dynamo_compiling()
    return is_real and torch._C._functorch.is_gradtrackingtensor(value)  # type: ignore[arg-type]

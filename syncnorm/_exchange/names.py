"""Tells the synchronised layers apart, across ranks and after a fault.

Each call carries one number, `identity`. Its upper bits are a tag of the layer's name, which is the
same on all ranks. If the call knows no name, its lower bits are those of the address of one of its
tensors, by which a fault finds the layer.
"""

import contextlib
import functools
import gc
import weakref
import zlib
from typing import Any

from torch import Tensor, nn

from .._torch.ddp import running_ddp
from .._torch.modules import BatchNormBase, tables

# As the kernels number them.
DIRECTIONS = "closed", "forward", "backward", "double backward", "in DDP's broadcast ahead of it"
ADDRESS_BITS, TAG_BITS = 40, 20  # See kernels/exchange/ticket.cuh.
_ADDRESS = (1 << ADDRESS_BITS) - 1
_WRAPPERS = "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"

classes: set[type] = set()  # Of the layers that run on our code: torch's own is one under `patch`.
_by_tag: dict[int, set[str]] = {}
# A name cannot be part of a graph, or torch.compile would make one for each layer.
_by_weight: dict[int, "weakref.ref[nn.Module]"] = {}
_has_new_graph = False


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Its synchronised batch norms, by name."""
    kinds = tuple(classes)
    return {name: each for name, each in model.named_modules() if isinstance(each, kinds)}


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


@functools.cache
def tag(name: str | None) -> int:
    """The identity of a layer with that name, or 0."""
    if not name:
        return 0
    number = 1 + zlib.crc32(_unwrapped(name).encode()) % ((1 << TAG_BITS) - 1)
    _by_tag.setdefault(number, set()).add(name)
    return number << ADDRESS_BITS


def identify(name: str | None, tensor: Tensor | None) -> int:
    try:
        return tag(name) or (0 if tensor is None else tensor.data_ptr() & _ADDRESS)
    except RuntimeError:  # It has no memory, which the gate will say.
        return 0


def name_of(layer: nn.Module) -> str | None:
    """Conversion names a layer. Any other gets its name at its first synchronised call."""
    state = layer.__dict__
    if "_name" not in state:
        _name_layers()
    return state.setdefault("_name", None)


def expect_graph() -> None:
    global _has_new_graph
    _has_new_graph = True


def name_by_weight(weight: Tensor | None) -> str | None:
    """For a call from a graph."""
    global _has_new_graph
    if _has_new_graph:
        _has_new_graph = False
        _name_layers()
    reference = _by_weight.get(id(weight))
    layer = None if reference is None else reference()
    if layer is None or tables(layer)[0].get("weight") is not weight:
        return None
    return layer.__dict__.get("_name")


def _all_modules() -> list[nn.Module]:
    return [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]


def _paths(modules: list[nn.Module]) -> dict[int, str]:
    """By id: each layer's path from the outermost module, less the wrappers of DDP and compile."""
    paths: dict[int, str] = {}
    for module in modules:
        with contextlib.suppress(AttributeError, RuntimeError):  # It may be half built.
            for name, each in module.named_modules():
                if isinstance(each, BatchNormBase):
                    paths[id(each)] = max(_unwrapped(name), paths.get(id(each), ""), key=len)
    return paths


def _name_layers() -> None:
    """All at once, as the search takes a tenth of a second. A DDP model is the same on all ranks,
    whatever else holds it."""
    modules, ddp, kinds = _all_modules(), running_ddp(), tuple(classes)
    paths = _paths(modules) | _paths([] if ddp is None else [ddp])
    for key in [key for key, reference in _by_weight.items() if reference() is None]:
        del _by_weight[key]
    for layer in [*modules, *(() if ddp is None else ddp.modules())]:  # `gc.freeze` hides some.
        if issubclass(type(layer), kinds):
            if path := paths.get(id(layer)):
                vars(layer).setdefault("_name", path)
            if (weight := tables(layer)[0].get("weight")) is not None:
                _by_weight[id(weight)] = weakref.ref(layer)


def _has_tensor_at(layer: nn.Module, address: int) -> bool:
    tensors = [getattr(layer, name, None) for name in ("running_mean", "weight")]
    if not address:
        return tensors[1] is None
    return address in [identify(None, each) for each in tensors if isinstance(each, Tensor)]


def _names_at(address: int, channels: int) -> set[str]:
    modules = _all_modules()
    paths = _paths(modules)
    return {
        vars(each).get("_name") or paths.get(id(each), "")
        for each in modules
        if isinstance(each, BatchNormBase)
        and vars(each).get("num_features") == channels
        and _has_tensor_at(each, address)
    } - {""}


def called(*names: str | None) -> str:
    known = sorted(filter(None, names))
    return f"layer {' or '.join(map(repr, known))}" if known else "an unnamed layer"


def tagged(identity: int) -> set[str]:
    return _by_tag.get(identity >> ADDRESS_BITS, set())


def describe(identity: int, direction: int, channels: int) -> str:
    names = tagged(identity) or _names_at(identity & _ADDRESS, channels)
    return f"{called(*names)}, {DIRECTIONS[direction]}, {channels} channels"

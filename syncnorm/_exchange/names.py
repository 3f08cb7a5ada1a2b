"""Finds a layer's name after a fault.

A name cannot travel with a call, or torch.compile would make a graph for each layer. The address
of one of the layer's tensors can, so it stands for the layer, and the search for it is made only
when the job is lost anyway.
"""

import contextlib
import gc

from torch import Tensor, nn

from .._torch.modules import BatchNormBase

DIRECTIONS = "closed", "forward", "backward", "double backward"  # As the kernels number them.
_WRAPPERS = "module", "_orig_mod", "_fsdp_wrapped_module"


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _has_tensor_at(layer: nn.Module, address: int) -> bool:
    tensors = [getattr(layer, name, None) for name in ("running_mean", "weight")]
    with contextlib.suppress(RuntimeError):  # A tensor may have no address.
        addresses = [tensor.data_ptr() for tensor in tensors if isinstance(tensor, Tensor)]
        return address in addresses if address else getattr(layer, "weight", None) is None
    return False


def _all_modules() -> list[nn.Module]:
    return [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]


def _paths(modules: list[nn.Module]) -> dict[int, str]:
    """By id: each layer's path from the outermost module, less the wrappers of DDP and compile."""
    paths: dict[int, str] = {}
    for module in modules:
        with contextlib.suppress(AttributeError, RuntimeError):  # It may be half built.
            for name, each in module.named_modules():
                if isinstance(each, BatchNormBase):
                    path = ".".join(p for p in name.split(".") if p not in _WRAPPERS)
                    paths[id(each)] = max(path, paths.get(id(each), ""), key=len)
    return paths


def name_layers(first: nn.Module) -> None:
    """For debug mode under `patch`, where no conversion has named them."""
    modules = _all_modules()
    paths = _paths(modules)
    for layer in [first, *modules]:
        if isinstance(layer, nn.SyncBatchNorm) and (layer is first or paths.get(id(layer))):
            vars(layer).setdefault("_name", paths.get(id(layer)) or None)


def describe(address: int, direction: int, channels: int) -> str:
    modules = _all_modules()
    paths = _paths(modules)
    names = {
        vars(each).get("_name") or paths.get(id(each), "")
        for each in modules
        if isinstance(each, BatchNormBase)
        and vars(each).get("num_features") == channels
        and _has_tensor_at(each, address)
    } - {""}
    layer = f"layer {' or '.join(map(repr, sorted(names)))}" if names else "an unnamed layer"
    return f"{layer}, {DIRECTIONS[direction]}, {channels} channels"

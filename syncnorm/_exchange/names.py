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


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _has_tensor_at(layer: nn.Module, address: int) -> bool:
    tensors = [getattr(layer, name, None) for name in ("running_mean", "weight")]
    with contextlib.suppress(RuntimeError):  # A tensor may have no address.
        addresses = [tensor.data_ptr() for tensor in tensors if isinstance(tensor, Tensor)]
        return address in addresses if address else getattr(layer, "weight", None) is None
    return False


def describe(address: int, direction: int, channels: int) -> str:
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    layers = [
        each
        for each in modules
        if isinstance(each, BatchNormBase)
        and vars(each).get("num_features") == channels
        and _has_tensor_at(each, address)
    ]
    names = {vars(layer).get("_name") or _path_to(layer, modules) for layer in layers} - {""}
    layer = f"layer {' or '.join(map(repr, sorted(names)))}" if names else "an unnamed layer"
    return f"{layer}, {DIRECTIONS[direction]}, {channels} channels"


def _path_to(layer: nn.Module, modules: list[nn.Module]) -> str:
    """From the outermost module that holds it."""
    paths = [""]
    for module in modules:
        with contextlib.suppress(AttributeError, RuntimeError):  # It may be half built.
            paths += [name for name, each in module.named_modules() if each is layer]
    return max(paths, key=len)

"""The `with` blocks that change how a model's batch norms run: `local` and `masked`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._batch_norm.first_pass import stay_local
from .._batch_norm.mask_blocks import with_masks
from .._distributed.binding import layers_of
from .._torch.modules import BatchNormBase


@contextmanager
def local(module: nn.Module) -> Iterator[None]:
    """Inside, the module's layers use this rank's batch alone and start no collective.

    For a pass in training mode that not every rank makes.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    with stay_local(layer for layer in module.modules() if isinstance(layer, BatchNormBase)):
        yield


@contextmanager
def masked(model: nn.Module, *masks: Tensor) -> Iterator[None]:
    """Inside, each synchronised batch norm of `model` takes the mask whose shape fits its input.

    For an input of (N, C, *), a mask is (N, *) or (N, 1, *), of booleans or integers, and True or
    not 0 where a position counts. The masks hold on this thread, and in the second pass of a
    checkpoint whose first pass was inside.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not masks:
        raise TypeError("masked needs at least one mask")
    for index, mask in enumerate(masks):
        if not isinstance(mask, Tensor) or mask.is_floating_point() or mask.is_complex():
            found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise TypeError(f"masks[{index}] must be a tensor of booleans or integers, not {found}")
    norms = {name: m for name, m in model.named_modules() if isinstance(m, BatchNormBase)}
    layers = layers_of(model) if norms else {}
    if not layers:
        raise ValueError(
            "model has no batch norm that runs on syncnorm, so nothing would be masked: call "
            "syncnorm.convert_sync_batchnorm or syncnorm.patch first"
        )
    if left := [name for name, norm in norms.items() if norm.training and name not in layers]:
        raise ValueError(
            f"layer {left[0]!r} of model does not run on syncnorm, and so would count the padding: "
            "convert the whole model, or put that layer in eval mode"
        )
    with with_masks(layers, tuple((mask, _first_like(mask, masks)) for mask in masks)):
        yield


def _first_like(mask: Tensor, masks: tuple[Tensor, ...]) -> int:
    """It waits for the GPU only where two masks have one shape."""

    def is_like(other: Tensor) -> bool:
        first, second = other.squeeze(), mask.squeeze()
        return first.shape == second.shape and torch.equal(first != 0, second.to(first.device) != 0)

    return next(index for index, other in enumerate(masks) if other is mask or is_like(other))

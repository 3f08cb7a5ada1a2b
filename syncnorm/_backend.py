"""Loads the CUDA backend on first use, and says what is missing if it cannot."""

import functools
import importlib
import warnings
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._torch import cuda

_REFERENCE_DEVICES = ("cpu",)


@functools.cache
def cuda_backend(module: str) -> ModuleType:
    if torch.version.hip is not None:
        raise RuntimeError("syncnorm does not support ROCm: its kernels need an NVIDIA GPU")
    return importlib.import_module(f"{__package__}.cuda.{module}")


def runs_programs(device: torch.device) -> bool:
    """If not, the steps are written in torch's own ops."""
    return device.type not in _REFERENCE_DEVICES


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Steps allocate and launch on the current device. In backward, autograd sets it."""
    if tensor.is_cuda and tensor.get_device() != cuda.current_device():
        return torch.cuda.device(tensor.device)
    return nullcontext()


def warn_of_formulas(tensor: Tensor) -> None:
    if tensor.is_cuda:
        warnings.warn(
            "syncnorm's kernels cannot take forward-mode AD, torch.func, batched gradients, "
            "DTensors, nested tensors or, in a converted layer norm, a subclass of Tensor. So this "
            "call runs on torch's own ops, which are slower",
            stacklevel=1,
        )

"""Loads the CUDA backend on first use, and says what is missing if it cannot."""

import functools
import importlib
from types import ModuleType

import torch


@functools.cache
def cuda_backend(operation: str) -> ModuleType:
    if torch.version.hip is not None:
        raise RuntimeError("syncnorm does not support ROCm: its kernels need an NVIDIA GPU")
    return importlib.import_module(f"{__package__}.cuda.{operation}")

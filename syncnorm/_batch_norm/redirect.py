"""Synchronises a layer whose forward is not known, by redirecting the call that it ends in."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._torch.autograd import in_custom_forward
from .._torch.modules import own_attribute
from . import fusion_state, mask_blocks
from .forward import is_supported, run_layer


def redirected(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`forward(*args, **kwargs)`, whose batch norms are those of the layer's group."""
    if not layer.training and own_attribute(layer, mask_blocks.ATTRIBUTE) is None:
        return forward(*args, **kwargs)
    if not is_dynamo_compiling():
        # It has run, and so far made no such call.
        fusion_state.of(layer).setdefault("_last_run", None)
    with _Redirection(layer):
        return forward(*args, **kwargs)


_OF_FUNCTIONAL = "input running_mean running_var weight bias training momentum eps".split()
_OF_NATIVE = "input weight bias running_mean running_var training momentum eps".split()
_DEFAULTS = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}


class _Redirection(TorchFunctionMode):
    """It sees both functions however they were imported. Instance norms call neither in Python."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.began_in_a_function = is_dynamo_compiling() or in_custom_forward()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.batch_norm and func is not torch.batch_norm:
            return func(*args, **kwargs)
        names = _OF_FUNCTIONAL if func is F.batch_norm else _OF_NATIVE
        given = {**_DEFAULTS, **dict(zip(names, args)), **kwargs}  # noqa: B905
        input, mean, var, weight, bias, training, momentum, eps = (given[n] for n in _OF_FUNCTIONAL)
        if not is_supported(input):
            return func(*args, **kwargs)
        if not self.began_in_a_function and in_custom_forward():
            raise RuntimeError(
                f"the forward of {type(self.layer).__name__} calls batch_norm inside a checkpoint "
                "or an autograd.Function, whose backward would not be synchronised. Put the "
                "checkpoint around the layer"
            )
        rest = mean, var, weight, bias, bool(training), momentum, eps
        output = run_layer(self.layer, input, given=rest)
        if not is_dynamo_compiling():
            fusion_state.of(self.layer)["_last_run"] = (
                None,
                False,
                "its layer has a forward of its own",
            )
        return output


class InstanceForward:
    """Stands for a `forward` that was set on the layer itself, as by accelerate's hooks."""

    def __init__(self, layer: nn.Module, forward: Callable[..., Any], lasts: bool) -> None:
        """Unless it `lasts`, copies and pickles get the layer's own."""
        self.layer, self.forward, self.lasts = layer, forward, lasts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return redirected(self.layer, self.forward, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (
            super().__reduce_ex__(protocol)
            if self.lasts
            else (operator.getitem, ([self.forward], 0))
        )

"""From a layer's attributes to a call. The layer is one of ours, or of torch's under `patch`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._distributed import binding, debug, groups
from .._torch.dynamo import is_our_capture
from .._torch.modules import BatchNormBase, tables
from .._torch.tracing import is_profiled, label
from . import masking, stays
from .functional import batch_norm


class Settings:
    """What torch's layers lack. One is `binding.SETTINGS` of a plain layer that is synchronised.
    A copy of that layer gets an empty set, and so stays local."""

    inplace, skip_nonfinite = False, True

    def __init__(self, process_group: Any = None) -> None:
        self.process_group = process_group

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()


class OwnSettings(BatchNormBase):
    """A layer that has them itself. These are the defaults, for one from a pickle."""

    process_group: Any = None
    _own: Any = None  # With a forward of its own: those of these attributes that it had before.
    inplace, skip_nonfinite = False, True


def is_supported(input: Any) -> bool:
    """Whether we take it for one of torch's layers, which also run on other accelerators."""
    if not isinstance(input, Tensor) or not (input.is_cuda or input.device.type == "cpu"):
        return False
    return is_dynamo_compiling() or input.layout is torch.strided


def read_and_run(
    layer: Any,
    input: Tensor,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    mask: Tensor | None = None,
) -> Tensor:
    if mask is None and (is_dynamo_compiling() or masking.ATTRIBUTE in layer.__dict__):
        mask = masking.mask_of(layer, input)
    (parameters, buffers), training = tables(layer), layer.training
    weight = parameters["weight"] if "weight" in parameters else layer.weight
    bias = parameters["bias"] if "bias" in parameters else layer.bias
    mean = buffers["running_mean"] if "running_mean" in buffers else layer.running_mean
    var = buffers["running_var"] if "running_var" in buffers else layer.running_var
    batches = buffers.get("num_batches_tracked") if training else None
    return run_call(
        layer,
        (input, weight, bias, residual, mask, mean, var, batches),
        training or (mean is None and var is None),
        layer.track_running_stats,
        layer.momentum,
        layer.eps,
        activation,
        negative_slope,
    )


def run_call(layer: Any, inputs: tuple[Any, ...], *first_options: Any) -> Tensor:
    """Given the fields of `Inputs`, and those of `Options` that are not in `Settings`."""
    holder = own = layer
    if not isinstance(layer, OwnSettings):
        own = Settings
        holder = layer if isinstance(layer, nn.SyncBatchNorm) else layer.syncnorm_settings
    # A converted layer may have had an `inplace` before, for its activation.
    options = (*first_options, own.inplace and layer._own is None, own.skip_nonfinite)
    is_traced, group, name = is_dynamo_compiling(), None, None
    may_be_local = is_traced or stays.ATTRIBUTE in layer.__dict__
    if layer.training and options[0] and not (may_be_local and stays.is_local(layer)):
        group = groups.resolve(holder.process_group)
    if not is_traced:
        if group is not None:
            name = binding.name_of(layer) if debug.watcher is None else debug.name_of(layer)
        if is_profiled():
            with label(binding.known_name(layer)):
                return batch_norm(inputs, options, group, name)
    elif group is not None and debug.watcher is not None and not is_our_capture():
        name = torch.compiler.disable(debug.name_of, reason=debug.RUNS_EAGERLY)(layer)
    return batch_norm(inputs, options, group, name)

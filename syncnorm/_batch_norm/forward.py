"""A layer's forward: from its attributes to a call of the engine. It also serves torch's own
layers, under `patch`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy

from .._distributed import binding, debug
from .._engine.route import call
from .._torch.dynamo import announce_call, is_our_capture
from .._torch.modules import BUFFERS, PARAMETERS
from .._torch.tracing import is_profiled, is_traced_inside_a_model, label, record_call
from . import first_pass, fusion_state, mask_blocks
from .norm import BATCH_NORM

BLOCK_ATTRIBUTES = first_pass.LOCAL, mask_blocks.ATTRIBUTE  # `local` and `masked` set these.


class Forward(binding.Synchronised):
    """The part of our layers that runs. These defaults are for one from a pickle or a conversion,
    and the last two also for torch's layers."""

    _origin: type[nn.Module] | None = None  # What it was before conversion.
    _own: Any = None  # With a forward of its own: those of our attributes that it had before.
    _of_local_block: Any = None  # Set inside `syncnorm.local`.
    _of_masked_block: Any = None  # Set by `syncnorm.masked`.
    _fusion: Any = None  # Set by fuse_activations.
    _last_dims: int | None = None
    # Of its last call: its activation and what follows that, whether it took a residual before, and
    # why it took no more.
    _last_run: tuple[str | None, bool, str | None] | None = None
    inplace, skip_nonfinite = False, True

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        activation: str | None = None,
        negative_slope: float = 0.01,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Returns `activation(norm(input) + residual)`.

        `activation` is None, "relu", "leaky_relu", "relu6", "silu", "hardswish", "gelu",
        "gelu_tanh" or "mish".

        `mask` is boolean, with the input's shape less its channels. Only its True positions
        count; at the others the output and every gradient are 0.
        """
        output = run_layer(self, input, residual, activation, negative_slope, mask)
        if is_dynamo_compiling():
            if self._fusion is not None:
                announce_call(self, output, fusion_state.tell_fusion)
        elif type(output) is Tensor or (isinstance(output, Tensor) and not is_exporting()):
            state = self.__dict__
            state["_last_run"] = activation, residual is not None, None
            if self._origin is None or isinstance(self, nn.SyncBatchNorm):
                state["_last_dims"] = output.dim()
        return output


def is_supported(input: Any) -> bool:
    """Whether we take it for one of torch's layers, which also run on other accelerators."""
    if not isinstance(input, Tensor) or not (input.is_cuda or input.device.type == "cpu"):
        return False
    return is_dynamo_compiling() or input.layout is torch.strided


def run_layer(
    layer: Any,
    input: Tensor,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    mask: Tensor | None = None,
    given: tuple[Any, ...] | None = None,
) -> Tensor:
    """The forward of one of our layers, or of a patched one of torch's. A layer's own forward has
    `given` the other arguments of `F.batch_norm`, which then take the place of its attributes."""
    if (
        type(input) is not Tensor
        and isinstance(input, Proxy)
        and is_traced_inside_a_model(layer, input)
    ):
        extras = {"residual": residual, "activation": activation, "negative_slope": negative_slope}
        extras = {} if residual is None and activation is None else extras
        extras |= {} if mask is None else {"mask": mask}
        return record_call(layer, Forward.forward, run_layer, input, **extras)
    is_traced, training = is_dynamo_compiling(), layer.training
    state = () if is_traced else layer.__dict__
    if mask is None and (is_traced or mask_blocks.ATTRIBUTE in state):
        mask = mask_blocks.mask_of(layer, input)
    if given is None:
        parameters, buffers = getattr(layer, PARAMETERS), getattr(layer, BUFFERS)
        weight = parameters["weight"] if "weight" in parameters else layer.weight
        bias = parameters["bias"] if "bias" in parameters else layer.bias
        mean = buffers["running_mean"] if "running_mean" in buffers else layer.running_mean
        var = buffers["running_var"] if "running_var" in buffers else layer.running_var
        batches = buffers.get("num_batches_tracked") if training else None
        uses_batch = training or (mean is None and var is None)
        tracks, momentum, eps = layer.track_running_stats, layer.momentum, layer.eps
    else:
        mean, var, weight, bias, uses_batch, momentum, eps = given
        batches, tracks = None, True
    own: Any = layer if isinstance(layer, Forward) else Forward
    # The fields of `Inputs` and `Options`. With `_own`, the layer's `inplace` is its activation's.
    inputs = input, weight, bias, residual, mask, mean, var, batches
    options = (
        uses_batch, tracks, momentum, eps, activation, negative_slope,
        own.inplace and own._own is None, own.skip_nonfinite, False, None,
    )  # fmt: skip

    group = name = None
    may_be_local = is_traced or first_pass.LOCAL in state
    if training and uses_batch and not (may_be_local and first_pass.is_local(layer)):
        group = binding.group_of(layer)
    if not is_traced:
        if group is not None:
            name = binding.name_of(layer) if debug.watcher is None else debug.name_of(layer)
        if is_profiled():
            with label(binding.known_name(layer)):
                return call(BATCH_NORM, inputs, options, group, name)
    elif group is not None and debug.watcher is not None and not is_our_capture():
        name = torch.compiler.disable(debug.name_of, reason=debug.RUNS_EAGERLY)(layer)
    return call(BATCH_NORM, inputs, options, group, name)

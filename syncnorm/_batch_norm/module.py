"""The batch-norm layer."""

import copy
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._distributed import binding, debug, groups
from .._torch.dynamo import announce_call, is_our_capture
from .._torch.leaves import is_traced_inside_a_model, record_call
from .._torch.modules import own_attribute, tables
from .._torch.tracing import needs_torch_ops
from . import masking, notes, stays
from .checks import as_number, check_settings
from .functional import batch_norm


class SyncBatchNorm(nn.BatchNorm2d):
    """Batch norm over the samples of all ranks, for (N, C, *) input of 2 or more dimensions.

    The arguments are those of `nn.SyncBatchNorm`, and:

    Args:
        process_group: None means the ranks that SYNCNORM_GROUP picks, by default all, or a
            local batch norm in a job of one rank. A group that is passed is always all-reduced
            over.
        bias: False keeps the weight and drops the bias.
        inplace: Writes the output over the input, and rebuilds from it what backward needs.
        skip_nonfinite: Leaves a channel's running statistics alone when a batch would make
            them infinite or NaN.
    """

    __module__ = "syncnorm"  # Pickles name the public path.

    # Defaults for layers that come from a pickle or a conversion.
    process_group: Any = None
    inplace = False
    skip_nonfinite = False
    _origin: type[nn.Module] | None = None  # What it was before conversion.
    _last_dims: int | None = None
    _stay: Any = None  # Set inside `syncnorm.local`.
    _masks: Any = None  # Set by `syncnorm.masked`.
    _fusion: Any = None  # Set by fuse_activations.
    # Of its last call: the activation, whether it took a residual, and why it took no more.
    _last_run: tuple[str | None, bool, str | None] | None = None
    convert_sync_batchnorm: ClassVar[Any]  # `_models.convert` sets it, as that needs this class.

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        inplace: bool = False,
        skip_nonfinite: bool = False,
    ) -> None:
        if not hasattr(num_features, "__index__") or num_features < 1:
            raise ValueError(f"num_features must be a positive integer; got {num_features!r}")
        check_settings(eps, as_number(momentum), training=False)
        groups.check_type(process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group = process_group
        self.inplace = inplace
        self.skip_nonfinite = skip_nonfinite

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
                announce_call(self, output, notes.tell_fusion)
        elif isinstance(output, Tensor):
            state = self.__dict__
            state["_last_run"] = activation, residual is not None, None
            if self._origin is None:
                state["_last_dims"] = output.dim()
        return output

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _get_name(self) -> str:
        """What `print(model)` shows."""
        cls = type(self)
        name = f"syncnorm.{cls.__name__}" if cls.__module__.startswith("syncnorm") else cls.__name__
        return name if _ours(cls) is cls else f"{name}[{cls.__bases__[0].__name__}]"

    def extra_repr(self) -> str:
        flags = [f", {flag}=True" for flag in ("inplace", "skip_nonfinite") if getattr(self, flag)]
        return super().extra_repr() + "".join(flags)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot compile a SyncBatchNorm: script the model that "
            "syncnorm.revert_sync_batchnorm returns, or use torch.export or torch.jit.trace"
        )

    def _lasting_state(self) -> dict[str, Any]:
        state = stays.without_flag(nn.Module.__getstate__(self))
        state.pop("_last_run", None)
        state.pop(masking.ATTRIBUTE, None)
        state["_name"] = binding.known_name(self)
        if self._fusion is not None and not self._fusion.lasts:
            del state["_fusion"]
        return state

    def __getstate__(self) -> dict[str, Any]:
        return self._lasting_state() | {"process_group": groups.picklable(self.process_group)}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class that `class_for` has made has no name, so it is made again after loading."""
        if _ours(type(self)) is type(self):
            return super().__reduce_ex__(protocol)
        return _ours(type(self)), (self.num_features,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        binding.bind({vars(self).pop("_name", None) or "": self})
        if type(self).__module__.startswith("syncnorm"):
            self.__class__ = class_for(_ours(type(self)), self._origin)

    def __copy__(self) -> "SyncBatchNorm":
        twin = type(self).__new__(type(self))
        twin.__setstate__(self._lasting_state())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.process_group)] = self.process_group  # The copy shares the group.
        twin.__setstate__(copy.deepcopy(self._lasting_state(), memo))
        return twin


binding.classes.add(SyncBatchNorm)


def _ours(cls: Any) -> Any:
    return vars(cls).get("_made_from", cls)


_made: dict[tuple[type, type], Any] = {}


def class_for(ours: type[SyncBatchNorm], origin: Any) -> type[SyncBatchNorm]:
    """Our class, or for a layer from outside torch one that is also an `origin`: its library must
    still recognise it, and it must keep methods such as a `train` that leaves it frozen."""
    if origin in (None, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        return ours
    members = {"forward": ours.forward, "__module__": ours.__module__, "_made_from": ours}
    if (ours, origin) not in _made:
        _made[ours, origin] = type(ours.__name__, (origin, ours), members)
    return _made[ours, origin]


def run_layer(
    layer: Any,
    input: Tensor,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    mask: Tensor | None = None,
) -> Tensor:
    """The forward of one of our layers, or of a patched one of torch's."""
    if (
        type(input) is not Tensor
        and isinstance(input, Proxy)
        and is_traced_inside_a_model(layer, input)
    ):
        extras = {"residual": residual, "activation": activation, "negative_slope": negative_slope}
        extras = {} if residual is None and activation is None else extras
        extras |= {} if mask is None else {"mask": mask}
        return record_call(layer, SyncBatchNorm.forward, run_layer, input, **extras)
    is_traced = is_dynamo_compiling()
    state = {} if is_traced else layer.__dict__
    if mask is None and (is_traced or masking.ATTRIBUTE in state):  # noqa: SIM102
        if (holder := own_attribute(layer, masking.ATTRIBUTE)) is not None:
            mask = masking.mask_for(holder, input)
    (parameters, buffers), training = tables(layer), layer.training
    weight = parameters["weight"] if "weight" in parameters else layer.weight
    bias = parameters["bias"] if "bias" in parameters else layer.bias
    mean = buffers["running_mean"] if "running_mean" in buffers else layer.running_mean
    var = buffers["running_var"] if "running_var" in buffers else layer.running_var
    batches = buffers.get("num_batches_tracked") if training else None
    tracks = layer.track_running_stats
    if weight is None and (mean is None or not tracks):
        _check_channels(layer, input)

    # torch's layer lacks our attributes, and reading a missing one takes microseconds.
    own = layer if isinstance(layer, SyncBatchNorm) else _Defaults
    # The fields of `Inputs` and `Options`.
    inputs = input, weight, bias, residual, mask, mean, var, batches
    uses_batch = training or (mean is None and var is None)
    options = (
        uses_batch, tracks, layer.momentum, layer.eps, activation, negative_slope, own.inplace,
        own.skip_nonfinite,
    )  # fmt: skip
    group = name = None
    if training and not ((is_traced or stays.ATTRIBUTE in state) and stays.is_local(layer)):
        group = groups.resolve(layer.process_group)
    if group is not None and not is_traced:
        name = binding.name_of(layer) if debug.watcher is None else debug.name_of(layer)
    elif group is not None and debug.watcher is not None and not is_our_capture():
        name = torch.compiler.disable(debug.name_of, reason=debug.RUNS_EAGERLY)(layer)
    return batch_norm(inputs, options, group, name)


class _Defaults:
    inplace = skip_nonfinite = False


def _check_channels(layer: Any, input: Tensor) -> None:
    """For a layer with no tensor of its own that the input could be checked against."""
    if needs_torch_ops(input) or not isinstance(input, Tensor) or input.dim() < 2:
        return
    if input.shape[1] != layer.num_features and isinstance(layer, SyncBatchNorm):
        raise ValueError(
            f"input has {input.shape[1]} channels, but num_features is {layer.num_features}"
        )

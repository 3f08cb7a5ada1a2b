"""The batch-norm layer: how it is made, shown, copied and stored. `forward` has how it runs."""

import abc
import copy
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from .._distributed import binding, groups
from .._engine.checks import as_number
from .._torch.modules import BatchNormBase
from .call import check_settings
from .forward import BLOCK_ATTRIBUTES, Forward
from .redirect import redirected

TORCHS_CLASSES = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class Layer(Forward):
    """All of `SyncBatchNorm` but its being a `BatchNorm2d`, which a converted layer may not be."""

    convert_sync_batchnorm: ClassVar[Any]  # `_convert` sets it, as that needs this class.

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
        skip_nonfinite: bool = True,
    ) -> None:
        if not hasattr(num_features, "__index__") or num_features < 1:
            raise ValueError(f"num_features must be a positive integer; got {num_features!r}")
        check_settings(eps, as_number(momentum), training=False)
        groups.check_type(process_group)
        settings = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*settings)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group = process_group
        self.inplace = inplace
        self.skip_nonfinite = skip_nonfinite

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
        is_foreign = _ours(cls) is not cls and self._origin not in (None, *TORCHS_CLASSES)
        return f"{name}[{cls.__bases__[0].__name__}]" if is_foreign else name

    def extra_repr(self) -> str:
        flags = ", inplace=True" if self.inplace else ""
        return (
            super().extra_repr() + flags + ("" if self.skip_nonfinite else ", skip_nonfinite=False")
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot compile a SyncBatchNorm: script the model that "
            "syncnorm.revert_sync_batchnorm returns, or use torch.export or torch.jit.trace"
        )

    def _lasting_state(self) -> dict[str, Any]:
        state = nn.Module.__getstate__(self)
        for name in ("_last_run", *BLOCK_ATTRIBUTES):
            state.pop(name, None)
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
        super().__setstate__({key: value for key, value in state.items() if key != "_name"})
        binding.bind({state.get("_name") or "": self})
        if type(self).__module__.startswith("syncnorm"):
            self.__class__ = class_for(_ours(type(self)), self._origin)

    def __copy__(self) -> "Layer":
        twin = type(self).__new__(type(self))
        twin.__setstate__(self._lasting_state())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layer":
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.process_group)] = self.process_group  # The copy shares the group.
        twin.__setstate__(copy.deepcopy(self._lasting_state(), memo))
        return twin


class SyncBatchNorm(Layer, nn.BatchNorm2d, metaclass=abc.ABCMeta):
    """Batch norm over the samples of all ranks, for (N, C, *) input of 2 or more dimensions.

    The arguments are those of `nn.SyncBatchNorm`, and:

    Args:
        process_group: None means the ranks that SYNCNORM_GROUP picks, by default all, or a
            local batch norm in a job of one rank. A group that is passed is always all-reduced
            over.
        bias: False keeps the weight and drops the bias.
        inplace: Writes the output over the input, and rebuilds from it what backward needs.
        skip_nonfinite: Leaves a channel's running statistics alone when a batch would make
            them infinite or NaN. With `momentum=None` it skips such a batch whole.
    """

    __module__ = "syncnorm"  # Pickles name the public path.

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """Every converted layer counts as an instance."""
        return True if cls is SyncBatchNorm and issubclass(other, Layer) else NotImplemented


def _ours(cls: Any) -> Any:
    return vars(cls).get("_made_from", cls)


_made: dict[tuple[type, type], Any] = {}


def class_for(ours: Any, origin: Any) -> type[Layer]:
    """A class that is ours and an `origin`: other code must still recognise the layer, and it must
    keep methods such as a `train` that leaves it frozen. A forward that is not known stays too."""
    if origin is None or (ours, origin) == (SyncBatchNorm, nn.BatchNorm2d):
        return ours
    if (ours, origin) not in _made:
        members: dict[str, Any] = {"__module__": ours.__module__, "_made_from": ours}
        if origin in (BatchNormBase, *TORCHS_CLASSES):
            bases = Layer if ours is SyncBatchNorm else ours, origin
        else:  # Its `super().forward` comes to ours.
            stem = next((cls for cls in TORCHS_CLASSES if issubclass(origin, cls)), BatchNormBase)
            bases = origin, class_for(ours, stem)
            is_known = ours is not SyncBatchNorm or has_torchs_forward(origin)
            members["forward"] = ours.forward if is_known else _redirected_forward
        _made[ours, origin] = type(ours.__name__, bases, members)
    return _made[ours, origin]


def owner_of_forward(cls: type) -> type:
    return next(each for each in cls.__mro__ if "forward" in vars(each))


def has_torchs_forward(cls: type) -> bool:
    return owner_of_forward(cls) in (BatchNormBase, nn.SyncBatchNorm)


def _redirected_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return redirected(self, self._origin.forward, self, *args, **kwargs)

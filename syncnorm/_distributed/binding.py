"""What is known of a layer beyond its tensors: its group, and its name on every rank."""

import contextlib
import functools
import gc
import weakref
import zlib
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._torch.ddp import running_ddp
from .._torch.fsdp import sharded_modules
from .._torch.modules import BatchNormBase, own_attribute, tables
from .groups import AVAILABLE, DEFAULT, Asked, check_type, restore

# As the kernels number them.
DIRECTIONS = "closed", "forward", "backward", "double backward", "in DDP's broadcast ahead of it"
# A call's *identity* has its layer in the low 25 bits: `NAMED` and a hash of the name, or else a
# hash of a tensor's address, by which a fault finds the layer. `mismatch.py` has the other bits.
NAMED, TAGS, _ADDRESSES = 1 << 24, (1 << 20) - 1, (1 << 24) - 3
_WRAPPERS = "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"

SETTINGS = "syncnorm_settings"  # The attribute of a plain layer that `patch` has synchronised.


class Synchronised(BatchNormBase):
    """The base of our own layers."""

    process_group: Any = None


classes: set[type] = {Synchronised}  # That run on our code: torch's own is one under `patch`.


class Uncopied:
    """An attribute of a layer that stays behind: a copy or a file gets an empty set in its place,
    which every loader can build."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()


class Binding:
    """It is kept beside the layer, so copies and pickles of torch's own layers show no trace."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = weakref.ref(layer, functools.partial(_bindings.pop, id(layer)))
        self.name: str | None = None
        self.is_wrapped = False  # The name is from DDP or FSDP, and no conversion changes it.
        self.has_run = False  # In a synchronised call.
        self.fusion_state: dict[str, Any] = {}  # For one of torch's layers.


_bindings: dict[int, Binding] = {}  # By the layer's id.
# A name cannot be part of a graph, or torch.compile would make one for each layer. So a graph's
# calls find theirs by a tensor's id. It is empty until one asks.
_by_tensor: dict[int, Binding | None] = {}
forget_tensors = _by_tensor.clear
_by_tag: dict[int, set[str]] = {}


def binding_of(layer: nn.Module) -> Binding:
    return _bindings.get(id(layer)) or _bindings.setdefault(id(layer), Binding(layer))


def has_settings(layer: nn.Module) -> bool:
    return isinstance(own_attribute(layer, SETTINGS), Uncopied)


def runs_here(layer: nn.Module) -> bool:
    return isinstance(layer, tuple(classes)) or has_settings(layer)


def group_of(layer: Any) -> "Asked | None":
    """The one that a layer which runs here asks for."""
    has_own = isinstance(layer, (Synchronised, nn.SyncBatchNorm))
    return resolve((layer if has_own else getattr(layer, SETTINGS)).process_group)


def resolve(process_group: Any) -> "Asked | None":
    """None for a local batch norm."""
    if process_group is None:
        # Reading WORLD makes torch.compile compile again once there is one. In torch 2.11 it
        # cannot tell that it is None.
        world = dist.group.WORLD if AVAILABLE else None
        if world is None or (is_dynamo_compiling() and not dist.is_initialized()):
            return None
        return DEFAULT if world.size() > 1 else None
    if isinstance(process_group, dist.ProcessGroup):
        return process_group
    if isinstance(process_group, tuple):
        return restore(process_group)
    check_type(process_group)
    raise ValueError(
        f"rank {dist.get_rank()} is not a member of process_group: give each rank the group that "
        "it is in, as dist.new_subgroups() does"
    )


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Its synchronised batch norms, by name."""
    return {name: each for name, each in model.named_modules() if runs_here(each)}


def unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def bind(layers: dict[str, Any], is_wrapped: bool = False) -> None:
    """Names layers by their paths, in a model that all ranks convert or wrap alike."""
    for path, layer in layers.items():
        if (name := unwrapped(path)) and (is_wrapped or not binding_of(layer).is_wrapped):
            binding_of(layer).name, binding_of(layer).is_wrapped = name, is_wrapped
    forget_tensors()


def _bind_unseen_wraps() -> None:
    """FSDP2 wraps without a hook that we could see, and so does a DDP from before our import."""
    for model in filter(None, [running_ddp(), *reversed(sharded_modules())]):
        layers = layers_of(model).items()
        bind({path: each for path, each in layers if not known_name(each)}, is_wrapped=True)


def known_name(layer: nn.Module) -> str | None:
    return getattr(_bindings.get(id(layer)), "name", None)


def name_of(layer: nn.Module) -> str | None:
    """For a synchronised call."""
    if not (binding := binding_of(layer)).has_run:
        binding.has_run = True
        if binding.name is None:
            _bind_unseen_wraps()
    return binding.name


def name_by_tensor(tensor: Tensor | None) -> str | None:
    """Of the one layer that has this weight or running mean."""
    if not _by_tensor:
        _bind_unseen_wraps()
        _by_tensor[id(None)] = None
        for each in [*_bindings.values()]:
            for key in map(id, _own_tensors(each.layer())):
                _by_tensor[key] = None if key in _by_tensor else each
    if (binding := _by_tensor.get(id(tensor))) is None:
        return None
    weight, mean = _own_tensors(binding.layer())
    return binding.name if tensor is weight or tensor is mean else None


def _own_tensors(layer: Any) -> tuple[Any, Any]:
    parameters, buffers = tables(layer)
    return parameters.get("weight"), buffers.get("running_mean")


@functools.cache
def tag(name: str | None) -> int:
    """The identity of a layer with that name, or 0."""
    if not name:
        return 0
    identity = NAMED | 1 + zlib.crc32(name.encode()) % TAGS
    _by_tag.setdefault(identity, set()).add(name)
    return identity


def identify(name: str | None, tensor: Tensor | None) -> int:
    try:
        return tag(name) or (0 if tensor is None else tensor.data_ptr() % _ADDRESSES)
    except RuntimeError:  # It has no memory, which the gate will say.
        return 0


def all_modules() -> list[nn.Module]:
    return [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]


def search_heap() -> dict[nn.Module, str]:
    """Each batch norm's longest path in any module. That takes a tenth of a second, and may differ
    between ranks, so it serves only messages and debug mode."""
    paths: dict[nn.Module, str] = {}
    for module in all_modules():
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # It may be half built.
            for path, each in module.named_modules():
                if isinstance(each, BatchNormBase):
                    paths[each] = max(unwrapped(path), paths.get(each, ""), key=len)
    return paths


def called(*names: str | None) -> str:
    known = sorted({*filter(None, names)})
    return f"layer {' or '.join(map(repr, known))}" if known else "an unnamed layer"


def tagged(identity: int) -> set[str]:
    return _by_tag.get(identity % (2 * NAMED), set())


def describe(identity: int, direction: int, channels: int) -> str:
    names = {*tagged(identity)}
    for layer, path in ({} if names else search_heap()).items():
        weight, mean = (identify(None, each) for each in _own_tensors(layer))
        if identity % NAMED in (weight, mean or None) and layer.num_features == channels:
            names.add(path)
    return f"{called(*names)}, {DIRECTIONS[direction]}, {channels} channels"

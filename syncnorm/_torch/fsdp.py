"""The private parts of FSDP, which this module does not import. If one goes, its use raises."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed._composable_state import _module_state_mapping


def is_sharded(module: object) -> bool:
    """Whether FSDP has taken over the module, and so holds on to the layers in it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


def sharded_modules() -> list[Any]:
    """All that `fully_shard` has been given, in that order, which is from the inside out."""
    return [each for each in [*_module_state_mapping] if is_sharded(each)]


@contextlib.contextmanager
def noting_shards(note: Callable[[nn.Module], None]) -> Iterator[None]:
    """Inside, `note` gets each module as `fully_shard` enters it in its table. That function has
    no hook, and scripts import it by name."""

    class Table(weakref.WeakKeyDictionary[nn.Module, Any]):
        def __setitem__(self, module: nn.Module, state: Any) -> None:
            super().__setitem__(module, state)
            note(module)

    before, _module_state_mapping.__class__ = type(_module_state_mapping), Table
    try:
        yield
    finally:
        _module_state_mapping.__class__ = before


def group_of(wrapper: Any) -> Any:
    """The ranks over which either FSDP averages gradients."""
    world = dist.group.WORLD
    if "sharding_strategy" in vars(wrapper):
        is_hybrid = vars(wrapper).get("_inter_node_pg") is not None
        return world if is_hybrid else wrapper.process_group
    states = [vars(each._get_fsdp_state()) for each in wrapper.modules() if is_sharded(each)]
    lists = [each.get("_fsdp_param_groups") or [each.get("_fsdp_param_group")] for each in states]
    mesh = next((each[0].mesh_info.mesh for each in lists if each[0] is not None), None)
    if mesh is None or mesh.size() == dist.get_world_size():
        return world
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()

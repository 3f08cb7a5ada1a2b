"""Checkpoints that a crash cannot damage."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer


def save(path: Path, model: nn.Module, optimizer: Optimizer, step: int) -> None:
    """For one rank to call. The file is the old checkpoint or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    with draft.open("wb") as file:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def resume(path: Path, model: nn.Module, optimizer: Optimizer) -> int:
    """Returns the number of steps done, which is 0 if there is no checkpoint yet."""
    if not path.exists():
        return 0
    state = torch.load(path, map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]

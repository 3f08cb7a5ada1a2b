"""What the training example must end with, however it was disturbed."""

import functools
import sys
import tempfile

import torch
import torchrun
from oracle import assert_close
from torchrun import ROOT, SUPPORT

TRAIN, FAULTY = ROOT / "examples/train.py", SUPPORT / "faulty_train.py"


def options(path, steps=40):
    return "--dtype", "float64", "--steps", steps, "--save-every", 10, "--checkpoint", path


@functools.cache
def _undisturbed():
    """The example's 40 steps in one process, with torch's own batch norm."""
    script = "import syncnorm, train; syncnorm.convert_sync_batchnorm = lambda m: m; train.main()"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", script, *options(f"{folder}/state.pt")]
        with torchrun.Process(command, torchrun.environment("cpu")) as job:
            job.succeed()
        return torch.load(f"{folder}/state.pt")["model"]


def assert_same_end(path):
    state = torch.load(path, map_location="cpu")
    assert state["step"] == 40 and list(state["model"]) == list(_undisturbed())
    for name, exact in _undisturbed().items():
        assert_close(state["model"][name], exact, name, tolerance=1e-9)

"""Scripts that have no switch for synchronised batch norm, under `--convert`."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import torchrun

pytestmark = pytest.mark.stacks


def test_trainer_on_two_ranks_equals_one_process(tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    script = Path(__file__).with_name("unedited_trainer.py")
    with torchrun.Process([sys.executable, script, tmp_path], torchrun.environment("cpu")) as alone:
        output = torchrun.run("cpu", 2, "-m", "syncnorm", "--convert", script, tmp_path)
        alone.succeed()
    assert output.count("6 of 6 batch norms are synchronised") == 1, output
    assert b"syncnorm" not in (tmp_path / "model-2.pt").read_bytes()
    one, two = (torch.load(tmp_path / f"model-{n}.pt", weights_only=False) for n in (1, 2))
    torch.testing.assert_close(two.state_dict(), one.state_dict(), rtol=1e-9, atol=1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("framework", "command"),
    [
        ("lightning", "python -m syncnorm --convert"),
        ("accelerate", "accelerate launch --multi_gpu --num_processes 2 -m syncnorm --convert"),
        ("mmengine", "torchrun --standalone --nproc-per-node 2 -m syncnorm --convert"),
        ("deepspeed", "torchrun --standalone --nproc-per-node 2 -m syncnorm"),
    ],
)
def test_command_for_each_trainer(framework, command, tmp_path):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    script, variables = (
        Path(__file__).with_name("unedited_frameworks.py"),
        {"PET_LOCAL_ADDR": "127.0.0.1"},
    )
    with torchrun.Process(
        [*command.split(), script, framework], torchrun.environment("cpu", **variables), tmp_path
    ) as job:
        output = job.succeed()
    assert "1 of 1 batch norms are synchronised" in output
    assert output.count("the statistics are the whole batch's") == 2

"""Our environment variables, and torch's."""

import subprocess
import sys

import pytest
from torchrun import environment

from syncnorm import _settings


@pytest.mark.parametrize("value", ["", "0", "off", "No", " FALSE ", "1", "on", " Yes", "true"])
def test_switch(monkeypatch, value):
    monkeypatch.setenv("SYNCNORM_DEBUG", value)
    assert _settings.is_on("SYNCNORM_DEBUG") == (value in ("1", "on", " Yes", "true"))


def test_unknown_value_is_an_error_that_lists_the_choices(monkeypatch):
    monkeypatch.setenv("SYNCNORM_DEBUG", "perhaps")
    with pytest.raises(ValueError, match=r"SYNCNORM_DEBUG must be one of .*'off'.*'perhaps'"):
        _settings.is_on("SYNCNORM_DEBUG")
    with pytest.raises(ValueError, match="SYNCNORM_DEBUG must be a positive number"):
        _settings.seconds("SYNCNORM_DEBUG", 30)


LATE_SETTINGS = """
import os, sys, torch, syncnorm
model = torch.nn.Sequential(torch.nn.SyncBatchNorm(4), torch.nn.LayerNorm(4))
syncnorm.convert_layer_norm(model)(torch.randn(3, 4)).sum().backward()
syncnorm.revert_sync_batchnorm(syncnorm.convert_sync_batchnorm(torch.nn.BatchNorm1d(4)))
assert "torch._dynamo" not in sys.modules and syncnorm._distributed.debug.watcher is None
os.environ["TORCHDYNAMO_VERBOSE"] = os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
import torch._dynamo.config, torch._inductor.config
assert torch._dynamo.config.verbose and torch._inductor.config.max_autotune
"""


@pytest.mark.core
def test_state_of_dynamo_is_left_for_the_script_to_set(tmp_path):
    (tmp_path / "script.py").write_text(LATE_SETTINGS)
    command = [sys.executable, "-m", "syncnorm", tmp_path / "script.py"]
    subprocess.run(command, env=environment("cpu", SYNCNORM_DEBUG="off"), check=True)

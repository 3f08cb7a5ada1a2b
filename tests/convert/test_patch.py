"""patch(), unpatch() and the launcher."""

import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torchrun
from batch_norm_case import check, make_layer
from fusion import assert_same_results
from oracle import random
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm


@pytest.fixture
def patched():
    syncnorm.patch(), syncnorm.patch()
    yield
    syncnorm.unpatch(), syncnorm.unpatch()


class Doubled(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x * 2) * 1


@pytest.mark.core
def test_torchs_class_stays_and_gets_its_own_forward_back(device):
    before, ddp = dict(vars(nn.SyncBatchNorm)), dict(vars(DistributedDataParallel))
    layer, x = nn.SyncBatchNorm(4, device=device), random(3, 4, device=device)
    syncnorm.patch(), syncnorm.patch(fuse=True)
    assert [name for name, v in vars(nn.SyncBatchNorm).items() if before[name] is not v] == [
        "forward"
    ]
    assert "SyncBatchNormFunction" in layer(x).grad_fn.name()
    syncnorm.unpatch(), syncnorm.unpatch()
    assert (dict(vars(nn.SyncBatchNorm)), dict(vars(DistributedDataParallel))) == (before, ddp)
    assert "SyncBatchNormFunction" not in layer(x).grad_fn.name()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.core
def test_patched_layer_matches_oracle(device, patched, one_rank_group, training, compiled):
    layer = make_layer(4, device, cls=nn.SyncBatchNorm, process_group=one_rank_group)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    check(layer.train(training), [random(3, 4, 5, device=device)], call=lambda x, residual: run(x))


def test_subclass_and_converters_keep_working(device, patched):
    layer, x = Doubled(4, device=device), random(3, 4, device=device)
    output = layer(x)
    assert "SyncBatchNormFunction" in output.grad_fn.next_functions[0][0].name()
    assert vars(layer).keys() == vars(Doubled(4)).keys()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(4)))
    assert type(model[0]) is nn.SyncBatchNorm
    assert isinstance(
        syncnorm.convert_sync_batchnorm(copy.deepcopy(model))[0], syncnorm.SyncBatchNorm
    )


def launch(folder, *arguments, options=()):
    command = [sys.executable, *options, *map(str, arguments)]
    variables = torchrun.environment("cpu")
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


SURROUNDINGS = """
import json, sys
facts = __name__, __file__, sys.argv, sys.path, sys.flags.optimize, "torch" in sys.modules
print(json.dumps(facts))
sys.exit(7)
"""


@pytest.mark.parametrize(
    "target", [["tools/script.py"], ["-m", "tools.script"]], ids=["script", "module"]
)
def test_launcher_behaves_as_python_and_warns_if_no_layer_ran(tmp_path, target):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/script.py").write_text(SURROUNDINGS)
    plain = launch(tmp_path, *target, "--help", "-m", options=["-O"])
    ours = launch(tmp_path, *target, "--help", "-m", options=["-Om", "syncnorm"])
    assert json.loads(ours.stdout) == json.loads(plain.stdout) and ours.returncode == 7
    assert ours.stderr.count("is active") == ours.stderr.count("no nn.SyncBatchNorm has run") == 1


def test_launcher_has_help(tmp_path):
    result = launch(tmp_path, "-m", "syncnorm", "--help")
    assert result.returncode == 0 and result.stdout.startswith("usage: python -m syncnorm")
    assert launch(tmp_path, "-m", "syncnorm", "--version").stdout.split()[1] == syncnorm.__version__


SPAWNS = """
import torch, torch.distributed as dist

def rank(index):
    dist.init_process_group("gloo", "file://{folder}/store", rank=index, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.SyncBatchNorm(1, momentum=1.0))
    model(torch.full((1 + index, 1), 3.0 * index))
    print("mean", model.module.running_mean.item(), flush=True)

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, nprocs=2)
"""


def test_launcher_covers_ranks_that_the_script_spawns(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNS.format(folder=tmp_path))
    result = launch(tmp_path, "-m", "syncnorm", "script.py")
    assert result.stdout.count("2.0") == 2, result.stderr
    assert result.stderr.count("is active") == 1 and "no nn.SyncBatchNorm" not in result.stderr


OUT_OF_STEP = """
import os
import syncnorm, torch, torch.distributed as dist
dist.init_process_group("gloo")
heads = torch.nn.ModuleDict({name: torch.nn.SyncBatchNorm(4) for name in ("left", "right")})
with syncnorm.local(heads):
    for _ in range(dist.get_rank()):
        heads["left"](torch.randn(3, 4))
heads["right" if dist.get_rank() else "left"](torch.randn(3, 4))
"""


def test_debug_mode_names_patched_layers_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(OUT_OF_STEP)
    with torchrun.start(
        "cpu", 2, "-m", "syncnorm", tmp_path / "script.py", SYNCNORM_DEBUG="1"
    ) as job:
        assert job.wait() == 1 and job.output.count("is active") == 1
        assert "rank 0: at layer 'left'" in job.output and "rank 1: at layer 'right'" in job.output


@pytest.mark.cuda
def test_launcher_leaves_cuda_for_the_script_to_start(tmp_path):
    script = """
import os, torch
os.environ["CUDA_VISIBLE_DEVICES"] = ""
assert not torch.cuda.is_available()
"""
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, "-m", "syncnorm", tmp_path / "script.py"]
    subprocess.run(command, env=torchrun.environment("cuda"), check=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4)

    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


@pytest.mark.parametrize("converter", [nn.SyncBatchNorm, syncnorm], ids=["torchs", "ours"])
@pytest.mark.parametrize("compiled", [False, True])
def test_ddp_model_is_fused_and_its_copies_are_not(
    device, patched, one_rank_group, capsys, converter, compiled
):
    original = nn.Sequential(Block(), Block()).to(device, torch.float64)
    net = converter.convert_sync_batchnorm(copy.deepcopy(original))
    classes, x = [*map(type, net.modules())], random(5, 4, 6, device=device, dtype=torch.float64)
    syncnorm.patch(fuse=True), torch.compiler.reset()
    model = DistributedDataParallel(torch.compile(net, backend="eager") if compiled else net)
    for each in (model, original) * 2:
        each(x).sum().backward()
    assert (
        capsys.readouterr().err.count("2 of 2 batch norms are synchronised, and 2 are fused") == 1
    )
    assert set(syncnorm.fusion_report(net).values()) == {"fused: add, relu"}
    assert [*map(type, net.modules())] == classes
    assert_same_results(net, original, x)

    stored = pickle.dumps(net)
    assert b"_fuse" not in stored and (b"syncnorm" in stored) == (converter is syncnorm)
    for twin in (copy.deepcopy(net), pickle.loads(stored)):
        assert_same_results(twin, copy.deepcopy(original), x)
        assert not any(line.startswith("fused") for line in syncnorm.fusion_report(twin).values())
    syncnorm.unpatch()
    assert net[0]._compiled_call_impl is None


WRAPS = """
import sys, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for norm in (nn.BatchNorm1d, nn.SyncBatchNorm):
    model = nn.parallel.DistributedDataParallel(nn.Sequential(norm(4), nn.ReLU(), norm(4)))
    print("wrapped", sys.argv[1:], file=sys.stderr)
    model(torch.randn(3, 4))
"""


def test_launcher_speaks_when_ddp_wraps_a_model_and_at_its_first_step(tmp_path):
    (tmp_path / "script.py").write_text(WRAPS)
    result = launch(tmp_path, "-m", "syncnorm", "--local-rank=0", "--fuse", "script.py", "--fuse")
    lines = [line for line in result.stderr.splitlines() if line.startswith(("syncnorm:", "wrap"))]
    assert "2 batch norms, and none is an nn.SyncBatchNorm" in lines[0], result.stderr
    wrapped = "wrapped ['--fuse', '--local-rank=0']"
    assert lines[1:] == [
        "syncnorm: 0 of 2 batch norms are synchronised, and 0 are fused",
        "syncnorm: not synchronised: '0', '2' (it is a plain batch norm: use --convert)",
        wrapped,
        wrapped,
        "syncnorm: 2 of 2 batch norms are synchronised, and 1 are fused",
        "syncnorm: not fused: '2' (no add or activation follows it in the captured block)",
    ]


CONSOLE_SCRIPT = f"""#!{sys.executable}
import subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
"""


def test_convert_reaches_the_workers_of_a_console_script(tmp_path, monkeypatch):
    (tool := tmp_path / "bin/trainer").parent.mkdir()
    tool.write_text(CONSOLE_SCRIPT), tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    script = SPAWNS.format(folder=tmp_path).replace("SyncBatchNorm", "BatchNorm1d")
    (tmp_path / "script.py").write_text(script)
    result = launch(tmp_path, "-m", "syncnorm", "--fuse", "--convert", "trainer", "script.py")
    assert result.stdout.count("2.0") == 2 and "syncnorm was not" not in result.stderr, (
        result.stderr
    )
    assert result.stderr.count("1 of 1 batch norms are synchronised") == 1

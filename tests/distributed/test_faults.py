"""Jobs that are killed and restarted end with the weights of an undisturbed one."""

import shutil
import sys

import pytest
import torch
import torchrun
from cluster import Cluster, wait_until
from oracle import assert_close
from torchrun import ROOT, SUPPORT, TESTS

TRAIN, FAULTY = ROOT / "examples/train.py", SUPPORT / "faulty_train.py"
TIMEOUT = 15


def options(path, steps=40):
    return "--dtype", "float64", "--steps", steps, "--save-every", 10, "--checkpoint", path


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The example's 40 steps in one process, with torch's own batch norm."""
    path = tmp_path_factory.mktemp("undisturbed") / "state.pt"
    script = "import syncnorm, train; syncnorm.convert_sync_batchnorm = lambda m: m; train.main()"
    command = [sys.executable, "-c", script, *options(path)]
    with torchrun.Process(command, torchrun.environment("cpu")) as job:
        job.succeed()
    return torch.load(path)


def assert_same_end(path, undisturbed):
    state = torch.load(path, map_location="cpu")
    assert state["step"] == 40 and list(state["model"]) == list(undisturbed["model"])
    for name, exact in undisturbed["model"].items():
        assert_close(state["model"][name], exact, name, tolerance=1e-9)


def faulty_cluster(fault, folder, device="cpu"):
    arguments = FAULTY, fault, folder / "marker", *options(folder / "state.pt")
    return Cluster(device, 1, *arguments, "--timeout", TIMEOUT, MAX_RESTARTS="3")


def test_rank_is_killed_in_mid_step(device, tmp_path, undisturbed):
    with faulty_cluster("die", tmp_path, device) as cluster:
        output = cluster.succeed()
    assert "resuming after step 20" in output
    assert_same_end(tmp_path / "state.pt", undisturbed)


@pytest.mark.slow
def test_others_fail_within_the_timeout_when_a_rank_freezes(device, tmp_path):
    arguments = FAULTY, "freeze", tmp_path / "marker", "--timeout", TIMEOUT
    with torchrun.start(device, 2, *arguments, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500") as job:
        wait_until((tmp_path / "marker").exists, "the fault")
        assert job.wait(3 * TIMEOUT) == 1  # The frozen rank would sleep for ten minutes.
        assert "timed out" in job.output.lower() or "operation timeout" in job.output


@pytest.mark.slow
def test_checkpoint_write_is_cut(tmp_path, undisturbed):
    with faulty_cluster("cut_write", tmp_path) as cluster:
        output = cluster.succeed()
    assert "resuming after step 20" in output
    assert_same_end(tmp_path / "state.pt", undisturbed)


@pytest.mark.slow
def test_whole_agent_is_killed_and_started_again(tmp_path, undisturbed):
    with faulty_cluster("freeze", tmp_path) as cluster:
        wait_until((tmp_path / "marker").exists, "the fault")
        cluster.kill_last_agent()
        cluster.start_agent()
        output = cluster.succeed()
    assert "resuming after step 20" in output
    assert_same_end(tmp_path / "state.pt", undisturbed)


@pytest.mark.parametrize("source", ["stored", pytest.param("fresh", marks=pytest.mark.slow)])
def test_checkpoint_from_four_ranks_resumes_on_two(source, tmp_path, undisturbed):
    path = tmp_path / "state.pt"
    if source == "stored":
        shutil.copy(TESTS / "stored/checkpoint-0.1.0.pt", path)
    else:
        torchrun.run("cpu", 4, TRAIN, *options(path, steps=20))
    assert "resuming after step 20" in torchrun.run("cpu", 2, TRAIN, *options(path))
    assert_same_end(path, undisturbed)

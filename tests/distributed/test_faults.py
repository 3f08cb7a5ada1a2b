"""Jobs that are killed and restarted end with the weights of an undisturbed one."""

import shutil
import sys

import pytest
import torchrun
from cluster import Cluster, wait_until
from torchrun import SUPPORT, TESTS
from undisturbed import FAULTY, TRAIN, assert_same_end, options

pytestmark = pytest.mark.xdist_group("restarts")

TIMEOUT = 15


def faulty_cluster(fault, folder, device="cpu"):
    arguments = FAULTY, fault, folder / "marker", *options(folder / "state.pt")
    return Cluster(device, 1, *arguments, "--timeout", TIMEOUT, MAX_RESTARTS="3")


def test_rank_is_killed_in_mid_step(device, tmp_path):
    with faulty_cluster("die", tmp_path, device) as cluster:
        output = cluster.succeed()
    assert "resuming after step 20" in output
    assert_same_end(tmp_path / "state.pt")


@pytest.mark.slow
def test_others_fail_within_the_timeout_when_a_rank_freezes(device, tmp_path):
    arguments = FAULTY, "freeze", tmp_path / "marker", "--timeout", TIMEOUT
    with torchrun.start(device, 2, *arguments, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500") as job:
        wait_until((tmp_path / "marker").exists, "the fault")
        assert job.wait(3 * TIMEOUT) == 1  # The frozen rank would sleep for ten minutes.
        assert "timed out" in job.output.lower() or "operation timeout" in job.output


@pytest.mark.parametrize("victim", ["training", "finished", "host of the store"])
def test_rank_that_dies_in_a_join_ends_the_others_within_the_timeout(victim):
    command = [sys.executable, SUPPORT / "dying_join.py", victim, torchrun.free_port()]
    with torchrun.Process(command, torchrun.environment("cpu")) as job:
        assert job.succeed().count("ended with an error in time") == 3


@pytest.mark.slow
def test_checkpoint_write_is_cut(tmp_path):
    with faulty_cluster("cut_write", tmp_path) as cluster:
        output = cluster.succeed()
    assert "resuming after step 20" in output
    assert_same_end(tmp_path / "state.pt")


@pytest.mark.parametrize("source", ["stored", pytest.param("fresh", marks=pytest.mark.slow)])
def test_checkpoint_from_four_ranks_resumes_on_two(source, tmp_path):
    path = tmp_path / "state.pt"
    if source == "stored":
        shutil.copy(TESTS / "stored/checkpoint-0.1.0.pt", path)
    else:
        torchrun.run("cpu", 4, TRAIN, *options(path, steps=20))
    assert "resuming after step 20" in torchrun.run("cpu", 2, TRAIN, *options(path))
    assert_same_end(path)


@pytest.mark.parametrize(("ranks", "steps"), [(2, 2000), (4, 300)])
@pytest.mark.slow
@pytest.mark.cuda
def test_restless_ranks_do_not_deadlock(ranks, steps):
    job = SUPPORT / "restless_job.py", steps, "delay", "free", "load", "skip"
    assert torchrun.run("cuda", ranks, *job).count("all ranks agree") == ranks

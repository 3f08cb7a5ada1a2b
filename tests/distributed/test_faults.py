"""Jobs that are killed and restarted end with the weights of an undisturbed one."""

import re
import shutil
import sys
from contextlib import ExitStack

import pytest
import torchrun
from cluster import Cluster, wait_until
from torchrun import SUPPORT, TESTS, Process
from undisturbed import FAULTY, TRAIN, assert_same_end, options

TIMEOUT = 15


def faulty_cluster(fault, folder, device="cpu"):
    arguments = FAULTY, fault, folder / "marker", *options(folder / "state.pt")
    return Cluster(device, 1, *arguments, "--timeout", TIMEOUT, MAX_RESTARTS="3")


@pytest.mark.xdist_group("restarts")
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


ENDING = SUPPORT / "ending_job.py"
ON_A_GPU = [
    pytest.param("cuda", fault, exchange, marks=pytest.mark.cuda)
    for fault in ("swap", "drop", "swap at the end", "swap in a graph")
    for exchange in ("nccl", "torch", "peer")
    if exchange == "nccl" or "graph" in fault
]


@pytest.mark.parametrize(
    ("device", "fault", "exchange"), [("cpu", "swap", ""), ("cpu", "drop", ""), *ON_A_GPU]
)
def test_mismatch_ends_the_job_while_warnings_are_ignored(device, fault, exchange):
    with torchrun.start(device, 2, ENDING, fault, SYNCNORM_EXCHANGE=exchange) as job:
        assert job.wait(90) == 1, job.output
        assert re.search("RankMismatchError: layer '(left|right)'", job.output), job.output


@pytest.mark.cuda
def test_layers_of_other_widths_end_the_job_through_peer_memory():
    with torchrun.start("cuda", 2, ENDING, "width", SYNCNORM_EXCHANGE="peer") as job:
        assert job.wait(90) == 1, job.output
        assert re.search("layer '(left|narrow)'.* another collective", job.output), job.output


@pytest.mark.parametrize("fails", ["0", "1"])
def test_group_that_one_rank_cannot_make_ends_all_soon(device, fails):
    """No launcher helps by killing ranks, and their timeout is 100 s."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(torchrun.free_port())}
    command = [torchrun.ROOT / "launch/share_gpu.sh", sys.executable, ENDING, "no group"]
    variables = torchrun.environment(device, FAILS=fails, **job)
    with ExitStack() as stack:
        ranks = [stack.enter_context(Process(command, variables | {"RANK": r})) for r in "01"]
        for each in ranks:
            assert each.wait(70) not in (0, None), each.output
            assert re.search(f"process group: on rank {fails}, .*alloc", each.output), each.output


def test_job_trains_on_after_a_death_at_the_first_layer(device):
    with torchrun.start(device, 2, ENDING, "restart", PET_MAX_RESTARTS="1") as job:
        assert job.succeed(90).count("trained") == 2


@pytest.mark.slow
@pytest.mark.xdist_group("restarts")
def test_checkpoint_write_is_cut(tmp_path):
    with faulty_cluster("cut_write", tmp_path) as cluster:
        output = cluster.succeed()
    assert "resuming after step 20" in output
    assert_same_end(tmp_path / "state.pt")


@pytest.mark.parametrize("source", ["stored", pytest.param("fresh", marks=pytest.mark.exhaustive)])
@pytest.mark.xdist_group("restarts")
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
    """A deadlock ends at the job's own timeout. Alone it takes 100 s, and beside others minutes."""
    arguments = SUPPORT / "restless_job.py", steps, "delay", "free", "load", "skip"
    with torchrun.start("cuda", ranks, *arguments) as job:
        assert job.succeed(1200).count("all ranks agree") == ranks

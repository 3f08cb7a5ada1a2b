"""launch/multi_node.sh on nodes that have their own addresses, and a link between them."""

import time

import pytest
import torchrun
from cluster import Cluster, wait_until
from network import Network
from undisturbed import FAULTY, TRAIN, assert_same_end, options

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("restarts")]

TIMEOUT = 8


@pytest.fixture
def network():
    with Network() as network:
        yield network


def freezing(network, folder, **variables):
    """Its second node stops in the middle of step 26, once."""
    arguments = FAULTY, "freeze", folder / "marker", *options(folder / "state.pt")
    return Cluster("cpu", 1, *arguments, "--timeout", TIMEOUT, network=network, **variables)


def test_late_rendezvous_node_and_a_slow_link(network, tmp_path):
    network.delay = 0.002
    cluster = Cluster("cpu", 1, TRAIN, *options(tmp_path / "state.pt"), network=network)
    try:
        cluster.start_agent(node=1)
        wait_until(lambda: network.packets, "the second node to call")
        cluster.start_agent(node=0)
        cluster.succeed()
    finally:
        cluster.close()
    assert network.packets > 40 * 9
    assert_same_end(tmp_path / "state.pt")


def test_link_is_cut(network, tmp_path):
    path = tmp_path / "state.pt"
    arguments = TRAIN, *options(path, steps=10**6), "--timeout", TIMEOUT
    # A forked rank leaves its error for its agent to print, which would need the link.
    with Cluster("cpu", 1, *arguments, network=network, is_fresh=True) as cluster:
        wait_until(path.exists, "the first checkpoint")
        network.is_cut, start = True, time.monotonic()
        wait_until(
            lambda: all("Timed out" in each.output for each in cluster.agents), "both errors"
        )
        assert time.monotonic() - start < 3 * TIMEOUT
        assert cluster.agents[0].wait(60) == 1


def test_node_dies_and_comes_back(network, tmp_path):
    with freezing(network, tmp_path, MAX_RESTARTS="3") as cluster:
        wait_until((tmp_path / "marker").exists, "the fault")
        cluster.agents.pop().kill()
        cluster.start_agent(node=1)
        assert "resuming after step 20" in cluster.succeed()
    assert_same_end(tmp_path / "state.pt")


def test_loss_of_the_rendezvous_node_ends_the_job_and_a_new_start_resumes(network, tmp_path):
    with freezing(network, tmp_path, MAX_RESTARTS="3") as cluster:
        wait_until((tmp_path / "marker").exists, "the fault")
        cluster.agents[0].kill()
        assert cluster.agents[1].wait(120) == 1
    with freezing(network, tmp_path) as cluster:  # As Slurm does with a job that it has requeued.
        assert "resuming after step 20" in cluster.succeed()
    assert_same_end(tmp_path / "state.pt")
    assert "#SBATCH --requeue" in (torchrun.ROOT / "launch/slurm.sh").read_text()

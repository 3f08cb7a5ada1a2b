"""Training on two torchrun agents converges as one process with the whole batch does."""

import functools
import json
import os
import statistics
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster
from torchrun import ROOT, Process, environment

pytestmark = pytest.mark.xdist_group("convergence")


@functools.cache
def comparison(device):
    """On a GPU the ranks take turns, so there each agent has one rank, and there is one seed."""
    ranks, options = (1, ["--dtype", "bfloat16", "--seeds", 1]) if device == "cuda" else (2, [])
    with tempfile.TemporaryDirectory() as folder:
        results, plot = Path(folder, "results.json"), Path(folder, "curves.png")
        script = ROOT / "examples/convergence.py"
        with Cluster(device, ranks, script, "--json", results, "--plot", plot, *options) as cluster:
            cluster.succeed()
        assert plot.read_bytes().startswith(b"\x89PNG")
        found = json.loads(results.read_text())
    assert (found["ranks"], found["backend"]) == ((2, "nccl") if device == "cuda" else (4, "gloo"))
    return found


def test_float64_follows_one_process(device):
    results = comparison(device)
    assert len(results["losses"]["syncnorm"]) >= 50
    assert max(results["gaps"]["syncnorm"].values()) < 1e-6


def test_unsynchronised_batch_norm_does_not(device):
    assert min(comparison(device)["gaps"]["unsynchronised"].values()) > 1e-2


def test_accuracy_is_within_the_spread_of_seeds(device):
    accuracy = comparison(device)["accuracy"]
    reference = accuracy["one process"]
    assert min(reference) > 0.95
    spread = max(reference) - min(reference)
    for ours in accuracy["syncnorm"]:
        assert abs(ours - statistics.mean(reference)) <= spread


SCONTROL = """#!/bin/sh
[ "$*" = "show hostnames nodes[1-2]" ] && printf '127.0.0.1\\nsecond\\n'
"""
SRUN = """#!/bin/sh
[ "$1 $2" = "--cpus-per-task 1" ] || exit 1
shift 2
"$@" & first=$!
"$@" && wait $first
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_slurm_recipe_with_stand_ins_for_slurms_commands(tmp_path):
    for name, text in (("scontrol", SCONTROL), ("srun", SRUN)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    variables = environment("cpu", RANKS_PER_NODE="1", SLURM_JOB_NODELIST="nodes[1-2]")
    variables["PATH"] = f"{tmp_path}{os.pathsep}{variables['PATH']}"
    variables |= {"SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "1"}
    variables["SLURM_JOB_ID"] = str(os.getpid())
    command = ["launch/slurm.sh", "examples/train.py", "--steps", 5]
    with Process(command, variables) as job:
        assert "(2 gloo rank(s))" in job.succeed()

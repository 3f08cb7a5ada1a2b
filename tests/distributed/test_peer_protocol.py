"""The protocol of the peer exchange: by a model checker, and by ranks that really run together."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peer_ranks import connected_ports
from torchrun import SUPPORT, Process, environment


@pytest.mark.skipif(not shutil.which("spin"), reason="needs spin, the model checker")
@pytest.mark.parametrize(
    ("planted", "finding"),
    [
        ([], "errors: 0"),
        (["-DBUFFERS=1"], "invalid end state"),
        (["-DWIPES=0"], "assertion violated"),
    ],
    ids=["as built", "one buffer", "no wipe at the wrap"],
)
def test_model_checker_finds_planted_faults_and_no_other(tmp_path, planted, finding):
    shutil.copy(Path(__file__).with_name("peer.pml"), tmp_path)
    command = ["spin", *planted, "-search", "-O2", "-DSAFETY", "-m200000", "peer.pml"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert ("pan:1: " * bool(planted) + finding) in output, output
    assert planted or not ("too small" in output or "not completed" in output), output


@pytest.mark.cuda
@pytest.mark.parametrize("exchanges", [5000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_eight_ranks_as_streams_beside_other_work(exchanges):
    variables = environment("cuda", CUDA_DEVICE_MAX_CONNECTIONS="32")
    with Process([sys.executable, SUPPORT / "peer_ranks.py", exchanges], variables) as job:
        assert f"{exchanges} exchanges of 8 ranks were right" in job.succeed(900)


@pytest.mark.cuda
def test_kernel_gives_up_on_a_missing_rank_and_leaves_no_sums():
    port, _ = connected_ports(2)
    port.status.limit = 2 * 10**8
    for _ in range(2):
        sums = torch.ones(1001, dtype=torch.float64, device="cuda")
        port.all_reduce(sums, 1, 0)
        assert sums.isnan().all() and (port.status.fault, port.status.rank) == (2, 1)


@pytest.mark.cuda
def test_two_exchanges_at_once_are_a_fault():
    port, _ = connected_ports(2)
    buffers, streams = torch.ones(2, 1024, dtype=torch.float64, device="cuda"), []
    torch.cuda.synchronize()
    for sums, priority in zip(buffers, (0, -1), strict=True):
        streams.append(torch.cuda.Stream(priority=priority))
        port._stream = streams[-1].cuda_stream  # As for a graph's replay, nothing orders the two.
        with torch.cuda.stream(streams[-1]):
            port.all_reduce(sums, 1, 0)
    torch.cuda.synchronize()
    assert buffers.isnan().all() and port.status.fault == 3

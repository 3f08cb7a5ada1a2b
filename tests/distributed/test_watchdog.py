"""A stalled exchange ends the process and names the layer. No launcher helps by killing ranks."""

import re
import signal
import sys
import time
from contextlib import ExitStack

import pytest
from cluster import wait_until
from stalling_job import TIMEOUT
from torchrun import ROOT, SUPPORT, Process, environment, free_port


def start_ranks(stack, exchange, *arguments, stalls="1", **extra):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [
        ROOT / "launch/share_gpu.sh",
        sys.executable,
        SUPPORT / "stalling_job.py",
        *arguments,
    ]
    variables = environment("cuda", SYNCNORM_EXCHANGE=exchange, STALLS=stalls, **job, **extra)
    return [stack.enter_context(Process(command, variables | {"RANK": rank})) for rank in "01"]


STALLS = [
    (f, m, e)
    for f in ("kill", "freeze", "skip")
    for m in ("eager", "graph")
    for e in ("nccl", "peer")
]


@pytest.mark.cuda
@pytest.mark.parametrize(("fault", "mode", "exchange"), [*STALLS, ("freeze", "eager", "torch")])
def test_stall_ends_the_job_with_the_layer_named(fault, mode, exchange):
    with ExitStack() as stack:
        waiting, _ = start_ranks(stack, exchange, fault, mode)
        status, ended, output = waiting.wait(200), time.time(), waiting.output
    assert status == -signal.SIGABRT and "went on" not in output, output
    assert f"layer '{'head' if fault == 'skip' else 'stem'}', forward, 8 channels" in output, output
    assert "The usual causes" in output and ("from rank 1." in output) == (exchange == "peer")
    took = ended - float(re.search(r"started (\S+)", output)[1])
    if fault == "kill" and exchange == "nccl":  # The sockets have closed.
        assert "as NCCL reports" in output and took < TIMEOUT, output
    else:
        assert TIMEOUT - 1 < took < TIMEOUT + 10


@pytest.mark.cuda
def test_stall_under_blocking_wait_names_its_layer():
    variables = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    with ExitStack() as stack:
        waiting, _ = start_ranks(stack, "nccl", "freeze", "eager", **variables)
        assert waiting.wait(200) == -signal.SIGABRT, waiting.output
        assert "layer 'stem', forward, 8 channels has timed out" in waiting.output


@pytest.mark.cuda
def test_stall_in_ddps_broadcast_names_the_first_layer():
    with ExitStack() as stack:
        waiting, _ = start_ranks(stack, "nccl", "freeze", "ddp", stalls="0")[::-1]
        assert waiting.wait(200) == -signal.SIGABRT, waiting.output
        assert "layer 'stem', in DDP's broadcast" in waiting.output and "join()" in waiting.output


@pytest.mark.cuda
@pytest.mark.parametrize("handling", ["0", "2"])
def test_process_is_kept_where_torch_would_keep_it(handling):
    with ExitStack() as stack:
        waiting, _ = start_ranks(
            stack, "nccl", "freeze", "eager", TORCH_NCCL_ASYNC_ERROR_HANDLING=handling
        )
        wait_until(lambda: "The usual causes" in waiting.output, "the message", 200)
        assert f"HANDLING is {handling}" in waiting.output
        if handling == "0":
            assert waiting.wait(5) is None
        else:  # The communicator is aborted, and the next call raises.
            wait_until(lambda: "caught" in waiting.output, "the error", 30)


@pytest.mark.cuda
def test_timeout_that_is_extended_for_a_while():
    with ExitStack() as stack:
        assert all("went on" in r.succeed() for r in start_ranks(stack, "nccl", "late", "eager"))


@pytest.mark.cuda
def test_long_pause_and_forked_loader_are_no_alarm():
    with ExitStack() as stack:
        assert all(
            "went on" in rank.succeed() for rank in start_ranks(stack, "nccl", "pause", "eager")
        )


TICKETS_BY_HAND = """
import ctypes, time, torch, torch.distributed as dist, syncnorm
from syncnorm._distributed import binding, exchange, job, watchdog

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
job.Job.timeout = lambda self: 1.5
model = torch.nn.Sequential(torch.nn.Sequential(*(syncnorm.SyncBatchNorm(4) for _ in range(2))))
job, slot = job.job_of(dist.group.WORLD), watchdog.Slot()
watched = exchange.Exchange(job, dist.group.WORLD, -1)
watched.slots = {0: ctypes.addressof(slot)}
job.watchdog.watch(watched)

def write(direction):
    ticket = watchdog.Slot(binding.identify(None, model[0][1].weight), 4, direction, 0)
    ctypes.memmove(ctypes.addressof(slot), ctypes.addressof(ticket), 16)

for _ in range(25):  # Each look finds the same layer, but in another step.
    write(2), time.sleep(0.1)
write(0), time.sleep(2.5)
print("no alarm so far")
write(2), time.sleep(30)
"""


def test_only_a_ticket_that_stays_open_is_an_alarm():
    with Process([sys.executable, "-c", TICKETS_BY_HAND], environment("cpu")) as job:
        assert job.wait() == -signal.SIGABRT
        assert re.search("no alarm so far\n.*layer '0.1', backward, 4 channels", job.output)


@pytest.mark.parametrize("variable", ["SYNCNORM_EXCHANGE", "SYNCNORM_GROUP"])
def test_misspelt_value_is_an_error(variable):
    variables = environment("cpu", **{variable: "0"})
    with Process([sys.executable, "-c", "import syncnorm"], variables) as job:
        assert job.wait() == 1 and f"{variable} must be one of" in job.output

"""A stalled exchange ends the process and names the layer. No launcher helps by killing ranks."""

import re
import signal
import sys
import time
from contextlib import ExitStack

import pytest
from stalling_job import TIMEOUT
from torchrun import ROOT, SUPPORT, Process, environment, free_port


def start_ranks(stack, exchange, *arguments):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [
        ROOT / "launch/share_gpu.sh",
        sys.executable,
        SUPPORT / "stalling_job.py",
        *arguments,
    ]
    variables = environment("cuda", SYNCNORM_EXCHANGE=exchange, **job)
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
    assert TIMEOUT - 1 < ended - float(re.search(r"started (\S+)", output)[1]) < TIMEOUT + 10


@pytest.mark.cuda
def test_long_pause_and_forked_loader_are_no_alarm():
    with ExitStack() as stack:
        assert all(
            "went on" in rank.succeed() for rank in start_ranks(stack, "nccl", "pause", "eager")
        )


TICKETS_BY_HAND = """
import ctypes, time, torch, torch.distributed as dist, syncnorm
from syncnorm._exchange import watchdog

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
watchdog.timeout_of = lambda group: 1.5
model = torch.nn.Sequential(torch.nn.Sequential(*(syncnorm.SyncBatchNorm(4) for _ in range(2))))
watch, slot = watchdog.Watch(dist.group.WORLD), watchdog.Slot()
watch.slots[0] = ctypes.addressof(slot)

def write(direction):
    ticket = watchdog.Slot(model[0][1].weight.data_ptr(), 4, direction, 0)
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


def test_misspelt_exchange_is_an_error():
    variables = environment("cpu", SYNCNORM_EXCHANGE="pier")
    with Process([sys.executable, "-c", "import syncnorm"], variables) as job:
        assert job.wait() == 1 and "SYNCNORM_EXCHANGE must be one of" in job.output

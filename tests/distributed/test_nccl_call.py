"""The direct call's handling of the communicator and of NCCL's results, against stand-ins."""

import ctypes
import enum
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from syncnorm._distributed import nccl
from syncnorm._distributed.errors import UnavailableError
from syncnorm._torch import cuda, distributed

ErrorType = enum.Enum("ErrorType", "SUCCESS COMM_ERROR")


class ProcessGroupNCCL2:
    pointer, error = 99, ErrorType.SUCCESS

    def _comm_ptr(self):
        return self.pointer

    def size(self):
        return 2

    def get_error(self):
        return self.error


@pytest.fixture
def job(monkeypatch):
    job = SimpleNamespace(backend=ProcessGroupNCCL2(), calls=[], result=0, states=[])

    def all_reduce(*arguments):
        job.calls.append(arguments[5])
        return job.result

    def get_state(_, state):
        state._obj.value = job.states.pop(0)
        return 0

    library = SimpleNamespace(
        ncclAllReduce=ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 7)(all_reduce),
        ncclCommGetAsyncError=get_state,
        ncclGetErrorString=lambda state: b"error %d" % state.value,
    )
    monkeypatch.setattr(nccl, "_library", lambda: library)
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: job.calls.append("torch"))
    monkeypatch.setitem(vars(cuda), "current_stream", lambda _: 0)
    monkeypatch.setattr(nccl.mismatch, "addresses", lambda _: {"mismatch": 8})
    for module in (nccl, distributed):
        monkeypatch.setattr(module, "nccl_backend", lambda _: job.backend)
    job.group = job.backend
    job.exchange = exchange = nccl.NcclExchange(job, job.backend, 0)
    job.step = lambda: exchange.all_reduce(torch.zeros(3, dtype=torch.float64), 1, 0)
    job.step(), job.step()
    return job


@pytest.mark.parametrize("end", [{"error": ErrorType.COMM_ERROR}, {"pointer": 0}], ids=str)
def test_first_call_is_torchs_and_none_follows_the_groups_end(job, end):
    vars(job.backend).update(end)
    with pytest.raises(dist.DistBackendError, match="aborted or destroyed"):
        job.step()
    assert job.calls == ["torch", 99]
    with pytest.raises(dist.DistBackendError, match="aborted or destroyed"):
        job.exchange.direct[1]()


def test_call_in_progress_is_waited_for_and_a_failure_is_raised(job):
    job.result, job.states = 7, [7, 7, 0, 7, 2]
    job.step()
    assert job.states == [7, 2]
    with pytest.raises(dist.DistBackendError, match="error 2"):
        job.step()


def test_torch_without_access_to_the_communicator(job, monkeypatch):
    monkeypatch.setattr(ProcessGroupNCCL2, "_comm_ptr", lambda self, new_argument: 99)
    with pytest.raises(UnavailableError, match="no access"):
        nccl.NcclExchange(job, job.backend, 0)


def test_busy_communicator_is_not_asked_of_torch(job, monkeypatch):
    """That would wait with the GIL, and so keep the watchdog out."""
    monkeypatch.setattr(job.exchange, "_communicator", pytest.fail)
    job.states = [7, 0, 7, 6]
    job.exchange.finish(7)
    assert [job.exchange.look(True)[0] for _ in range(2)] == ["", "as NCCL reports: error 6"]


def test_blocking_wait_leaves_the_calls_direct(job, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    assert nccl.NcclExchange(job, job.backend, 0).name == "nccl"

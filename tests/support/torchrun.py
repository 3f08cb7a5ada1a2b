"""Starts real torchrun jobs, and runs a module of cases in one launch.

A case is a function `case_*(job)` in tests/distributed/cases or tests/stacks. Every rank runs it.
"""

import ast
import functools
import gc
import multiprocessing
import os
import random
import re
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

SUPPORT = Path(__file__).resolve().parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# Forked ranks have the same addresses and string hashes, and skip Python's exit. These cases must
# not get by on that.
FRESH = {"mismatch"}
IMPORT_AHEAD = "torch._dynamo pytest sklearn.datasets"


def code_blocks(language, page, start=""):
    text = page.read_text()
    return re.findall(f"```{language}\n(.*?)```", text[text.index(start) :], re.DOTALL)


def environment(device, **extra):
    paths = [ROOT, SUPPORT, ROOT / "examples", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    variables = {"PYTHONPATH": os.pathsep.join(str(p) for p in paths if p), "OMP_NUM_THREADS": "1"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # torch's store looks up the name of each client, and serves nobody meanwhile. By default, a
    # lost DNS packet would stall it for 5 s, which is all of some tests' timeout.
    variables["RES_OPTIONS"] = "timeout:1"
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"} | variables | extra


def free_port():
    """Below the ports that the system hands out, as NCCL's sockets of another test could take one
    of those while the job starts."""
    for port in random.SystemRandom().sample(range(20_000, 29_000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port
    raise OSError("no port is free")


def worker_command(device, arguments, is_fresh=False):
    """torchrun's last arguments, and the variables that go with them.

    On CUDA the ranks may share a GPU. On the CPU, imports take most of a short job's time, so
    torchrun makes them once and forks the ranks of a script. `is_fresh` gives each its own Python.
    """
    if device == "cpu" and isinstance(arguments[0], Path) and not is_fresh:
        return ["--start-method", "fork", "--run-path", *arguments], {"IMPORT_AHEAD": IMPORT_AHEAD}
    share = [ROOT / "launch/share_gpu.sh"] if device == "cuda" else []
    return ["--no-python", *share, sys.executable, *arguments], {}


class Process:
    """A command and all its descendants, which end when the `with` block does."""

    def __init__(self, command, variables, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._popen = subprocess.Popen(
            list(map(str, command)), env=variables, cwd=cwd, stdout=self._log, stderr=self._log
        )
        self.pid = self._popen.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def kill(self):
        if self.wait(0) is None:
            parent = psutil.Process(self.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.wait()

    def wait(self, timeout=300):
        """The exit status, or None after a timeout."""
        with suppress(subprocess.TimeoutExpired):
            return self._popen.wait(timeout)

    def succeed(self, timeout=300):
        status = self.wait(timeout)
        assert status == 0, f"exit status {status}:\n{self.output[-6000:]}"
        return self.output


def _be_torchrun(arguments, variables, cwd, log):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear(), os.environ.update(variables), os.chdir(cwd)
    sys.path[:0], sys.argv[1:] = variables["PYTHONPATH"].split(os.pathsep), arguments
    sys.stdout.reconfigure(write_through=True), sys.stderr.reconfigure(write_through=True)
    gc.set_threshold(500_000)
    gc.freeze()  # As in sitecustomize.py.
    runpy.run_module("torch.distributed.run", run_name="__main__")


class ForkedTorchrun(Process):
    """For the CPU. It is forked from a server that has made the imports, once for all tests."""

    def __init__(self, arguments, variables, cwd):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        server = multiprocessing.get_context("forkserver")
        more = "torch.distributed.launcher", "torch._inductor.compile_fx"
        server.set_forkserver_preload([*IMPORT_AHEAD.split(), *more])
        call = [*map(str, arguments)], variables, cwd, self._log.name
        self._child = server.Process(target=_be_torchrun, args=call)
        # After `set_num_threads` and a fork, autograd's threads race to rebuild torch's pool.
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            self._child.start()
        self.pid = self._child.pid

    def wait(self, timeout=300):
        self._child.join(timeout)
        return self._child.exitcode


def start(device, ranks, *arguments, cwd=ROOT, is_fresh=False, **variables):
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    worker, more = worker_command(device, arguments, is_fresh)
    command = *address, "--nproc-per-node", ranks, *worker
    if device == "cpu" and not torch.cuda.is_available():
        return ForkedTorchrun(command, environment(device, **variables), cwd)
    program = sys.executable, "-m", "torch.distributed.run"
    return Process([*program, *command], environment(device, **variables, **more), cwd)


def run(device, ranks, *arguments, **options):
    with start(device, ranks, *arguments, **options) as job:
        return job.succeed()


def cases(path):
    """The names of a module's cases, read without importing it."""
    tree = ast.parse((TESTS / path).read_text())
    return [
        n.name for n in tree.body if isinstance(n, ast.FunctionDef) and n.name.startswith("case_")
    ]


@functools.cache
def _launch(path, device, ranks, exchange):
    """Each case's reports by rank. After a case that ends the job, the rest get a new one."""
    remaining, results = cases(path), {}
    while remaining:
        with tempfile.TemporaryDirectory() as folder:
            arguments = SUPPORT / "worker.py", TESTS / path, folder, *remaining
            options = {"is_fresh": Path(path).stem in FRESH, "SYNCNORM_EXCHANGE": exchange}
            with start(device, ranks, *arguments, **options) as job:
                status = job.wait(500)
                ending = f"no result: torchrun ended with status {status}\n{job.output[-3000:]}"
            while remaining:
                name = remaining.pop(0)
                files = [Path(folder, f"{name}.{rank}") for rank in range(ranks)]
                results[name] = [file.read_text() if file.exists() else ending for file in files]
                if not Path(folder, f"{name}.done").exists():
                    break
            else:
                if status != 0:  # The job did not end well after its last case.
                    results[name].append(ending)
            if not Path(folder, "started").exists():
                results |= dict.fromkeys(remaining, [ending] * ranks)
                break
    return results


def check_case(path, name, device, ranks, exchange="nccl"):
    reports = _launch(path, device, ranks, exchange)[name]
    if all(report.startswith("skip: ") for report in reports):
        pytest.skip(reports[0].removeprefix("skip: "))
    failures = [f"--- {name}, rank {rank}:\n{r}" for rank, r in enumerate(reports) if r != "ok"]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)

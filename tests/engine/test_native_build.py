"""However the build of the C++ interpreter fails, training goes on, and one line says why."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from torchrun import environment

from syncnorm._engine.native import compile, loader


@pytest.fixture(scope="module")
def built():
    """The real binary, which the stand-ins for the compiler hand out."""
    process = loader.Loader()
    assert process.load(may_build=True), process.obstacle
    return loader.path()


@pytest.fixture
def compiler(built, tmp_path, monkeypatch):
    """Sets the shell commands of a compiler whose output is "$out". Gives a count of its runs."""
    monkeypatch.setenv("SYNCNORM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SYNCNORM_NATIVE", "auto")
    monkeypatch.setenv("CXX", str(script := tmp_path / "cxx"))
    (runs := tmp_path / "runs").touch()

    def write(commands=""):
        start = f"#!/bin/sh\necho $$ >> {runs}\nfor out; do :; done\n"
        script.write_text(f'{start}{commands}\ncp {built} "$out"\n')
        script.chmod(0o755)
        return lambda: runs.read_text().split()

    return write


def wait_for_builds():
    for thread in threading.enumerate():
        if thread.name == loader.__name__:
            thread.join()


def test_no_call_waits_and_ranks_that_start_together_build_once(compiler, tmp_path):
    runs = compiler(f"while [ ! -e {tmp_path}/go ]; do sleep 0.05; done")
    ranks = [loader.Loader() for _ in range(4)]
    assert [rank.get() for rank in ranks] == [None] * 4
    (tmp_path / "go").touch()
    wait_for_builds()
    assert all(rank.get().Program for rank in ranks) and len(runs()) == 1
    assert loader.Loader().get().Program and len(runs()) == 1


FAULTS = {
    "old compiler": ("echo \"cxx: error: unrecognized option '-std=c++20'\" >&2; exit 1", "c++20"),
    "killed compiler": ("kill -9 $$", "status -9"),
    "killed build": ("kill -9 $PPID; exit", "status -9"),
    "binary for another system": ('echo nonsense > "$out"; exit', "cannot be loaded"),
    "no compiler": ("", "install g++"),
    "cache that cannot be written": ("", "Not a directory"),
    "flags that do not parse": ("", "No closing quotation"),
    "full cache": ("", "File too large"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_gives_one_line_and_python_runs_on(compiler, fault, monkeypatch, tmp_path):
    commands, reason = FAULTS[fault]
    compiler(commands)
    if fault == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    if fault == "flags that do not parse":
        monkeypatch.setenv("SYNCNORM_CXXFLAGS", "'")
    if fault == "cache that cannot be written":
        monkeypatch.setenv("SYNCNORM_CACHE_DIR", str(tmp_path / "runs/cache"))
    if fault == "full cache":  # The compiler's own file is written before the limit holds.
        limit = "import os, psutil, sys; psutil.Process(int(sys.argv[1])).rlimit(1, (9, 9))"
        compiler(f'{sys.executable} -c "{limit}" $PPID')
    process, lines, handler = loader.Loader(), [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("syncnorm"), "handlers", [handler])
    process.get(), wait_for_builds()
    assert process.get() is None and len(lines) == 1 and "\n" not in lines[0]
    assert reason in lines[0] and not [*tmp_path.glob("cache/*.draft")]

    monkeypatch.setenv("SYNCNORM_NATIVE", " 1")
    with pytest.raises(RuntimeError, match=r"SYNCNORM_NATIVE is 1.*python -m syncnorm\.build"):
        loader.Loader().get()


def test_killed_build_does_not_hold_up_the_next(compiler):
    runs = compiler("sleep 60")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(loader.Loader().load, True)
        while not runs():
            time.sleep(0.05)
        os.killpg(psutil.Process(int(runs()[0])).ppid(), signal.SIGKILL)
        assert not first.result()
    compiler()
    assert loader.Loader().load(True)


def test_damaged_binary_is_built_again_and_another_torch_has_its_own(compiler, monkeypatch):
    runs, target = compiler(), loader.path()
    target.parent.mkdir()
    target.write_bytes(b"\x7fELF" + bytes(99))
    assert loader.Loader().load(True) and compile.is_whole(target) and len(runs()) == 1
    monkeypatch.setattr("torch.version.git_version", "another")
    assert loader.path() != target


def test_each_compiler_has_its_own_binary_and_a_machine_without_one_takes_it(compiler, monkeypatch):
    runs = compiler('echo "for another libstdc++" > "$out"; exit')
    assert not loader.Loader().load(True)
    compiler()
    assert loader.Loader().load(True) and len(runs()) == 2
    own, read = loader.path(), Path.read_text
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", lambda file: read(file).replace("stdc++.so", "stdc++.9"))
        assert loader.path() != own
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert loader.path() == own and loader.Loader().load(False)


def test_lock_that_cannot_be_opened_only_costs_time(compiler):
    compiler()
    loader.path().with_suffix(".lock").mkdir(parents=True)
    assert loader.Loader().load(True)


def test_zero_starts_no_compiler(compiler, monkeypatch):
    runs = compiler()
    monkeypatch.setenv("SYNCNORM_NATIVE", "0")
    assert loader.Loader().get() is None
    wait_for_builds()
    assert not runs()


def test_build_and_check_commands(compiler):
    def run(module, **variables):
        command, variables = [sys.executable, "-m", module], environment("cpu", **variables)
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    compiler()
    assert "install g++" in run("syncnorm.build", CXX="no-such-compiler").stderr
    assert "interpreter: Python" in run("syncnorm.check").stdout
    assert str(loader.path()) in run("syncnorm.build").stdout
    assert "interpreter: C++" in run("syncnorm.check").stdout

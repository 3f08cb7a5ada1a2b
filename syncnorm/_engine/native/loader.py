"""Builds and loads the C++ interpreter, and decides by `SYNCNORM_NATIVE` whether it runs."""

import hashlib
import importlib.util
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ... import _settings

_HERE = Path(__file__).resolve().parent
_TORCH = Path(torch.__file__).resolve().parent
SOURCE = _HERE / "interpreter.cpp"


def flags() -> list[str]:
    """Those that a linter needs too."""
    headers = _TORCH / "include", _TORCH / "include/torch/csrc/api/include"
    return [
        "-std=c++20" if torch.__version__ >= "2.12.0.dev" else "-std=c++17",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in (*headers, sysconfig.get_path("include"))),
    ]


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("SYNCNORM_CXXFLAGS", ""))


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def path() -> Path:
    """Machines may share the folder, so the name holds all that the binary depends on. One without
    a compiler takes the latest that any has built for it, as in a container's first stage."""
    sources = [file.read_bytes() for file in (SOURCE, SOURCE.with_suffix(".h"))]
    libraries = sorted((f.name, f.stat().st_size) for f in _TORCH.glob("lib/libtorch_[pc][yp]*"))
    of_torch = str(torch.__version__), torch.version.git_version, libraries
    machine = sysconfig.get_config_var("SOABI"), platform.machine(), platform.libc_ver()
    family = f"interpreter-{_digest(sources, of_torch, machine, _extra_flags())}"
    if (program := shutil.which(_compiler()[0])) is None:
        built = _settings.cache_folder().glob(f"{family}-*.so")
        return max(built, key=os.path.getmtime, default=_settings.cache_folder() / f"{family}.so")
    runtime = sorted({*re.findall(r"libstdc\+\+\S*", Path("/proc/self/maps").read_text())})
    tools = os.path.realpath(program), os.path.getsize(program), _compiler()[1:], runtime
    return _settings.cache_folder() / f"{family}-{_digest(tools)}.so"


def _command() -> list[str]:
    if shutil.which((compiler := _compiler())[0]) is None:
        raise RuntimeError(f"there is no C++ compiler {compiler[0]!r}: install g++, or set CXX")
    libraries = (f"-l{name}" for name in ("c10", "torch_cpu", "torch_python"))
    options = "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-shared", *_extra_flags()
    return [*compiler, *flags(), *options, str(SOURCE), f"-L{_TORCH / 'lib'}", *libraries]


def _build(target: Path) -> None:
    """Waits for the build, which goes on if this process ends first."""
    script = [sys.executable, "-I", "-S", str(_HERE / "compile.py"), str(target)]
    ended = subprocess.run(
        [*script, *_command()],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    if ended.returncode:
        lines = ended.stderr.splitlines() or [f"the build ended with status {ended.returncode}"]
        raise RuntimeError(lines[-1])


def _load(target: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("syncnorm_interpreter", target)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise RuntimeError(f"its binary cannot be loaded ({error}): delete {target}") from error
    return module


CURE = (
    "It needs g++ 11 or later or a like compiler, Python's headers, and a writable "
    "SYNCNORM_CACHE_DIR. `python -m syncnorm.build` tries again, and SYNCNORM_NATIVE=0 does without"
)


class Loader:
    def __init__(self) -> None:
        self.mode = _settings.one_of("SYNCNORM_NATIVE", ("auto", "1", "0"))
        self.module: Any = None
        self.obstacle = "SYNCNORM_NATIVE is 0" if self.mode == "0" else ""
        self.has_started, self._lock = self.mode == "0", threading.Lock()

    def get(self) -> Any:
        """The C++ interpreter, or None while Python's must do."""
        if not self.has_started:
            with self._lock:
                if not self.has_started:
                    self._start()
                    self.has_started = True
        return self.module

    def _start(self) -> None:
        if self.mode == "1":
            self.load(may_build=True)
            if self.module is None:
                problem = "SYNCNORM_NATIVE is 1, but there is no C++ interpreter"
                raise RuntimeError(f"{problem}: {self.obstacle}. {CURE}")
        elif not self.load(may_build=False):
            threading.Thread(target=self._build_meanwhile, name=__name__, daemon=True).start()

    def _build_meanwhile(self) -> None:
        if not self.load(may_build=True):
            logging.getLogger("syncnorm").warning(
                "syncnorm runs on its Python interpreter, which is slower than the C++ one: %s. %s",
                self.obstacle,
                CURE,
            )

    def load(self, may_build: bool) -> bool:
        """If it fails, `obstacle` says why."""
        try:
            from . import compile  # It needs POSIX.

            target = path()
            if not compile.is_whole(target):
                if not may_build:
                    raise RuntimeError("it has not been built yet")
                _build(target)
            self.module, self.obstacle = _load(target), ""
        except (RuntimeError, OSError, ImportError, ValueError) as error:
            self.obstacle = str(error)
        return self.module is not None


process = Loader()  # A library is loaded for a whole process.

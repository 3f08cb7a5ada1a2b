"""Where the interpreter's binary is kept, how it is built, and how it is loaded."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from .._settings import cache_folder

_HERE = Path(__file__).resolve().parent
_TORCH = Path(torch.__file__).resolve().parent
SOURCE = _HERE / "interpreter.cpp"


class BuildError(RuntimeError):
    """Why the C++ interpreter cannot be had, in one line."""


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


def path() -> Path:
    """Machines may share the folder, so the name holds all that the binary depends on."""
    sources = [file.read_bytes() for file in (SOURCE, SOURCE.with_suffix(".h"))]
    libraries = sorted((f.name, f.stat().st_size) for f in _TORCH.glob("lib/libtorch_[pc][yp]*"))
    of_torch = str(torch.__version__), torch.version.git_version, libraries
    machine = sysconfig.get_config_var("SOABI"), platform.machine(), os.uname().sysname
    key = repr((sources, of_torch, machine, platform.libc_ver(), _extra_flags()))
    return cache_folder() / f"interpreter-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"


def _command() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"there is no C++ compiler {compiler[0]!r}: install g++, or set CXX")
    libraries = (f"-l{name}" for name in ("c10", "torch_cpu", "torch_python"))
    options = "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-shared", *_extra_flags()
    return [*compiler, *flags(), *options, str(SOURCE), f"-L{_TORCH / 'lib'}", *libraries]


def build(target: Path) -> None:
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
        raise BuildError(lines[-1])


def load(target: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("syncnorm_interpreter", target)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"its binary cannot be loaded ({error}): delete {target}") from error
    return module

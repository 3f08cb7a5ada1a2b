"""The parts of CuPy that are used, imported at their first use, and the calls that it lacks."""

import ctypes
import functools
import warnings
from importlib import metadata
from typing import Any

import torch


def cure() -> str:
    """CuPy 14 needs numpy 2, which pip would install over a numpy 1."""
    wanted = f"cupy-cuda{(torch.version.cuda or '13').split('.')[0]}x"
    installed = {
        each.name.replace("_", "-").lower(): each.version for each in metadata.distributions()
    }
    others = sorted(name for name in installed if name.startswith("cupy") and name != wanted)
    limit = 14 if installed.get("numpy", "2").startswith("1.") else 15
    command = f"pip install '{wanted}>=13.6,<{limit}' cuda-pathfinder"
    if not others:
        return command
    # They share their files, so removing one breaks the rest.
    return f"pip uninstall -y {' '.join(others + [wanted] * (wanted in installed))} && {command}"


@functools.cache
def load() -> dict[str, Any]:
    if torch.version.hip is not None:
        raise RuntimeError("syncnorm does not support ROCm: its kernels need an NVIDIA GPU")
    try:
        from cuda import pathfinder
        from cupy.cuda import driver, nvrtc, runtime

        pathfinder.load_nvidia_dynamic_lib("nvrtc")  # CuPy 13 does not look in pip's folders.
        major, _ = nvrtc.getVersion()
    except OSError as error:
        raise ImportError(
            f"importing CuPy failed ({error}). It must be able to create its cache folder: set "
            "CUPY_CACHE_DIR to a writable path"
        ) from error
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"syncnorm needs the CuPy for torch's CUDA {torch.version.cuda} to run on CUDA "
            f"tensors, and loading it failed ({error}). Run: {cure()}"
        ) from error
    if torch.version.cuda and not torch.version.cuda.startswith(f"{major}."):
        warnings.warn(
            f"CuPy is built for CUDA {major}, but torch for CUDA {torch.version.cuda}, so the "
            f"driver may refuse syncnorm's kernels. Run: {cure()}",
            stacklevel=1,
        )
    return {"driver": driver, "nvrtc": nvrtc, "runtime": runtime, "pathfinder": pathfinder}


class _Part:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, member: str) -> Any:
        if member.startswith("_"):  # A tool is looking through the module.
            raise AttributeError(member)
        return vars(self).setdefault(member, getattr(load()[self._name], member))


driver, nvrtc, runtime, pathfinder = map(_Part, ("driver", "nvrtc", "runtime", "pathfinder"))


@functools.cache
def libcuda(name: str) -> Any:
    return getattr(ctypes.CDLL("libcuda.so.1"), name)


def call_libcuda(name: str, *arguments: Any) -> None:
    if status := libcuda(name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")

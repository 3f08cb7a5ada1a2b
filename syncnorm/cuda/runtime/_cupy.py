"""The parts of CuPy that are used, or an error with the command that cures it."""

import warnings
from importlib import metadata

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


try:
    from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib
    from cupy.cuda import driver, nvrtc, runtime

    load_nvidia_dynamic_lib("nvrtc")  # CuPy 13 does not look in pip's folders.
    _major, _ = nvrtc.getVersion()
except OSError as error:
    raise ImportError(
        f"importing CuPy failed ({error}). It must be able to create its cache folder: set "
        "CUPY_CACHE_DIR to a writable path"
    ) from error
except (ImportError, RuntimeError) as error:
    raise ImportError(
        f"syncnorm needs the CuPy for torch's CUDA {torch.version.cuda} to run on CUDA tensors, "
        f"and loading it failed ({error}). Run: {cure()}"
    ) from error

if torch.version.cuda and not torch.version.cuda.startswith(f"{_major}."):
    warnings.warn(
        f"CuPy is built for CUDA {_major}, but torch for CUDA {torch.version.cuda}, so the driver "
        f"may refuse syncnorm's kernels. Run: {cure()}",
        stacklevel=1,
    )

__all__ = ["driver", "find_nvidia_header_directory", "nvrtc", "runtime"]

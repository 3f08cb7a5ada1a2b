"""The parts of CuPy that are used, or an error that says what to install."""

import torch

try:
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import driver, nvrtc, runtime
except ImportError as error:
    major = (torch.version.cuda or "13").split(".")[0]
    raise ImportError(
        f"syncnorm needs CuPy to run on CUDA tensors, and importing it failed ({error}). Install "
        f"the extra syncnorm[cu{major}], or: pip install 'cupy-cuda{major}x>=14,<15'"
    ) from error
except OSError as error:
    raise ImportError(
        f"importing CuPy failed ({error}). It must be able to create its cache folder: set "
        "CUPY_CACHE_DIR to a writable path"
    ) from error

__all__ = ["driver", "find_nvidia_header_directory", "nvrtc", "runtime"]

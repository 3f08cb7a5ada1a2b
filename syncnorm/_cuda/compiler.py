"""Compiles kernels with NVRTC, through a disk cache. Only loading them needs a GPU."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from .._settings import cache_folder
from .cupy_parts import driver, nvrtc, pathfinder, runtime

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel; beside it in a checkout or an editable install.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

_C_TYPES = {
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_HEADER_FLAGS = {torch.float16: "-DUSES_FLOAT16", torch.bfloat16: "-DUSES_BFLOAT16"}
_CACHE_FILES = 1024  # Disk space (about 100 kB each) against compiling again.
_DIGEST_BYTES = 32
LOWEST_ARCH = 70  # The kernels use its memory model.


class Source(NamedTuple):
    """A source file with the values of its macros."""

    name: str  # Its path in kernels/, without ".cu".
    flags: tuple[str, ...]

    @classmethod
    def of(cls, name: str, macros: Mapping[str, torch.dtype | str | float]) -> "Source":
        flags = set()
        for macro, value in macros.items():
            if isinstance(value, torch.dtype):
                if value in _HEADER_FLAGS:
                    flags.add(_HEADER_FLAGS[value])
                value = _C_TYPES[value]
            flags.add(f"-D{macro}={int(value) if isinstance(value, bool) else value}")
        return cls(name, tuple(sorted(flags)))


def cubin(source: Source, arch: int) -> bytes:
    """The source's machine code for a compute capability such as 90."""
    arch = _nearest_arch(arch)
    key = repr((_sources_digest(), nvrtc.getVersion(), arch, source))
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    path = cache_folder() / f"{source.name.replace('/', '-')}-{digest}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # The driver takes no length, and may crash on a damaged file.
        if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
            return stored[:-_DIGEST_BYTES]
    code = compile_source(f'#include "{source.name}.cu"', source.flags, arch)
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        _store(path, code + hashlib.sha256(code).digest())
    return code


def load(source: Source, device: int) -> int:
    """Loads a new copy of its machine code on `device`, the current one. It is never unloaded."""
    major, minor = torch.cuda.get_device_capability(device)
    code = cubin(source, 10 * major + minor)
    runtime.setDevice(device)
    return driver.moduleLoadData(code)


def _nearest_arch(arch: int) -> int:
    """Machine code also runs on the later GPUs of its major version."""
    if arch < LOWEST_ARCH:
        raise RuntimeError(
            f"syncnorm's kernels need a GPU of compute capability {LOWEST_ARCH / 10} or higher; "
            f"this one has {arch / 10}"
        )
    usable = [each for each in nvrtc.getSupportedArchs() if arch // 10 * 10 <= each <= arch]
    if not usable:
        raise RuntimeError(
            f"NVRTC {nvrtc.getVersion()} cannot compile for this GPU (sm_{arch}): install a build "
            "of torch, and the CuPy to go with it, whose CUDA version supports the GPU"
        )
    return max(usable)


def compile_source(text: str, flags: tuple[str, ...], arch: int) -> bytes:
    includes = f"-I{KERNELS}", f"-I{_cuda_headers()}"
    options = [f"-arch=sm_{arch}", "-std=c++17", "-default-device", *includes, *flags]
    handle = nvrtc.createProgram(text, "syncnorm.cu", (), ())
    try:
        nvrtc.compileProgram(handle, options)
        return nvrtc.getCUBIN(handle) + b"\0"  # CuPy takes the last byte for a terminator.
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(handle)
        raise RuntimeError(f"NVRTC could not compile a kernel with {options}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(handle)


@functools.cache
def _sources_digest() -> str:
    paths = sorted(KERNELS.rglob("*.cu*"))
    sources = [(str(path.relative_to(KERNELS)), path.read_bytes()) for path in paths]
    return hashlib.sha256(repr(sources).encode()).hexdigest()


@functools.cache
def _cuda_headers() -> str:
    folder = pathfinder.find_nvidia_header_directory("cudart")
    if folder is None:
        raise RuntimeError(
            "syncnorm cannot find cuda_fp16.h. Install the nvidia-cuda-runtime wheel of torch's "
            "CUDA version, or set CUDA_HOME to a CUDA toolkit"
        )
    return folder


def _store(path: Path, content: bytes) -> None:
    """Writes atomically, as many ranks compile at once, and drops the oldest files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / "draft"
        draft.write_bytes(content)
        draft.replace(path)
    files = list(path.parent.glob("*.cubin"))
    if len(files) > _CACHE_FILES:
        for old in sorted(files, key=os.path.getmtime)[:-_CACHE_FILES]:
            old.unlink(missing_ok=True)

"""Compiles the interpreter, unless another process has: `compile.py TARGET COMMAND...`.

It runs as a process of its own, which imports no torch and may outlive its job. The system
releases its lock however it ends. The file appears at once and whole, so the lock only saves work.
"""

import contextlib
import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_DIGEST_BYTES = 32
_MOST_SECONDS = 900  # For the lock, and again for the compiler.


def is_whole(target: Path) -> bool:
    """Loading a damaged library can crash the process."""
    try:
        stored = target.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]


def _wait_for_turn(path: Path) -> None:
    """Some network file systems have no locks, and another user's may not open."""
    deadline = time.monotonic() + _MOST_SECONDS
    with contextlib.suppress(OSError):
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.2)
    return None


def _compile(target: Path, command: list[str]) -> str | None:
    """Returns what went wrong."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _wait_for_turn(target.with_suffix(".lock"))
    if is_whole(target):
        return None
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, "made.so")
        ended = subprocess.run(
            [*command, "-o", str(made)], capture_output=True, text=True, timeout=_MOST_SECONDS
        )
        if ended.returncode:
            lines = ended.stderr.splitlines()
            cause = next((line for line in lines if "error" in line), "it gave no reason")
            return f"{command[0]} ended with status {ended.returncode}: {cause.strip()}"
        code = made.read_bytes()
    draft = target.with_suffix(f".{os.urandom(8).hex()}.draft")
    try:
        draft.write_bytes(code + hashlib.sha256(code).digest())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return None


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        os.nice(10)
    try:
        sys.exit(_compile(Path(sys.argv[1]), sys.argv[2:]))
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(str(error))

"""Runs an unedited script with every `nn.SyncBatchNorm` on syncnorm's kernels.

    torchrun --nproc-per-node 8 -m syncnorm --fuse train.py --sync-bn

It is `python` itself after `syncnorm.patch()`, in the ranks that the script starts too. With
--fuse, each model that DDP wraps also has its norms fused with the adds and activations after them.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from . import __version__

__all__: list[str] = []

_USAGE = "usage: python -m syncnorm [--fuse] (SCRIPT | -m MODULE) [ARGS ...]"


def _interpreter_options(arguments: list[str]) -> list[str]:
    """Those ahead of `-m syncnorm`, which may also be spelled as in `-umsyncnorm`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    last = options.pop().removesuffix(__package__) or options.pop()
    return options + [last[:-1]] * (last != "-m")


def _main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n\n{__doc__}", end="")
        return
    # torchrun's forerunner puts this first, where it expects the script's own arguments to start.
    rank = arguments[:1] if arguments and arguments[0].startswith("--local") else []
    fuse = arguments[len(rank) :][:1] == ["--fuse"]
    command = arguments[len(rank) + fuse :] + rank
    if command in ([], ["-m"]) or (command[0].startswith("-") and command[0] != "-m"):
        sys.stderr.write(f"{_USAGE}\n")
        sys.exit(2)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("python -m syncnorm cannot work under -E, -I or -S: call syncnorm.patch() instead")

    package, speaks = Path(__file__).resolve().parent, os.environ.get("RANK", "0") == "0"
    descriptor, mark = tempfile.mkstemp(prefix="syncnorm-")
    os.close(descriptor)
    job = {"pid": os.getpid(), "prefix": sys.prefix, "home": str(package.parent)}
    os.environ["SYNCNORM_LAUNCHED"] = json.dumps(
        job | {"mark": mark, "speaks": speaks, "fuse": fuse}
    )
    paths = [str(package / "_startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if speaks:
        print(f"syncnorm {__version__} is active for nn.SyncBatchNorm", file=sys.stderr, flush=True)
    os.execv(sys.executable, [sys.executable, *_interpreter_options(arguments), *command])


if __name__ == "__main__":
    _main()

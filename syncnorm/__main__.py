"""Runs an unedited script with its synchronised batch norms on syncnorm's kernels.

    torchrun --nproc-per-node 8 -m syncnorm --convert --fuse train.py

It is `python` itself after `syncnorm.patch()`, in the ranks that the script starts too. The script
may also be a console script on PATH. The options act on each model that DDP or FSDP wraps:

    --convert  synchronises every batch norm, and not only each nn.SyncBatchNorm
    --fuse     fuses the norms with the adds and activations after them
"""

import json
import os
import shutil
import sys
import sysconfig
import tempfile
from itertools import takewhile
from pathlib import Path

from . import __version__

__all__: list[str] = []

_USAGE = (
    "usage: python -m syncnorm [--version] [--convert] [--fuse] (SCRIPT | -m MODULE) [ARGS ...]"
)
_OPTIONS = "--convert", "--fuse", "--version", "--help", "-h"


def _interpreter_options(arguments: list[str]) -> list[str]:
    """Those ahead of `-m syncnorm`, which may also be spelled as in `-umsyncnorm`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    last = options.pop().removesuffix(__package__) or options.pop()
    return options + [last[:-1]] * (last != "-m")


def _main() -> None:
    arguments = sys.argv[1:]
    # torchrun's forerunner puts this first, where it expects the script's own arguments to start.
    rank = arguments[:1] if arguments and arguments[0].startswith("--local") else []
    options = [*takewhile(_OPTIONS.__contains__, arguments[len(rank) :])]
    if {"-h", "--help", "--version"} & {*options}:
        print(
            f"syncnorm {__version__}"
            if "--version" in options
            else f"{_USAGE}\n\n{__doc__}".strip()
        )
        return
    command = arguments[len(rank) + len(options) :] + rank
    if command[: len(command) - len(rank)] in ([], ["-m"]) or (
        command[0].startswith("-") and command[0] != "-m"
    ):
        sys.stderr.write(f"{_USAGE}\n")
        sys.exit(2)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("python -m syncnorm cannot work under -E, -I or -S: call syncnorm.patch() instead")

    package, speaks = Path(__file__).resolve().parent, os.environ.get("RANK", "0") == "0"
    descriptor, mark = tempfile.mkstemp(prefix="syncnorm-")
    os.close(descriptor)
    job = {"pid": os.getpid(), "prefix": sys.prefix, "home": str(package.parent)}
    os.environ["SYNCNORM_LAUNCHED"] = json.dumps(
        job | {"mark": mark, "speaks": speaks, "options": options}
    )
    paths = [str(package / "_startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if speaks:
        layers = "every batch norm" if "--convert" in options else "nn.SyncBatchNorm"
        print(f"syncnorm {__version__} is active for {layers}", file=sys.stderr, flush=True)
    folders = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    if not os.path.isfile(command[0]) and (program := shutil.which(command[0], path=folders)):
        os.execv(program, [program, *command[1:]])
    os.execv(sys.executable, [sys.executable, *_interpreter_options(arguments), *command])


if __name__ == "__main__":
    _main()

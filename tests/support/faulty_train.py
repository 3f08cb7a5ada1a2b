"""examples/train.py with one fault: faulty_train.py FAULT MARKER_FILE [its arguments].

The fault happens once: the marker file tells restarted ranks that it has.
"""

import io
import itertools
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import train

from syncnorm._distributed import debug

FAULTY_STEP = 25
MEETINGS_PER_STEP = 6  # Three layers, in both directions.


def strike(marker, deed):
    if not marker.exists():
        marker.touch()
        deed()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def in_mid_step(marker, deed):
    """In the last rank, between two of a backward pass's all-reduces."""
    calls = itertools.count()

    def watcher(_, place):
        if "broadcast" not in place and next(calls) == FAULTY_STEP * MEETINGS_PER_STEP + 4:
            strike(marker, deed)

    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        debug.watcher = SimpleNamespace(meet=watcher, name_of=lambda _: None)


def in_mid_write(marker):
    save = torch.save

    def save_half(state, file):
        whole = io.BytesIO()
        save(state, whole)
        half = whole.tell() // 2
        file.write(whole.getvalue()[:half])
        file.flush()
        if state["step"] > FAULTY_STEP:
            strike(marker, die)
        file.write(whole.getvalue()[half:])

    torch.save = save_half


if __name__ == "__main__":
    fault, marker = sys.argv.pop(1), Path(sys.argv.pop(1))
    if fault == "cut_write":
        in_mid_write(marker)
    else:
        in_mid_step(marker, {"die": die, "freeze": lambda: time.sleep(600)}[fault])
    train.main()

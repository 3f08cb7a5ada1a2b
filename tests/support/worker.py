"""What each rank of a test launch runs: worker.py MODULE RESULT_FOLDER CASE..."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from job import join

from syncnorm._distributed.groups import DEFAULT
from syncnorm._distributed.routing import exchange_of
from syncnorm._torch.distributed import store_of


def run_case(case, job):
    torch.manual_seed(0)
    try:
        case(job)
        if job.device.type == "cuda":
            torch.cuda.synchronize()
    except pytest.skip.Exception as reason:
        return f"skip: {reason}"
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "ok"


def main(path, folder, *names):
    torch.backends.cudnn.allow_tf32 = False
    sys.path.append(str(Path(path).parent))
    module = importlib.import_module(Path(path).stem)
    with join(timeout=150) as device:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        store = store_of(dist.group.WORLD)
        job = SimpleNamespace(rank=rank, ranks=ranks, device=device, folder=Path(folder))
        job.store = store
        Path(folder, "started").touch()
        for name in names:
            faulthandler.dump_traceback_later(240, exit=True)
            gc.freeze()  # A case's collections need not look through the imports before it.
            report = run_case(getattr(module, name), job)
            gc.collect()
            Path(folder, f"{name}.{rank}").write_text(report)
            # A rank that has failed may have left the others waiting in a collective.
            store.set(f"{name}/{rank}", "")
            patience = timedelta(seconds=150 if report == "ok" else 10)
            try:
                store.wait([f"{name}/{other}" for other in range(ranks)], patience)
            except dist.DistError:
                os._exit(1)
            Path(folder, f"{name}.done").touch()
        if os.environ["SYNCNORM_EXCHANGE"] == "peer":
            assert exchange_of(DEFAULT, device.index).name == "peer"
        if multiprocessing.parent_process() is None:  # It must end and exit as a user's rank does.
            gc.unfreeze()


if __name__ == "__main__":
    main(*sys.argv[1:])

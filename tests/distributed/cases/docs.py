"""The Python snippets of the README and the docs, each with a fresh model and batch."""

import gc
import os
import re
from contextlib import nullcontext

import pytest
import torch
from torchrun import PAGES
from whole_batch import batches, conv_net

os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"


def norms_of(model):
    return [layer for layer in model.modules() if hasattr(layer, "running_mean")]


def run_snippets(job, needs):
    """Runs those whose first mention of a GPU or another library is `needs`."""
    count = 0
    for page in PAGES:
        for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            found = re.search("torch.cuda|lightning|mmcv", code)
            if (found and found[0]) != needs:
                continue
            steps = 2 + job.rank * (".join(" in code)
            loader = [batches(job, step, torch.float32)[job.rank] for step in range(steps)]
            names = {"model": conv_net(job.device, torch.float32), "device": job.device}
            names |= {"loader": loader, "images": loader[0].clone()}
            # For the snippets that make their own layers and tensors.
            with nullcontext() if "model" in code else job.device:
                exec(compile(code, str(page), "exec"), names)
            if "syncnorm.local(" in code:  # Validation leaves no trace.
                assert not any(layer.num_batches_tracked for layer in norms_of(names["model"]))
            count += 1
            del names
            gc.collect()
    assert count


def case_plain(job):
    run_snippets(job, None)


def case_for_a_gpu(job):
    if job.device.type != "cuda":
        pytest.skip("needs a GPU")
    run_snippets(job, "torch.cuda")


def case_lightning(job):
    pytest.importorskip("lightning", reason="needs the stacks extra")
    run_snippets(job, "lightning")


def case_mmcv(job):
    pytest.importorskip("mmcv", reason="needs the stacks extra")
    run_snippets(job, "mmcv")

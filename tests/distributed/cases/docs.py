"""The Python snippets of the README and the docs, each with a fresh model and batch."""

import copy
import gc
import os
import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torchrun import PAGES, ROOT, code_blocks
from whole_batch import assert_same_state, batches, conv_net

os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
RECIPES = code_blocks("python", ROOT / "docs/turning-on.md", "## Recipes")


def norms_of(model):
    return [layer for layer in model.modules() if hasattr(layer, "running_mean")]


def run_snippets(job, needs):
    """Runs those whose first mention of a GPU or another library is `needs`."""
    count = 0
    for page in PAGES:
        for code in code_blocks("python", page):
            found = re.search("torch.cuda|lightning|mmcv", code)
            is_script = "init_process_group(" in code  # tests/project/test_docs.py runs that.
            if (found and found[0]) != needs or is_script or code in RECIPES:
                continue
            steps = 2 + job.rank * ("join(" in code.lower())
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


class Alone(nn.Module):
    """Stands in for DDP in the one process that has the whole batch."""

    no_sync = nullcontext

    def __init__(self, module):
        super().__init__()
        self.module, self.forward = module, module.forward


def models_after(code, job, take):
    """`take` picks from the batches of all ranks."""
    model = conv_net(job.device)
    names = {"model": model, "discriminator": copy.deepcopy(model)}
    names["generator"] = copy.deepcopy(model).append(nn.Conv2d(2, 3, 1).to(model[0].weight))
    data = [take(batches(job, step, sizes=[3])) for step in range(8)]
    names |= {"loader": data[:4], "noises": data[4:]}
    exec(compile(code, "recipe", "exec"), names)
    return nn.ModuleDict({k: each for k, each in names.items() if isinstance(each, nn.Module)})


def case_recipes_equal_one_process(job):
    assert len(RECIPES) == 4
    for code in RECIPES:
        ours = models_after(code, job, lambda parts: parts[job.rank])
        with (
            mock.patch("syncnorm.convert_sync_batchnorm", lambda model: model),
            mock.patch("torch.nn.parallel.DistributedDataParallel", Alone),
        ):
            assert_same_state(ours, models_after(code, job, torch.cat))
        assert any(layer.num_batches_tracked for layer in norms_of(ours))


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

"""PyTorch's own SyncBatchNorm tests, run from its wheel under `syncnorm.patch()`.

They ask for a GPU per rank, so a shim maps every rank to the job's device. Twelve of the thirteen
are here. test_ddp_sync_bn_training_vs_eval cannot apply: it asserts an all-gather.
"""

import importlib
import inspect
import os
import unittest
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

import syncnorm
from syncnorm._convert import patch

syncnorm.patch()


class OneDevice(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to(self.device)
        if function is torch.device and args and isinstance(args[0], int):
            return self.device
        if function is torch.randn and "device" in kwargs:
            kwargs["device"] = self.device
        return function(*args, **kwargs)


def run(job, name):
    os.environ["BACKEND"] = dist.get_backend()
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    base = suite.DistributedTest._DistTestBase

    class Test(base, suite.MultiProcessTestCase.__base__):
        rank, world_size = job.rank, job.ranks

        def _barrier(self, *args, **kwargs):
            dist.all_reduce(torch.zeros(1, device=job.device))

    wrap, set_device, used = DistributedDataParallel.__init__, torch.cuda.set_device, []
    forward = patch.run_layer
    patches = [
        (patch, "run_layer", lambda *args: used.append(1) or forward(*args)),
        (DistributedDataParallel, "__init__", lambda self, module, **_: wrap(self, module)),
        (torch.cuda, "set_device", lambda _: job.device.type == "cuda" and set_device(job.device)),
    ]
    if job.device.type == "cpu":
        patches.append((torch.cuda, "current_device", lambda: 0))
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(mock.patch.object(*each))
        stack.enter_context(OneDevice(job.device))
        try:
            inspect.unwrap(getattr(base, name))(Test(name))  # Without its "needs N GPUs" guards.
        except (unittest.SkipTest, SystemExit) as skip:
            raise AssertionError(f"{name} skipped itself") from skip
    return bool(used)


def case_ddp(job):
    assert run(job, "test_DistributedDataParallel_SyncBatchNorm")


def case_channels_last(job):
    assert run(job, "test_DistributedDataParallel_SyncBatchNorm_Channels_Last")


def case_no_affine(job):
    assert run(job, "test_DistributedDataParallel_SyncBatchNorm_No_Affine")


def case_2d_input(job):
    assert run(job, "test_DistributedDataParallel_SyncBatchNorm_2D_Input")


def case_single_input_per_process(job):
    assert run(job, "test_DistributedDataParallel_SyncBatchNorm_Single_Input_Per_Process")


def case_different_input_sizes_running_value(job):
    assert run(job, "test_DistributedDataParallel_SyncBatchNorm_Diff_Input_Sizes_Running_Value")


def case_different_input_sizes_gradient(job):
    assert run(job, "test_DistributedDataParallel_SyncBatchNorm_Diff_Input_Sizes_gradient")


def case_half(job):
    assert run(job, "test_DistributedDataParallel_SyncBatchNorm_half")


def case_uneven_inputs(job):
    assert run(job, "test_ddp_uneven_inputs_stop_iteration_sync_bn")


def case_inference(job):
    assert run(job, "test_ddp_inference") == (job.rank == 0)


def case_logged(job):
    run(job, "test_sync_bn_logged")


def case_process_group(job):
    pytest.importorskip("torchvision", reason="this one of PyTorch's tests needs torchvision")
    run(job, "test_SyncBatchNorm_process_group")

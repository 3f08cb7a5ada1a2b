"""10,000 steps with changing shapes compile nothing and leave memory flat."""

import pytest
import torch
from batch_norm_case import make_layer
from memory import host_memory

import syncnorm

pytestmark = pytest.mark.exhaustive


@pytest.mark.slow
def test_new_shapes_compile_nothing_and_leave_memory_flat(device, one_rank_group, monkeypatch):
    monkeypatch.setattr("syncnorm._engine.plan.MOST_ENTRIES", 256)  # It is full before the count.
    monkeypatch.setenv("SYNCNORM_EXCHANGE", "peer")  # NCCL itself leaks on a group of one rank.
    layer = make_layer(8, device, process_group=one_rank_group)
    tail = syncnorm.FusedDropoutResidualLayerNorm(8, p=0.1, device=device)

    def usage_after(steps):
        for step in steps:
            x = torch.ones(2 + step % 97, 8, 1 + step // 97, device=device, requires_grad=True)
            tail(layer(x).transpose(1, 2)).sum().backward()
        del x
        return host_memory(), torch.cuda.memory_allocated()

    usage_after([13_000, 13_094])  # The second is large enough to load the workspace.
    if device == "cuda":
        monkeypatch.setattr(
            "syncnorm._cuda.compiler.cubin", lambda p, _: pytest.fail(f"compiled {p}")
        )
    usage_after(range(0, 10_000, 37))  # CUDA loads each kernel, torch's too, at its first use.
    early, late = usage_after(range(12_999, 10_000, -1)), usage_after(range(10_000))
    assert late[0] - early[0] < 4e6 and late[1] == early[1]

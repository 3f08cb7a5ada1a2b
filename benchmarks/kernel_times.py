"""Where a step's GPU time goes, and how much of it the norms' bytes need."""

import math
import re
from collections import Counter
from typing import Any

import harness
import torch
from torch import Tensor, nn
from torch.profiler import DeviceType, ProfilerActivity, profile

import syncnorm

NEEDED = "that the norms' bytes need"
_OURS = r"syncnorm_(local_stats|affine|backward_stats|backward_data|[a-z]+)"
_OTHERS = {
    "adds": "CUDAFunctor_add",
    "copies": "copy_kernel|Memcpy|CatArray",
    "max pool": "max_pool",
    "Inductor's": "^triton",
    "other elementwise": "elementwise_kernel",
}
_REPEATS = 3


def _kind(kernel: str) -> str:
    if ours := re.match(_OURS, kernel):
        return ours[0]
    return next((kind for kind, name in _OTHERS.items() if re.search(name, kernel)), "the rest")


def by_kind(step: harness.Call) -> dict[str, float]:
    """Microseconds. A kernel that starts early is counted from the end of the one before."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(_REPEATS):
            step()
        torch.cuda.synchronize()
    kernels = [each for each in recorded.events() if each.device_type == DeviceType.CUDA]
    times: Counter[str] = Counter()
    end = 0.0
    for kernel in sorted(kernels, key=lambda each: each.time_range.end):
        begin, end = max(kernel.time_range.start, end), kernel.time_range.end
        times[_kind(kernel.name)] += (end - begin) / _REPEATS
    return dict(times.most_common())


def bytes_needed(fused: Any, local: Any) -> int:
    """In one step of `fused`, with the sizes that `local` shows. A norm takes 8 passes over its
    tensor. An add takes one more, and before an activation two. A pool saves about two. The second
    gradient of a fork takes one more."""
    total, handles = 0, []

    def count(passes: int) -> Any:
        def hook(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            nonlocal total
            total += passes * inputs[0].nbytes

        return hook

    for name, line in syncnorm.fusion_report(fused.net).items():
        passes = 8
        if line.startswith("fused"):
            passes += ("add" in line) + ("add, " in line) - 2 * ("pool" in line)
        handles.append(local.net.get_submodule(name).register_forward_pre_hook(count(passes)))
    local()
    for handle in handles:
        handle.remove()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recorded:
        fused()
    forks = (each for each in recorded.events() if each.name == "ForkedBatchNormFunctionBackward")
    return total + fused.dtype.itemsize * sum(math.prod(each.input_shapes[0]) for each in forks)


def describe(times: dict[str, float]) -> str:
    ours = sum(time for kind, time in times.items() if re.match(_OURS, kind))
    parts = [f"{kind.removeprefix('syncnorm_')} {time:.0f}" for kind, time in times.items()]
    return ", ".join(parts) + (
        f"; ours take {ours / times[NEEDED]:.2f}x" if NEEDED in times else ""
    )

"""What `inplace=True` saves and costs: memory, GPU time, and the error of the gradients."""

import functools

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import syncnorm

CHANNELS, DEPTH, SLOPE = 64, 16, 0.01
WEIGHTS = [1.0, 0.1, 0.01, 0.001]


def stack(name: str) -> tuple[float, float]:
    """Megabytes kept for backward, and GPU microseconds, of conv → norm → leaky ReLU layers."""
    make = functools.partial(
        syncnorm.SyncBatchNorm, process_group=dist.group.WORLD, inplace=name == "inplace"
    )
    convs = nn.ModuleList(
        nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False) for _ in range(DEPTH)
    )
    convs.to("cuda", torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    norms = [(harness.Stock if name == "stock" else make)(CHANNELS).cuda() for _ in convs]
    x = torch.randn(64, 56, 56, CHANNELS, device="cuda", dtype=torch.bfloat16).movedim(-1, 1)

    def forward() -> Tensor:
        value = x
        for conv, norm in zip(convs, norms, strict=True):
            if name == "stock":
                value = F.leaky_relu_(norm(conv(value)), SLOPE)
            else:
                value = norm(conv(value), activation="leaky_relu", negative_slope=SLOPE)
        return value

    parameters = [p for layer in [*convs, *norms] for p in layer.parameters()]
    time = harness.gpu_time([lambda: torch.autograd.grad(forward(), parameters, x)])
    before = torch.cuda.memory_allocated()
    output = forward()
    kept = torch.cuda.memory_allocated() - before
    del output
    return kept / 1e6, time


def gradient_errors(dtype: torch.dtype, weight: float) -> tuple[float, float]:
    """The relative error, in norm, of the weight and input gradients, with biases from N(0, 1)."""
    torch.manual_seed(0)
    x, grad = torch.randn(2, 32, CHANNELS, 28, 28, device="cuda").to(dtype)
    bias = torch.randn(CHANNELS, device="cuda")
    results = []
    for layer, leaf in [
        (syncnorm.SyncBatchNorm(CHANNELS, inplace=True).cuda(), x.clone()),
        (nn.BatchNorm2d(CHANNELS).cuda().double(), x.double()),
    ]:
        nn.init.constant_(layer.weight, weight)
        layer.bias.data.copy_(bias)
        with syncnorm.local(layer):
            output = layer(leaf.requires_grad_().clone())
        results.append(torch.autograd.grad(output, [layer.weight, leaf], grad.to(leaf.dtype)))
    first, second = (float((a - b).norm() / b.norm()) for a, b in zip(*results, strict=True))
    return first, second


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.start(options)
    stacks = {name: stack(name) for name in ("stock", "syncnorm", "inplace")}
    harness.row(f"{DEPTH} layers on 64,64,56,56", ["kept MB", "GPU us"])
    for name, values in stacks.items():
        harness.row(name, values)
    errors = {}
    harness.row("weight / input gradient error at weight", [str(weight) for weight in WEIGHTS])
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        errors[str(dtype)] = [gradient_errors(dtype, weight) for weight in WEIGHTS]
        harness.row(str(dtype), [f"{a:.1e}/{b:.0e}" for a, b in errors[str(dtype)]])
    harness.finish(options, {"stack": stacks, "weights": WEIGHTS, "errors": errors})


if __name__ == "__main__":
    main()

"""The plain-torch twin beside nn.BatchNorm2d on the CPU, forward plus backward."""

import statistics
import time

import torch
from torch import nn

import syncnorm

SHAPE = 32, 64, 56, 56


def main() -> None:
    print(f"{SHAPE} float32, torch {torch.__version__}, {torch.get_num_threads()} thread(s)")
    layers = {"syncnorm": syncnorm.SyncBatchNorm(SHAPE[1]), "torch": nn.BatchNorm2d(SHAPE[1])}
    for layout in (torch.contiguous_format, torch.channels_last):
        x, grad = (torch.randn(SHAPE).contiguous(memory_format=layout) for _ in range(2))
        x.requires_grad_()
        torch.testing.assert_close(*(layer(x) for layer in layers.values()), atol=1e-3, rtol=0)
        times: dict[str, list[float]] = {name: [] for name in layers}
        for _ in range(21):
            for name, layer in layers.items():
                begin = time.perf_counter()
                torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)
                times[name].append(1000 * (time.perf_counter() - begin))
        print(
            layout,
            *(f"{name} {statistics.median(t):.1f} ms" for name, t in times.items()),
            sep=", ",
        )


if __name__ == "__main__":
    main()

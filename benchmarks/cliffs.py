"""Looks for slow shapes, in bfloat16: random ones for batch norm, and widths for the layer norm.

Liger's layer norm is timed too, if `liger_kernel` can be imported.
"""

import functools
import importlib.util
import math
import random
from collections.abc import Callable

import batch_norm
import harness
import torch
import torch.nn.functional as F
from torch import Tensor

from syncnorm.functional import dropout_residual_layer_norm

WIDTHS = [
    32, 33, 40, 64, 65, 72, 100, 196, 255, 384, 768, 1023, 1025, 1152, 1600, 2049, 4096, 5120, 7168,
    8191, 8192, 12288, 12296, 16383, 16384, 28673, 32768, 50002, 55001, 57344, 65535, 65536,
]  # fmt: skip
LAYER_NORM_ELEMENTS = 2**25
HAS_LIGER = importlib.util.find_spec("liger_kernel") is not None
LEAST_BYTES, MOST_BYTES = 8e6, 128e6
LONGEST_SIDES = [(), (20_000,), (400, 400), (400, 400), (64, 128, 128)]


def random_case(generator: random.Random) -> batch_norm.Case:
    """Each size is uniform in its logarithm. Three in five have a multiple of 8 channels."""

    def between(least: float, most: float) -> int:
        return int(math.exp(generator.uniform(math.log(least), math.log(most + 1))))

    elements = between(LEAST_BYTES, MOST_BYTES) / 2
    while True:
        channels = between(1, 4096)
        channels += -channels % 8 * (generator.random() < 0.6)
        sides = [between(1, most) for most in generator.choice(LONGEST_SIDES)]
        shape = round(elements / channels / math.prod(sides)), channels, *sides
        case = batch_norm.Case(shape, generator.random() < 0.5, torch.bfloat16)
        if LEAST_BYTES <= case.bytes <= MOST_BYTES:
            return case


def layer_norm_times(width: int, bandwidth: float) -> dict[str, float]:
    """The plain layer norm, whose ceiling is 5 passes."""

    def step(forward: Callable[..., Tensor], grad: Tensor, *leaves: Tensor) -> list[Tensor]:
        output = forward(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    forwards: dict[str, Callable[..., Tensor]] = {
        "syncnorm": lambda x, weight, bias: dropout_residual_layer_norm(x, None, weight, bias),
        "torch": lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias),
    }
    if HAS_LIGER:
        from liger_kernel.ops.layer_norm import LigerLayerNormFunction

        forwards["liger"] = lambda *tensors: LigerLayerNormFunction.apply(*tensors, 1e-5)
    shapes = [(LAYER_NORM_ELEMENTS // width, width)] * 2 + [(width,)] * 2
    sets = [
        [torch.randn(s, device="cuda", dtype=torch.bfloat16, requires_grad=True) for s in shapes]
        for _ in range(harness.copies(2 * LAYER_NORM_ELEMENTS))
    ]
    exact = step(forwards["torch"], *(t.detach().double().requires_grad_() for t in sets[0]))
    for name in forwards.keys() - {"torch"}:
        harness.check(
            f"{name}, width {width}", step(forwards[name], *sets[0]), exact, torch.bfloat16
        )
    return {"ceiling": 5 * sets[0][0].nbytes / bandwidth} | {
        name: harness.gpu_time([functools.partial(step, forward, *each) for each in sets * 2])
        for name, forward in forwards.items()
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", type=int, default=200, help="how many random shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--widths", type=int, nargs="*", default=WIDTHS)
    options = parser.parse_args()
    harness.start(options)
    bandwidth, generator = harness.bandwidth(), random.Random(options.seed)

    harness.row("layer norm, GPU us", ["ceiling", "syncnorm", "torch", *["liger"] * HAS_LIGER])
    by_width = {}
    for width in options.widths:
        by_width[width] = layer_norm_times(width, bandwidth)
        harness.row(f"width {width}", list(by_width[width].values()))

    cases = [random_case(generator) for _ in range(options.shapes)]
    times = {case: batch_norm.measure(case, ["syncnorm"], bandwidth) for case in cases}
    ratios = {case: each["syncnorm"] / each["ceiling"] for case, each in times.items()}
    harness.row("batch norm at its worst, GPU us", ["ceiling", "syncnorm"])
    for case in sorted(ratios, key=ratios.__getitem__)[-5:]:
        harness.row(str(case), list(times[case].values()))
    harness.summarise("over the ceiling", list(ratios.values()))
    large = [ratio for case, ratio in ratios.items() if case.bytes >= 32e6]
    harness.summarise(f"over the ceiling, the {len(large)} of 32 MB or more", large)
    by_case = {str(case): each for case, each in times.items()}
    harness.finish(options, {"bandwidth": bandwidth, "layer_norm": by_width, "batch_norm": by_case})


if __name__ == "__main__":
    main()

"""The fused layer norm, forward plus backward, beside torch, flash-attention and Liger.

The last two are timed if they can be imported. Liger's layer norm follows torch's dropout and add.
flash-attention has no input bias, so there is one only where a row or column says "+ input bias".
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import harness
import torch
import torch.nn.functional as F
from torch import Tensor

from syncnorm.functional import dropout_residual_layer_norm

SHAPES = [
    (1024, 1024, torch.float32),
    (16384, 768, torch.bfloat16),
    (32768, 1024, torch.bfloat16),
    (8192, 4096, torch.bfloat16),
    (4096, 12288, torch.bfloat16),
]
WITH_BIAS = "+ input bias"
PACKAGES = {"flash": "flash_attn", "liger": "liger_kernel"}


class Case(NamedTuple):
    rows: int
    width: int
    dtype: torch.dtype
    p: float

    def __str__(self) -> str:
        return f"{self.rows},{self.width} {str(self.dtype)[6:]} p={self.p}"

    @property
    def bytes(self) -> int:
        return self.rows * self.width * self.dtype.itemsize

    def tensors(self) -> list[Tensor]:
        """The output gradient, input, residual, weight, bias and input bias."""
        shapes = [(self.rows, self.width)] * 3 + [(self.width,)] * 3
        return [
            torch.randn(shape, device="cuda", dtype=self.dtype, requires_grad=i > 0)
            for i, shape in enumerate(shapes)
        ]


def expression(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor | None, p: float
) -> Tensor:
    x = x if input_bias is None else x + input_bias
    return F.layer_norm(residual + F.dropout(x, p), weight.shape, weight, bias)


def variant(name: str, p: float, has_input_bias: bool = False) -> Callable[..., list[Tensor]]:
    """A function from `case.tensors()` to the output and all gradients."""
    forward: Callable[..., Any] = functools.partial(expression, p=p)
    if name == "syncnorm":
        forward = lambda *t: dropout_residual_layer_norm(*t[:4], input_bias=t[4], p=p)  # noqa: E731
    elif name == "compiled":
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)
    elif name == "flash":
        from flash_attn.ops.triton.layer_norm import layer_norm_fn

        forward = lambda x, r, w, b, _: layer_norm_fn(x, w, b, r, eps=1e-5, dropout_p=p)  # noqa: E731
    elif name == "liger":
        from liger_kernel.ops.layer_norm import LigerLayerNormFunction as Liger

        forward = lambda x, r, w, b, _: Liger.apply(r + F.dropout(x, p), w, b, 1e-5)  # noqa: E731

    def step(grad: Tensor, *tensors: Tensor) -> list[Tensor]:
        output = forward(*tensors[:4], tensors[4] if has_input_bias else None)
        return [output.detach(), *torch.autograd.grad(output, tensors[: 4 + has_input_bias], grad)]

    return step


def check(name: str, case: Case, results: list[Tensor], tensors: list[Tensor]) -> None:
    kept = results[1] != 0  # Each has a mask of its own, which shows in the input gradient.
    if abs(float(kept.float().mean()) - (1 - case.p)) > 0.01:
        raise ArithmeticError(f"{name} on {case} does not keep 1 - p of the elements")
    grad, *leaves = (t.detach().double().requires_grad_() for t in tensors[: len(results)])
    x, residual, weight, bias, *input_bias = leaves
    x = x + input_bias[0] if input_bias else x
    exact = expression(x * kept / (1 - case.p) if case.p else x, residual, weight, bias, None, 0.0)
    harness.check(
        f"{name} on {case}", results, [exact, *torch.autograd.grad(exact, leaves, grad)], case.dtype
    )


def measure(case: Case, names: list[str], bandwidth: float) -> dict[str, float]:
    sets = [case.tensors() for _ in range(harness.copies(case.bytes))]
    times = {"ceiling": (8 if case.p else 7) * case.bytes / bandwidth}
    for name in names:
        step = variant("syncnorm", case.p, True) if name == WITH_BIAS else variant(name, case.p)
        check(name, case, step(*sets[0]), sets[0])
        times[name] = harness.gpu_time([functools.partial(step, *tensors) for tensors in sets * 2])
    return times


def wall_times(case: Case, names: list[str], has_input_bias: bool) -> dict[str, float]:
    tensors, repeats = case.tensors(), 20

    def run(step: Callable[..., Any]) -> None:
        for _ in range(repeats):
            step(*tensors)

    calls = {name: functools.partial(run, variant(name, case.p, has_input_bias)) for name in names}
    return {name: time / repeats for name, time in harness.wall_times(calls).items()}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--shape", action="append", help="such as 8192,4096,bfloat16; may be repeated"
    )
    options = parser.parse_args()
    asked = [text.split(",") for text in options.shape or []]
    shapes = [(int(rows), int(width), getattr(torch, name)) for rows, width, name in asked]
    shapes = shapes or SHAPES
    cases = [Case(rows, width, dtype, p) for rows, width, dtype in shapes for p in (0.0, 0.1)]
    installed = [name for name, package in PACKAGES.items() if importlib.util.find_spec(package)]
    peers = ["compiled"] * (not options.no_compile) + installed
    harness.start(options, cases, lambda case: [variant(n, case.p)(*case.tensors()) for n in peers])
    for name in PACKAGES.keys() - installed:
        harness.say(f"{PACKAGES[name]} is not installed: it is left out")
    names = ["syncnorm", WITH_BIAS, "eager", *peers]
    bandwidth, results, wall = harness.bandwidth(), {}, {}
    harness.row("GPU us", ["ceiling", *names])
    for case in cases:
        results[case] = measure(case, names, bandwidth)
        harness.row(str(case), list(results[case].values()))
    large = [times for case, times in results.items() if case.bytes >= 32e6]
    for name in names[:2]:
        harness.summarise(
            f"{name}, over the ceiling, 32 MB or more", [t[name] / t["ceiling"] for t in large]
        )
    for p in (0.0, 0.1) if peers else ():
        ratios = [min(t[n] for n in peers) / t["syncnorm"] for c, t in results.items() if c.p == p]
        harness.summarise(f"speed-up over the better peer, p={p}", ratios)
    names = [name for name in names if name not in (WITH_BIAS, *PACKAGES)]
    harness.row("wall us, called eagerly", names)
    for case, has_input_bias in itertools.product(cases[:2], (True, False)):
        label = f"{case} {WITH_BIAS * has_input_bias}".strip()
        wall[label] = wall_times(case, names, has_input_bias)
        harness.row(label, list(wall[label].values()))
    rows = {str(case): times for case, times in results.items()}
    harness.finish(options, {"bandwidth": bandwidth, "gpu_us": rows, "wall_us": wall})


if __name__ == "__main__":
    main()

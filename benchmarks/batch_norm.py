"""One batch-norm layer, forward plus backward: syncnorm beside stock, local and compiled local."""

import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import harness
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import Tensor, nn

import syncnorm

SHAPES = [
    (64, 64, 112, 112), (64, 256, 56, 56), (64, 512, 28, 28), (64, 256, 14, 14), (64, 2048, 7, 7),
    (2, 256, 200, 336), (2, 512, 64, 128), (2, 2048, 25, 42), (2, 32, 64, 128, 128),
    (262144, 64), (4096, 2048),
]  # fmt: skip
ODD_SHAPES = [(256, 2048, 7, 7), (32, 65, 100, 100), (128, 3, 224, 224)]
LOCAL = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
CHAIN = 50


class Case(NamedTuple):
    shape: tuple[int, ...]
    channels_last: bool
    dtype: torch.dtype
    fused: bool = False  # Norm + add + ReLU.

    def __str__(self) -> str:
        layout = "NHWC" if self.channels_last else "NCHW"
        return f"{','.join(map(str, self.shape))} {layout} {str(self.dtype)[6:]}"

    @property
    def bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def tensors(self) -> list[Tensor]:
        """The output gradient, the input and, if fused, the residual."""
        order = [0, *range(2, len(self.shape)), 1] if self.channels_last else range(len(self.shape))
        blanks = [
            torch.empty_permuted(self.shape, list(order), device="cuda", dtype=self.dtype)
            for _ in range(2 + self.fused)
        ]
        return [blank.normal_(0.5).requires_grad_(i > 0) for i, blank in enumerate(blanks)]


def variant(name: str, case: Case) -> Callable[..., list[Tensor]]:
    """A function from `case.tensors()` to the output and all gradients."""
    channels = case.shape[1]
    layer: nn.Module
    if name == "syncnorm":
        layer = syncnorm.SyncBatchNorm(channels, process_group=dist.group.WORLD).cuda()
    else:
        layer = (harness.Stock if name == "stock" else LOCAL[len(case.shape)])(channels).cuda()

    def forward(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return layer(x)
        if name == "syncnorm":
            return layer(x, residual=residual, activation="relu")
        return layer(x).add_(residual).relu_()

    if name == "compiled":
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)

    def step(grad: Tensor, *inputs: Tensor) -> list[Tensor]:
        output = forward(*inputs)
        return [output.detach(), *torch.autograd.grad(output, [*inputs, *layer.parameters()], grad)]

    return step


def oracle(tensors: list[Tensor], synchronised: bool) -> list[Tensor]:
    grad, x, *residual = (tensor.detach().double().requires_grad_() for tensor in tensors)
    weight, bias = (x.new_full((x.shape[1],), value).requires_grad_() for value in (1.0, 0.0))
    whole, rank = x, 0
    if synchronised and dist.get_world_size() > 1:
        whole, rank = torch.cat(differentiable.all_gather(x.contiguous())), dist.get_rank()
    variance, mean = torch.var_mean(whole, [0, *range(2, x.dim())], correction=0, keepdim=True)
    normalised = (whole - mean) * (variance + 1e-5).rsqrt()
    output = (normalised.split(len(x))[rank].movedim(1, -1) * weight + bias).movedim(-1, 1)
    output = (output + residual[0]).relu() if residual else output
    return [output.detach(), *torch.autograd.grad(output, [x, *residual, weight, bias], grad)]


def measure(case: Case, names: list[str], bandwidth: float) -> dict[str, float]:
    sets = [case.tensors() for _ in range(harness.copies(case.bytes))]
    exact = functools.cache(lambda synchronised: oracle(sets[0], synchronised))
    times = {"ceiling": (10 if case.fused else 8) * case.bytes / bandwidth}
    for name in names:
        step = variant(name, case)
        synchronised = name in ("syncnorm", "stock") and dist.get_world_size() > 1
        harness.check(f"{name} on {case}", step(*sets[0]), exact(synchronised), case.dtype)
        times[name] = harness.gpu_time([functools.partial(step, *tensors) for tensors in sets * 2])
    return times


def host_times() -> dict[str, float]:
    """Microseconds per layer, on tensors so small that the GPU waits for the host."""
    world, x = dist.group.WORLD, Case((8, 64, 8, 8), True, torch.bfloat16).tensors()[1]
    makers: dict[str, Callable[[], nn.Module]] = {
        "syncnorm": lambda: syncnorm.SyncBatchNorm(64, process_group=world),
        "stock": lambda: harness.Stock(64),
        "local": lambda: nn.BatchNorm2d(64),
    }
    chains = {
        name: nn.Sequential(*(make() for _ in range(CHAIN))).cuda() for name, make in makers.items()
    }

    parameters = {name: list(chain.parameters()) for name, chain in chains.items()}

    def clear(name: str) -> None:
        for parameter in parameters[name]:  # zero_grad() would spend its time finding them.
            parameter.grad = None

    def chain_step(name: str) -> None:
        clear(name)
        chains[name](x).backward(x.detach())

    flat = torch.randn(2 * 64 * 4096, device="cuda", dtype=torch.bfloat16)
    lengths = itertools.count(2)

    def side_by_side(sizes: Iterable[int]) -> None:
        clear("syncnorm")
        inputs = [flat[: 128 * size].view(2, 64, -1).requires_grad_() for size in sizes]
        outputs = [layer(input) for layer, input in zip(chains["syncnorm"], inputs, strict=True)]
        torch.autograd.backward(outputs, [input.detach() for input in inputs])

    calls: dict[str, harness.Call] = {name: functools.partial(chain_step, name) for name in chains}
    calls["one shape"] = lambda: side_by_side([1001] * CHAIN)
    calls["new each step"] = lambda: side_by_side([next(lengths)] * CHAIN)
    calls["new each layer"] = lambda: side_by_side(itertools.islice(lengths, CHAIN))
    return {name: time / CHAIN for name, time in harness.wall_times(calls).items()}


def summarise(results: dict[Case, dict[str, float]]) -> None:
    plain = {case: times for case, times in results.items() if not case.fused}
    listed = {case: times for case, times in plain.items() if case.shape not in ODD_SHAPES}
    groups = {
        "over the ceiling, 32 MB or more": [
            t["syncnorm"] / t["ceiling"] for c, t in listed.items() if c.bytes >= 32e6
        ],
        "over the ceiling, odd shapes": [
            t["syncnorm"] / t["ceiling"] for c, t in plain.items() if c not in listed
        ],
        "speed-up over stock": [t["stock"] / t["syncnorm"] for t in plain.values()],
        "speed-up over stock, listed shapes in 16 bits": [
            t["stock"] / t["syncnorm"] for c, t in listed.items() if c.dtype.itemsize == 2
        ],
        "over local": [t["syncnorm"] / t["local"] for t in listed.values()],
        "over the faster of local and compiled": [
            t["syncnorm"] / min(t["local"], t.get("compiled", t["local"])) for t in listed.values()
        ],
        "fused, over compiled local": [
            t["syncnorm"] / t["compiled"] for c, t in results.items() if c.fused and "compiled" in t
        ],
    }
    for label, ratios in groups.items():
        harness.summarise(label, ratios)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--shape", action="append", help="such as 64,256,56,56; may be repeated")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--chart", type=Path, help="draw the first type's channels-last rows here")
    options = parser.parse_args()
    shapes = [
        tuple(map(int, text.split(","))) for text in options.shape or []
    ] or SHAPES + ODD_SHAPES
    dtypes = [getattr(torch, name) for name in options.dtypes]
    cases = [
        Case(shape, channels_last, dtype, fused)
        for fused in (False, True)
        for dtype in (dtypes[:1] if fused else dtypes)
        for shape in shapes
        for channels_last in ([False, True] if len(shape) > 2 else [True])
    ]
    harness.start(options, cases, lambda case: variant("compiled", case)(*case.tensors()))
    names = ["syncnorm", "stock", "local"] + ([] if options.no_compile else ["compiled"])
    bandwidth, results = harness.bandwidth(), {}
    for fused, group in itertools.groupby(cases, lambda case: case.fused):
        harness.row(f"GPU us, norm{' + add + ReLU' * fused}", ["ceiling", *names])
        for case in group:
            results[case] = measure(case, names, bandwidth)
            harness.row(str(case), list(results[case].values()))
    summarise(results)

    small, large = (
        measure(Case((batch, 256, 56, 56), True, torch.bfloat16), names[:1], bandwidth)["syncnorm"]
        for batch in (32, 320)
    )
    harness.say(f"10x the elements: {large / small:.2f}x the time")
    host = host_times()
    harness.row("host us per layer", list(host))
    harness.row("", list(host.values()))

    if options.chart and dist.get_rank() == 0:
        drawn = [c for c in cases if c.channels_last and c.dtype == dtypes[0] and not c.fused]
        series = {name: [results[c][name] / results[c]["ceiling"] for c in drawn] for name in names}
        labels = ["\n".join(map(str, case.shape)) for case in drawn]
        title = f"Batch norm, {options.dtypes[0]}, channels-last, {torch.cuda.get_device_name()}"
        harness.draw(options.chart, labels, series, title, "GPU time over the ceiling")
    rows = [{"case": str(case), "fused": case.fused, **times} for case, times in results.items()]
    harness.finish(
        options, {"bandwidth": bandwidth, "gpu_us": rows, "host_us": host, "tenfold": large / small}
    )


if __name__ == "__main__":
    main()

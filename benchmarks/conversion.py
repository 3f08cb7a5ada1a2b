"""What convert_layer_norm gains on whole models, and what a layer costs the host.

It needs timm and transformers.
"""

import copy
from collections.abc import Callable

import harness
import timm
import torch
import transformers
from model import images, stepper
from torch import Tensor, nn

import syncnorm

CHAIN, WIDTH = 50, 256


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.bert(tokens).last_hidden_state


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "BERT-base, 32 x 512": lambda: (Bert(), torch.randint(1000, (32, 512), device="cuda")),
    "ViT-S, 128 x 224²": lambda: (timm.create_model("vit_small_patch16_224"), images(128, 224)),
    "ConvNeXt-T, 128 x 224²": lambda: (timm.create_model("convnext_tiny"), images(128, 224)),
}


def kernel_time(step: harness.Call, steps: int = 3) -> float:
    """Microseconds in kernels. A library's model may wait for the GPU, which a graph cannot."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / steps


def measure(original: nn.Module, x: Tensor) -> dict[str, float]:
    """Milliseconds a step."""
    original = original.cuda().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    models = {"torch": original, "ours": syncnorm.convert_layer_norm(copy.deepcopy(original))}
    few = x[:2].double() if x.is_floating_point() else x[:2]
    exact, ours = (copy.deepcopy(model).double().eval()(few) for model in models.values())
    harness.check("the converted model", [ours], [exact], torch.float32)
    steps = {name: stepper(model, x) for name, model in models.items()}
    times = {f"{name}, wall": time for name, time in harness.wall_times(steps, rounds=15).items()}
    times |= {f"{name}, GPU": kernel_time(step) for name, step in steps.items()}
    return {name: time / 1000 for name, time in times.items()}


def host_times() -> dict[str, float]:
    """Microseconds per layer, on a tensor so small that the GPU waits for the host."""
    x = torch.randn(64, WIDTH, device="cuda", requires_grad=True)
    makers: dict[str, Callable[[], nn.Module]] = {
        "torch": lambda: nn.LayerNorm(WIDTH),
        "our module": lambda: syncnorm.FusedDropoutResidualLayerNorm(WIDTH),
        "converted": lambda: syncnorm.convert_layer_norm(nn.LayerNorm(WIDTH)),
    }
    chains = {name: nn.Sequential(*(make() for _ in range(CHAIN))) for name, make in makers.items()}
    steps = {name: stepper(chain.cuda(), x) for name, chain in chains.items()}
    return {name: time / CHAIN for name, time in harness.wall_times(steps).items()}


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.start(options)
    results = {f"{name}, ms": measure(*make()) for name, make in MODELS.items()}
    results["host us per layer"] = host_times()
    for label, times in results.items():
        harness.row("", list(times))
        harness.row(label, list(times.values()))
    harness.finish(options, results)


if __name__ == "__main__":
    main()

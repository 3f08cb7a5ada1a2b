"""Whether fuse_activations slows an eager step of models that it cannot capture in one piece.

It needs torchaudio and transformers.
"""

import copy
from collections.abc import Callable
from typing import Any

import harness
import torch
import torch.distributed as dist
import torchaudio
import torchvision
import transformers
from model import images, stepper
from torch import Tensor, nn

import syncnorm


class Detr(nn.Module):
    """DETR's layers, without its heads and position encodings."""

    def __init__(self) -> None:
        super().__init__()
        stages = list(torchvision.models.resnet50().children())[:-2]
        self.backbone = nn.Sequential(*stages, nn.Conv2d(2048, 256, 1))
        self.transformer = nn.Transformer(256, batch_first=True)
        self.queries = nn.Parameter(torch.randn(100, 256))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.backbone(x).flatten(2).transpose(1, 2)
        return self.transformer(tokens, self.queries.expand(len(x), -1, -1))


class HuggingFace(nn.Module):
    def __init__(self, config: transformers.PretrainedConfig) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state


class Conformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = torchaudio.models.Conformer(256, 4, 1024, 12, 31)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, torch.full((len(x),), x.shape[1], device=x.device))[0]


def resnet18() -> nn.Module:
    sizes: dict[str, Any] = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    return HuggingFace(transformers.ResNetConfig(layer_type="basic", **sizes))


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "DETR, 2 x 512²": lambda: (Detr(), images(2, 512)),
    "MobileViT, 8 x 256²": lambda: (HuggingFace(transformers.MobileViTConfig()), images(8, 256)),
    "Conformer, 8 x 200": lambda: (Conformer(), torch.randn(8, 200, 256, device="cuda")),
    "HF ResNet-18, 8 x 224²": lambda: (resnet18(), images(8, 224)),
    "HF ResNet-50, 8 x 224²": lambda: (HuggingFace(transformers.ResNetConfig()), images(8, 224)),
}


def measure(model: nn.Module, x: Tensor) -> dict[str, float]:
    """Milliseconds a step."""
    model = model.cuda().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = syncnorm.convert_sync_batchnorm(model, dist.group.WORLD)
    models = {"converted": model, "fused": syncnorm.fuse_activations(copy.deepcopy(model))}
    models["everywhere"] = syncnorm.fuse_activations(copy.deepcopy(model), everywhere=True)
    steps = {name: stepper(each, x) for name, each in models.items()}
    return {name: time / 1000 for name, time in harness.wall_times(steps, rounds=50).items()}


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.start(options)
    results = {name: measure(*make()) for name, make in MODELS.items()}
    harness.row("eager, ms", ["converted", "fused", "everywhere"])
    for label, times in results.items():
        harness.row(label, list(times.values()))
    harness.finish(options, results)


if __name__ == "__main__":
    main()

"""The kinds of job that synchronise their batch norms: each a model, a batch and a loss."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn


class Job(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of each rank's batch.


class HRNet(nn.Module):
    """HRNetV2-W18-Small, with the paper's head for segmentation."""

    def __init__(self) -> None:
        super().__init__()
        self.body = timm.create_model("hrnet_w18_small_v2", features_only=True, feature_location="")
        width = sum(self.body.feature_info.channels()[1:])
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 19, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        _, finest, *rest = self.body(images)
        resize = functools.partial(F.interpolate, size=finest.shape[2:], mode="bilinear")
        return self.head(torch.cat([finest, *map(resize, rest)], 1))


class CSPDetector(nn.Module):
    """YOLOv5-M's backbone, with a dense head on each of its last three levels."""

    def __init__(self) -> None:
        super().__init__()
        self.body = timm.create_model("cs3darknet_m", features_only=True, out_indices=(2, 3, 4))
        self.heads = nn.ModuleList(nn.Conv2d(c, 80, 1) for c in self.body.feature_info.channels())

    def forward(self, images: Tensor) -> list[Tensor]:
        return [head(level) for head, level in zip(self.heads, self.body(images), strict=True)]


def _torchvision(name: str, **options: Any) -> Callable[[], nn.Module]:
    return functools.partial(torchvision.models.get_model, name, **options)


JOBS = {
    "ResNet-50": Job(_torchvision("resnet50"), (64, 3, 224, 224)),
    "ResNeXt-50": Job(_torchvision("resnext50_32x4d"), (128, 3, 224, 224)),
    "MobileNetV2": Job(_torchvision("mobilenet_v2"), (128, 3, 224, 224)),
    "DeepLabV3": Job(_torchvision("deeplabv3_resnet50", weights_backbone=None), (4, 3, 512, 512)),
    "HRNet": Job(HRNet, (8, 3, 512, 1024)),
    "CSPDarknet": Job(CSPDetector, (16, 3, 640, 640)),
    "R3D-18": Job(_torchvision("r3d_18"), (8, 3, 16, 112, 112)),
}


def outputs_of(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [*(result.values() if isinstance(result, dict) else result)]


def labels_for(result: Any) -> list[Tensor]:
    """A random class for each sample, or for each pixel."""
    return [torch.randn_like(each).argmax(1) for each in outputs_of(result)]


def loss_of(result: Any, labels: list[Tensor]) -> Tensor:
    return torch.stack([*map(F.cross_entropy, outputs_of(result), labels)]).sum()

"""scikit-learn's handwritten digits (from the UCI repository), and a small net for them."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

HELD_OUT = 360


class Digits:
    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        data = load_digits()
        order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
        images = (torch.tensor(data.images)[order, None] / 16).to(device, dtype)
        labels = torch.tensor(data.target)[order].to(device)
        self.images, self.labels = images[HELD_OUT:], labels[HELD_OUT:]
        self.test_images, self.test_labels = images[:HELD_OUT], labels[:HELD_OUT]

    def batch(
        self, seed: int, step: int, size: int, rank: int = 0, ranks: int = 1
    ) -> tuple[Tensor, Tensor]:
        """A rank's share of a step's batch. The whole batch is the same for any number of ranks."""
        epoch, index = divmod(step, len(self.labels) // size)
        generator = torch.Generator().manual_seed(seed * 100_003 + epoch)
        order = torch.randperm(len(self.labels), generator=generator)
        chosen = order[index * size : (index + 1) * size].tensor_split(ranks)[rank]
        return self.images[chosen], self.labels[chosen]

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        guesses = model.eval()(self.test_images).argmax(1)
        model.train()
        return float((guesses == self.test_labels).float().mean())


def make_net(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(1, 16, 1), (16, 32, 2), (32, 32, 1)]:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


def share_of_loss(logits: Tensor, labels: Tensor, size: int, ranks: int) -> Tensor:
    """Scaled so that DDP's average over the ranks is the mean over the batch, for any split."""
    return F.cross_entropy(logits, labels, reduction="sum") * ranks / size

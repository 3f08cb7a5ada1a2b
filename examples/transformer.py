"""Trains a small transformer under DDP with the fused layer norm, on digits read row by row."""

import argparse

import job
import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import Digits, share_of_loss
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

from syncnorm import FusedDropoutResidualLayerNorm

WIDTH, HEADS, BATCH = 64, 4, 64


class Block(nn.Module):
    """Pre-norm: each fused layer ends one sublayer and normalises for the next.

    It also adds the bias of that sublayer's last linear layer, which so has none of its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        )
        self.after_attention, self.after_mlp = (
            FusedDropoutResidualLayerNorm(WIDTH, p=0.1, input_bias=True, prenorm=True)
            for _ in range(2)
        )

    def forward(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x, stream = self.after_attention(self.project(attended), stream)
        return self.after_mlp(self.mlp(x), stream)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.position = nn.Parameter(torch.randn(8, WIDTH) / 4)
        self.first_norm = FusedDropoutResidualLayerNorm(WIDTH, prenorm=True, residual_in_fp32=True)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor) -> Tensor:
        x, stream = self.first_norm(self.embed(images[:, 0]) + self.position)
        for block in self.blocks:
            x, stream = block(x, stream)
        return self.head(x.mean(1))


def train(steps: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)  # Each rank drops other elements. DDP evens out the weights.
    data, net = Digits(device), Transformer().to(device)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for step in trange(steps, disable=rank != 0):
        images, labels = data.batch(0, step, BATCH, rank, ranks)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = share_of_loss(model(images), labels, BATCH, ranks)
        loss.backward()
        optimizer.step()
        schedule.step()
    if rank == 0:
        print(f"held-out accuracy: {data.accuracy(net):.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    with job.join() as device:
        train(steps, device)


if __name__ == "__main__":
    main()

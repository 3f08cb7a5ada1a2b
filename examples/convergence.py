"""Compares training on all ranks with one process that has the whole batch. Run under torchrun.

In float64, syncnorm must follow that process step by step, and batch norm without
synchronisation must not. In lower precision, rounding sends any two runs apart, so held-out
accuracy is compared over several seeds.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import job
import torch
import torch.distributed as dist
from digits import Digits, make_net, share_of_loss
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import syncnorm

TOLERANCE = 1e-6
ACCURACY_BATCH = 32


class Run(NamedTuple):
    losses: Tensor
    state: Tensor
    accuracy: float


def train(
    kind: str, dtype: torch.dtype, seed: int, steps: int, size: int, device: torch.device
) -> Run:
    """`kind` is "one process", "syncnorm" or "unsynchronised"."""
    is_alone = kind == "one process"
    rank, ranks = (0, 1) if is_alone else (dist.get_rank(), dist.get_world_size())
    stored = torch.float32 if dtype == torch.bfloat16 else dtype
    data, net = Digits(device, stored), make_net(seed).to(device, stored)
    if kind == "syncnorm":
        net = syncnorm.convert_sync_batchnorm(net)
    model = net if is_alone else DistributedDataParallel(net, broadcast_buffers=False)
    optimizer = torch.optim.SGD(net.parameters(), lr=min(0.05, size / 1000), momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for step in range(steps):
        images, labels = data.batch(seed, step, size, rank, ranks)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = share_of_loss(model(images), labels, size, ranks)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach() / ranks)
    curve = torch.stack(losses)
    if not is_alone:
        dist.all_reduce(curve)
    state = torch.cat([value.flatten().double() for value in net.state_dict().values()])
    return Run(curve.cpu(), state.cpu(), data.accuracy(net))


def compare(options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    size = options.samples_per_rank * dist.get_world_size()
    kinds = "one process", "syncnorm", "unsynchronised"
    runs = {kind: train(kind, torch.float64, 0, options.steps, size, device) for kind in kinds}
    reference = runs["one process"]
    gaps = {
        kind: {
            "loss": float((runs[kind].losses - reference.losses).abs().max()),
            "weights": float((runs[kind].state - reference.state).abs().max()),
        }
        for kind in kinds[1:]
    }

    def accuracy(kind: str, seed: int) -> float:
        dtype = getattr(torch, options.dtype)
        return train(kind, dtype, seed, options.accuracy_steps, ACCURACY_BATCH, device).accuracy

    ours = [accuracy("syncnorm", seed) for seed in range(options.seeds)]
    seeds = range(options.reference_seeds if dist.get_rank() == 0 else 0)  # Only rank 0 reports.
    accuracies = {"one process": [accuracy("one process", s) for s in seeds], "syncnorm": ours}
    curves = {kind: run.losses.tolist() for kind, run in runs.items()}
    return {
        "ranks": dist.get_world_size(),
        "backend": dist.get_backend(),
        "losses": curves,
        "gaps": gaps,
        "accuracy": accuracies,
    }


def draw(results: dict[str, Any], samples: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    styles = {"one process": ("0.75", 5), "syncnorm": ("C0", 1.5), "unsynchronised": ("C3", 1)}
    reference = torch.tensor(results["losses"]["one process"], dtype=torch.float64)
    for kind, (colour, width) in styles.items():
        losses = torch.tensor(results["losses"][kind], dtype=torch.float64)
        left.plot(losses, color=colour, linewidth=width, label=kind)
        if kind != "one process":
            right.semilogy((losses - reference).abs().clamp(min=1e-17), color=colour)
    left.set(xlabel="step", ylabel="loss")
    left.legend()
    right.set(xlabel="step", ylabel="distance from one process")
    figure.suptitle(f"Digits in float64, {results['ranks']} ranks of {samples} samples each")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="of the float64 runs")
    parser.add_argument("--samples-per-rank", type=int, default=2, help="in the float64 runs")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--accuracy-steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=3, help="accuracy runs with syncnorm")
    parser.add_argument("--reference-seeds", type=int, default=5, help="and in one process")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--plot", type=Path, help="draw the loss curves here")
    options = parser.parse_args()
    if min(options.seeds, options.reference_seeds, options.steps, options.samples_per_rank) < 1:
        parser.error("steps, samples and seeds must be at least 1")
    with job.join() as device:
        results, rank = compare(options, device), dist.get_rank()
    if rank != 0:
        return
    for kind, gap in results["gaps"].items():
        print(f"{kind}: losses within {gap['loss']:.1e}, weights within {gap['weights']:.1e}")
    for kind, values in results["accuracy"].items():
        print(f"{kind}, {options.dtype}: accuracy {', '.join(f'{value:.2%}' for value in values)}")
    if options.json:
        options.json.write_text(json.dumps(results))
    if options.plot:
        draw(results, options.samples_per_rank, options.plot)
    if not all(gap <= TOLERANCE for gap in results["gaps"]["syncnorm"].values()):
        sys.exit(f"syncnorm does not follow one process to {TOLERANCE}")


if __name__ == "__main__":
    main()

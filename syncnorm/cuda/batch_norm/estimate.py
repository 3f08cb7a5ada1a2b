"""Estimates how long batch norm's kernels take with a tiling, and picks the quickest."""

from math import hypot, inf
from typing import NamedTuple

from ..runtime.gpu import Gpu
from ..runtime.sizes import ceil_div


class Tiles(NamedTuple):
    """One way to cut a tensor's channels into tiles."""

    width: int
    channels: int
    folded_channels: int  # Of all tiles together.
    steps: int  # Vectors per thread if one block takes the whole tile.
    line_waste: float = 0  # What a tile's cache lines hold of other tiles, over its own.
    sector_waste: float = 0


class Costs(NamedTuple):
    """In microseconds, of a forward and a backward kernel together."""

    passes: int  # Over the tensor.
    wave: dict[str, float]  # By walk: starting and finishing a GPU-full of blocks,
    step: dict[str, float]  # and a thread's wait for one vector.
    line: float  # The shares of the two wastes that cost memory time.
    sector: float
    crowding: float  # Leaving no room for the next kernel's early start.
    channel: float  # A block working out one channel's values.
    sharing: float = 0  # Blocks that share a tile finding the last of them,
    partial: float = 0  # which then adds up each partial sum.


# Fitted to timings of all tilings of some 180 shapes, on an H100 and an H200.
SUMMING = Costs(
    passes=3,
    wave={"columns": 5.1, "planes": 3.5, "ragged_planes": 3.5},
    step={"columns": 0.27, "planes": 0.31, "ragged_planes": 0.84},
    line=0.14,
    sector=0.07,
    crowding=0.22,
    channel=0.0005,
    sharing=1.6,
    partial=0.0004,
)
WRITING = Costs(
    passes=5,
    wave={"columns": 0.84, "planes": 0.77, "ragged_planes": 0.77},
    step={"columns": 0.42, "planes": 1.3, "ragged_planes": 1.6},
    line=0.2,
    sector=0.33,
    crowding=1.2,
    channel=0.005,
)


class Choice(NamedTuple):
    us: float
    tiles: Tiles
    splits: int  # Blocks that share a tile.


def quickest(
    costs: Costs,
    walk: str,
    blocks_per_sm: int,
    options: list[Tiles],
    channels: int,
    tensor_bytes: float,
    gpu: Gpu,
) -> Choice:
    wave_us, step_us = costs.wave[walk], costs.step[walk]
    room, best = blocks_per_sm * gpu.multiprocessors, (inf, options[0], 1)
    for tiles in options:
        count = ceil_div(tiles.folded_channels, tiles.channels)
        folds = tiles.folded_channels // channels
        waste = costs.line * tiles.line_waste + costs.sector * tiles.sector_waste
        memory_us = costs.passes * tensor_bytes / gpu.bandwidth * (1 + waste)
        for splits in _splittings(room // count, tiles.steps):
            blocks, steps = count * splits, ceil_div(tiles.steps, splits)
            waves = ceil_div(blocks, room)
            us = waves * wave_us + hypot(memory_us, waves * steps * step_us)
            us += costs.crowding * (2 * blocks > room)
            us += costs.channel * tiles.channels * ceil_div(blocks, gpu.multiprocessors)
            if splits * folds > 1:
                us += costs.sharing + costs.partial * min(tiles.channels, channels) * splits * folds
            if us < best[0]:
                best = us, tiles, splits
    return Choice(*best)


def _splittings(most: int, steps: int) -> set[int]:
    """Alone, or filling all, half or a quarter of the GPU, with at least 2, 4 or 8 steps each."""
    return {1, *(min(most // part, ceil_div(steps, 2 * part)) or 1 for part in (1, 2, 4))}

"""How a batch norm's tensor is shared out over the GPU: a pure rule on shape and GPU.

It lists the walks and tiles of channels that a shape allows, and estimates how long each takes.
"""

import functools
from collections.abc import Iterator
from math import gcd, hypot, inf
from typing import NamedTuple

from ..._cuda.gpu import Gpu, ceil_div

THREADS = 256
COLUMNS_BLOCKS = 2  # Blocks per multiprocessor. Per-lane channels need twice the registers.
PLANES_BLOCKS = 4
MAX_TILE_CHANNELS = 256  # Shared memory for per-channel values.
MAX_SPANS = 1000  # Each has a counter in scratch memory.
_FEW_ROWS = 16  # Per folded copy of a channel: too few to pay for working out its values again.
_OUTER_BITS = 6  # Channels-last tensors that agree in so many leading bits share a choice.
_LINE_VECTORS, _SECTOR_VECTORS = 8, 2


class Geometry(NamedTuple):
    """The struct of kernels/batch_norm/walk.cuh, in its order."""

    total: int  # Elements.
    row_length: int  # Elements of one outer index, or of several folded into whole vectors.
    inner: int
    channels: int
    folded_channels: int  # What the tiles cover: each channel once per folded row.
    tile_channels: int
    span_channels: int  # Whole tiles, whose partial sums one block adds up.
    width: int  # Threads side by side: on a row of the tile, or on one channel's planes.
    steps: int  # Vectors per thread, at most.
    plane_vectors: int = 0  # Planes only: the most vectors that a plane touches,
    channel_vectors: int = 0  # that, times the planes of a channel,
    magic: int = 0  # and a multiplier and shift that divide by plane_vectors.
    shift: int = 0


class Tiling(NamedTuple):
    walk: str
    tiles: int
    splits: int  # Blocks that share a tile.
    geometry: Geometry

    @property
    def partial_bytes(self) -> int:
        g = self.geometry
        is_shared = self.splits > 1 or g.folded_channels > g.channels
        return 16 * g.folded_channels * self.splits if is_shared else 0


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
    channel: float  # A block working out one channel's values.
    crowding: float = 0  # Leaving no room for the next kernel's early start.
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


class _Walk(NamedTuple):
    name: str
    blocks_per_sm: int
    row_length: int
    tiles: list[Tiles]
    division: tuple[int, ...] = ()


def choose(outer: int, channels: int, inner: int, lanes: int, gpu: Gpu) -> tuple[Tiling, Tiling]:
    """For a dense [outer][channels][inner] tensor with `lanes` elements to a vector: the tiling of
    the kernels that sum, and of those that write. They have the same walk, for the open bits."""
    spare_bits = outer.bit_length() - _OUTER_BITS
    if inner != 1 or outer <= 2 * _FEW_ROWS * lanes or spare_bits <= 0:
        return _choose(outer, channels, inner, lanes, gpu)
    summing, writing = _choose(outer >> spare_bits << spare_bits, channels, inner, lanes, gpu)
    return _with_rows(summing, outer), _with_rows(writing, outer)


def _with_rows(tiling: Tiling, outer: int) -> Tiling:
    """The same columns, over a few more rows."""
    g = tiling.geometry
    rows = ceil_div(outer, g.row_length // g.channels)
    steps = ceil_div(rows, THREADS // g.width * tiling.splits)
    return Tiling(*tiling[:3], Geometry(outer * g.channels, *g[1:8], steps))


@functools.lru_cache(1024)
def _choose(outer: int, channels: int, inner: int, lanes: int, gpu: Gpu) -> tuple[Tiling, Tiling]:
    total, walks = outer * channels * inner, []
    if inner <= THREADS:  # A block can then take a row of the fewest planes that are whole vectors.
        walks.append(_columns(outer, channels, inner, lanes))
    if not walks or (inner >= 4 * lanes and total < 2**31):  # Only planes have a limit on size.
        walks.append(_planes(outer, channels, inner, lanes))

    options = []
    for walk in walks:
        work = walk.name, walk.blocks_per_sm, walk.tiles, channels, 16 * total / lanes, gpu
        summing, writing = quickest(SUMMING, *work), quickest(WRITING, *work)
        options.append((summing.us + writing.us, walk, summing, writing))
    _, walk, summing, writing = min(options)

    def tiling(tiles: Tiles, splits: int) -> Tiling:
        span_channels = tiles.channels * ceil_div(channels, tiles.channels * MAX_SPANS)
        sizes = total, walk.row_length, inner, channels, tiles.folded_channels, tiles.channels
        work = span_channels, tiles.width, ceil_div(tiles.steps, splits)
        count = ceil_div(tiles.folded_channels, tiles.channels)
        return Tiling(walk.name, count, splits, Geometry(*sizes, *work, *walk.division))

    return tiling(summing.tiles, summing.splits), tiling(writing.tiles, writing.splits)


def _columns(outer: int, channels: int, inner: int, lanes: int) -> _Walk:
    fold = lanes // gcd(channels * inner, lanes)  # So many rows together start on a vector.
    row_vectors = fold * channels * inner // lanes
    fits_a_block = channels <= MAX_TILE_CHANNELS and row_vectors <= THREADS
    if outer <= _FEW_ROWS * fold and not fits_a_block:
        fold = 1
    rows = ceil_div(outer, fold)

    def tiles(width: int, tile_channels: int, folded: int) -> Tiles:
        steps, step = ceil_div(rows, THREADS // width), gcd(width, row_vectors)
        if width == row_vectors:
            return Tiles(width, tile_channels, folded, steps)
        wasted = ((size - gcd(size, step)) / width for size in (_LINE_VECTORS, _SECTOR_VECTORS))
        return Tiles(width, tile_channels, folded, steps, *wasted)

    found = [tiles(*size, fold * channels) for size in _column_sizes(fold * channels, inner, lanes)]
    if fits_a_block:  # It takes whole rows, and adds up the folds.
        found.append(tiles(row_vectors, channels, channels))
    return _Walk("columns", COLUMNS_BLOCKS, fold * channels * inner, found)


def _column_sizes(channels: int, inner: int, lanes: int) -> Iterator[tuple[int, int]]:
    """Tiles' vectors and channels, from the fewest channels that are whole vectors."""
    tile_channels = lanes // gcd(inner, lanes)
    while tile_channels <= MAX_TILE_CHANNELS and tile_channels * inner <= THREADS * lanes:
        yield tile_channels * inner // lanes, tile_channels
        tile_channels *= 2
        if tile_channels > channels:
            return


def _planes(outer: int, channels: int, inner: int, lanes: int) -> _Walk:
    division = plane_vectors, channel_vectors, *_ = _plane_division(outer, inner, lanes)
    astride = _LINE_VECTORS - gcd(_LINE_VECTORS, plane_vectors)
    found = []
    for teams in (1, 2, 4, 8, 16):
        width = THREADS // teams
        steps = ceil_div(channel_vectors, width)
        found.append(Tiles(width, teams, channels, steps, astride / min(width, plane_vectors)))
    name = "ragged_planes" if inner % lanes else "planes"
    return _Walk(name, PLANES_BLOCKS, channels * inner, found, division)


def _plane_division(outer: int, inner: int, lanes: int) -> tuple[int, int, int, int]:
    """`Geometry`'s fields from plane_vectors to shift."""
    plane_vectors = ceil_div(inner + lanes - gcd(inner, lanes), lanes)
    if outer * plane_vectors >= 2**31:
        raise ValueError(
            f"input has {outer * inner} elements in each channel, which is 32 GiB or more: "
            "convert it to channels-last, which has no such limit"
        )
    shift = (plane_vectors - 1).bit_length()
    magic = (2**32 * (2**shift - plane_vectors)) // plane_vectors + 1
    return plane_vectors, outer * plane_vectors, magic, shift

"""How a batch norm's tensor is shared out over the GPU: a pure rule on shape and GPU size."""

from collections.abc import Iterator
from math import gcd, hypot, isqrt
from typing import NamedTuple

from ..runtime.arguments import Int32, Int64, UInt32

THREADS = 256
COLUMNS_BLOCKS = 2  # Blocks per multiprocessor. Per-lane channels need twice the registers.
PLANES_BLOCKS = 4
MAX_TILE_CHANNELS = 256  # Shared memory for per-channel values.
MAX_SPANS = 1000  # Each has a counter in scratch memory.
_FEW_ROWS = 16  # Per folded copy of a channel: too few to pay for working out its values again.
_LINE_VECTORS = 8  # Narrower tiles waste cache lines; wider ones leave more partial sums.
_MAX_SMALL_PLANE = 256  # Up to here, a plane's ragged ends cost more than per-lane channels.

# Microseconds over the four kernels, fitted on an H100. Only their ratios matter.
_MEMORY_US = 0.0056  # Moving one vector per multiprocessor.
_STEP_US = {"columns": 0.5, "planes": 1.3, "ragged_planes": 1.3}  # A thread waiting for one vector.
_WAVE_US = 6.0  # Starting and finishing a GPU-full of blocks.
_SHARING_US = 1.7  # Blocks that share a tile finding the last of them,
_PARTIAL_US = 0.0007  # which then adds up each partial sum.


class Geometry(NamedTuple):
    """The struct of kernels/batch_norm/walk.cuh."""

    total: Int64  # Elements.
    row_length: Int64  # Elements of one outer index, or of several folded into whole vectors.
    inner: Int64
    channels: Int32
    folded_channels: Int32  # What the tiles cover: each channel once per folded row.
    tile_channels: Int32
    span_channels: Int32  # Whole tiles, whose partial sums one block adds up.
    width: Int32  # Threads side by side: on a row of the tile, or on one channel's planes.
    steps: Int32  # Vectors per thread, at most.
    plane_vectors: UInt32 = 0  # Planes only: the most vectors that a plane touches,
    channel_vectors: UInt32 = 0  # that, times the planes of a channel,
    magic: UInt32 = 0  # and a multiplier and shift that divide by plane_vectors.
    shift: UInt32 = 0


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


class _Tiles(NamedTuple):
    width: int
    tile_channels: int
    folded_channels: int
    steps: int  # Vectors per thread if one block takes the whole tile.


def choose(outer: int, channels: int, inner: int, lanes: int, multiprocessors: int) -> Tiling:
    """For a dense [outer][channels][inner] tensor with `lanes` elements to a vector."""
    total, row_length = outer * channels * inner, channels * inner
    division: tuple[int, ...] = ()
    if inner < 4 * lanes or (inner <= _MAX_SMALL_PLANE and inner % (_LINE_VECTORS * lanes)):
        walk, blocks = "columns", multiprocessors * COLUMNS_BLOCKS
        fold = lanes // gcd(row_length, lanes)  # So many rows together start on a vector.
        if outer <= _FEW_ROWS * fold and not _fits_a_block(fold, channels, inner, lanes):
            fold = 1
        row_length *= fold
        tilings = _column_tilings(_ceil_div(outer, fold), fold, channels, inner, lanes)
    else:
        walk = "ragged_planes" if inner % lanes else "planes"
        blocks = multiprocessors * PLANES_BLOCKS
        division = _plane_division(outer, inner, lanes)
        tilings = (
            _Tiles(THREADS // teams, teams, channels, _ceil_div(division[1], THREADS // teams))
            for teams in (1, 2, 4, 8, 16)
        )

    memory_us, step_us = _MEMORY_US * total / lanes / multiprocessors, _STEP_US[walk]
    options = []
    for tiling in tilings:
        options.append(_share_out(tiling, blocks, memory_us, step_us))
        if options[-1][0] < _WAVE_US + memory_us + _SHARING_US:
            break  # The rest have larger tiles, so they must share them or take more steps.
    _, tiles, splits, (width, tile_channels, folded, steps) = min(options)
    span_channels = tile_channels * _ceil_div(channels, tile_channels * MAX_SPANS)
    sizes = total, row_length, inner, channels, folded, tile_channels, span_channels
    return Tiling(walk, tiles, splits, Geometry(*sizes, width, _ceil_div(steps, splits), *division))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _share_out(
    tiling: _Tiles, blocks: int, memory_us: float, step_us: float
) -> tuple[float, int, int, _Tiles]:
    """The estimated time, the tiles, and the number of blocks per tile that gives that time."""
    _, tile_channels, folded, steps = tiling
    tiles = _ceil_div(folded, tile_channels)
    waves = _ceil_div(tiles, blocks)
    alone = waves * _WAVE_US + hypot(memory_us, waves * steps * step_us)
    # Beyond the square root, another block costs more in partial sums than it saves in steps.
    useful = isqrt(int(steps * step_us / (tile_channels * _PARTIAL_US)))
    splits = min(blocks // tiles, steps // 2, useful)
    if splits > 1:
        shared = _WAVE_US + hypot(memory_us, _ceil_div(steps, splits) * step_us)
        shared += _SHARING_US + _PARTIAL_US * tile_channels * splits
        if shared < alone:
            return shared, tiles, splits, tiling
    return alone, tiles, 1, tiling


def _fits_a_block(fold: int, channels: int, inner: int, lanes: int) -> bool:
    row_vectors, rest = divmod(fold * channels * inner, lanes)
    return channels <= MAX_TILE_CHANNELS and row_vectors <= THREADS // 2 and not rest


def _column_tilings(
    rows: int, fold: int, channels: int, inner: int, lanes: int
) -> Iterator[_Tiles]:
    def tiling(width: int, tile_channels: int, folded: int) -> _Tiles:
        return _Tiles(width, tile_channels, folded, _ceil_div(rows, THREADS // width))

    # The fewest channels that are whole vectors.
    unit_channels = lanes // gcd(inner, lanes)
    unit_vectors = unit_channels * inner // lanes
    row_vectors = fold * channels * inner // lanes
    if _fits_a_block(fold, channels, inner, lanes) and (fold > 1 or row_vectors % _LINE_VECTORS):
        # Tiles would straddle cache lines. A block can take whole rows, and add up the folds.
        if fold == inner == 1:
            yield from (tiling(n, n * lanes, channels) for n in (4, 6) if row_vectors % n == 0)
        yield tiling(row_vectors, channels, channels)
        return

    units = _ceil_div(_LINE_VECTORS, unit_vectors)
    while units * unit_vectors <= THREADS and units * unit_channels <= MAX_TILE_CHANNELS:
        yield tiling(units * unit_vectors, units * unit_channels, fold * channels)
        units *= 2


def _plane_division(outer: int, inner: int, lanes: int) -> tuple[int, int, int, int]:
    """`Geometry`'s fields from plane_vectors to shift."""
    plane_vectors = _ceil_div(inner + lanes - gcd(inner, lanes), lanes)
    if outer * plane_vectors >= 2**31:
        raise ValueError(
            f"input has {outer * inner} elements in each channel, which is 32 GiB or more: "
            "convert it to channels-last, which has no such limit"
        )
    shift = (plane_vectors - 1).bit_length()
    magic = (2**32 * (2**shift - plane_vectors)) // plane_vectors + 1
    return plane_vectors, outer * plane_vectors, magic, shift

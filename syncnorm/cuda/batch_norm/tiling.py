"""How a batch norm's tensor is shared out over the GPU: a pure rule on shape and GPU."""

import functools
from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from ..runtime.arguments import Int32, Int64, UInt32
from ..runtime.gpu import Gpu
from ..runtime.sizes import ceil_div
from .estimate import SUMMING, WRITING, Tiles, quickest

THREADS = 256
COLUMNS_BLOCKS = 2  # Blocks per multiprocessor. Per-lane channels need twice the registers.
PLANES_BLOCKS = 4
MAX_TILE_CHANNELS = 256  # Shared memory for per-channel values.
MAX_SPANS = 1000  # Each has a counter in scratch memory.
_FEW_ROWS = 16  # Per folded copy of a channel: too few to pay for working out its values again.
_OUTER_BITS = 6  # Channels-last tensors that agree in so many leading bits share a choice.
_LINE_VECTORS, _SECTOR_VECTORS = 8, 2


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

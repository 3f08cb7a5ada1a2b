"""How a batch norm's tensor is shared out over the GPU: a pure rule on shape and GPU size."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

THREADS = 256
COLUMNS_BLOCKS = 2  # Blocks per multiprocessor. Per-lane channels need twice the registers.
PLANES_BLOCKS = 4
MAX_TILE_CHANNELS = 256  # Shared memory for per-channel values.
_MIN_TILE_VECTORS = 8  # A row of a tile fills a cache line; wider tiles mean more partial sums.
_MAX_SMALL_PLANE = 256  # Up to here, a plane's ragged ends cost more than per-lane channels.
_MIN_STEPS = 2  # Vectors per thread below which more blocks only add to the reduction.
_FULL_ENOUGH = 0.9  # The share of the GPU from which a simpler plan beats a fuller one.


class Geometry(NamedTuple):
    """The struct of kernels/walk.cuh."""

    total: int  # Elements.
    row_length: int  # Elements of one outer index, or of several folded into whole vectors.
    inner: int
    channels: int
    folded_channels: int  # What the tiles cover: each channel once per folded row.
    tile_channels: int
    width: int  # Threads side by side: on a row of the tile, or on one channel's planes.
    steps: int  # Vectors per thread, at most.
    plane_vectors: int = 0  # Planes only: the most vectors that a plane touches,
    channel_vectors: int = 0  # that, times the planes of a channel,
    magic: int = 0  # and a multiplier and shift that divide by plane_vectors.
    shift: int = 0
    unused: int = 0


class Plan(NamedTuple):
    walk: str
    tiles: int
    splits: int  # Blocks that share a tile.
    geometry: Geometry

    @property
    def partial_bytes(self) -> int:
        g = self.geometry
        is_shared = self.splits > 1 or g.folded_channels > g.channels
        return 16 * g.folded_channels * self.splits if is_shared else 0


def plan(outer: int, channels: int, inner: int, lanes: int, multiprocessors: int) -> Plan:
    """For a dense [outer][channels][inner] tensor with `lanes` elements to a vector."""
    is_ragged = inner % (8 * lanes) != 0
    if inner < 4 * lanes or (inner <= _MAX_SMALL_PLANE and is_ragged):
        options = _columns(outer, channels, inner, lanes, multiprocessors * COLUMNS_BLOCKS)
    else:
        options = _planes(outer, channels, inner, lanes, multiprocessors * PLANES_BLOCKS)
    return _choose(options)


def _choose(options: Iterator[tuple[float, Plan]]) -> Plan:
    best = next(options)
    while best[0] < _FULL_ENOUGH and (option := next(options, None)):
        best = max(best, option, key=lambda each: each[0])
    return best[1]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _share_out(tiles: int, steps: int, blocks: int) -> tuple[int, float]:
    """The blocks per tile, and the share of the GPU that is then busy."""
    splits = max(1, min(blocks // tiles, steps // _MIN_STEPS))
    waves = _ceil_div(tiles * splits, blocks)  # Each starts up anew.
    return splits, tiles * splits / (waves * blocks) / (1 + 0.05 * (waves - 1))


def _columns(outer: int, channels: int, inner: int, lanes: int, blocks: int) -> Iterator[tuple[float, Plan]]:
    # Rows are folded together until each starts on a vector, and a tile is whole vectors too.
    fold = lanes // gcd(channels * inner, lanes)
    row_length, rows = fold * channels * inner, _ceil_div(outer, fold)
    unit_channels = lanes // gcd(inner, lanes)
    unit_vectors = unit_channels * inner // lanes

    def tiling(width: int, tile_channels: int, folded: int) -> tuple[float, Plan]:
        tiles, block_rows = _ceil_div(folded, tile_channels), THREADS // width
        steps = _ceil_div(rows, block_rows)
        splits, busy = _share_out(tiles, steps, blocks)
        busy *= folded / (tiles * tile_channels) * min(rows, block_rows) * width / THREADS
        sizes = outer * channels * inner, row_length, inner, channels, folded, tile_channels
        geometry = Geometry(*sizes, width, _ceil_div(steps, splits))
        return busy, Plan("columns", tiles, splits, geometry)

    # Rows that do not fill whole tiles are best taken whole, with the block adding up the folds.
    row_vectors = row_length // lanes
    if (
        channels <= MAX_TILE_CHANNELS
        and row_vectors <= THREADS // 2
        and (fold > 1 or row_vectors % _MIN_TILE_VECTORS)
    ):
        yield tiling(row_vectors, channels, channels)
        return

    units = _ceil_div(_MIN_TILE_VECTORS, unit_vectors)
    while units * unit_vectors <= THREADS and units * unit_channels <= MAX_TILE_CHANNELS:
        yield tiling(units * unit_vectors, units * unit_channels, fold * channels)
        units *= 2


def _planes(outer: int, channels: int, inner: int, lanes: int, blocks: int) -> Iterator[tuple[float, Plan]]:
    plane_vectors = _ceil_div(inner + lanes - gcd(inner, lanes), lanes)
    channel_vectors = outer * plane_vectors
    if channel_vectors >= 2**31:
        raise ValueError(
            f"input has {outer * inner} elements in each channel, which is 32 GiB or more: "
            "convert it to channels-last, which has no such limit"
        )
    walk = "ragged_planes" if inner % lanes else "planes"
    shift = (plane_vectors - 1).bit_length()
    magic = (2**32 * (2**shift - plane_vectors)) // plane_vectors + 1
    sizes = outer * channels * inner, channels * inner, inner, channels, channels
    for teams in (1, 2, 4, 8, 16):
        width, tiles = THREADS // teams, _ceil_div(channels, teams)
        splits, busy = _share_out(tiles, _ceil_div(channel_vectors, width), blocks)
        busy *= channels / (tiles * teams) * min(1, channel_vectors / width)
        steps = _ceil_div(channel_vectors, width * splits)
        geometry = Geometry(*sizes, teams, width, steps, plane_vectors, channel_vectors, magic, shift)
        yield busy, Plan(walk, tiles, splits, geometry)

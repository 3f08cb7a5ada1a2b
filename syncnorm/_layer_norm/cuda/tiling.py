"""How a layer norm's rows are shared out over threads: a pure rule on width and types.

Its preferences come from timings of some 180 widths and types, on an H100 and an H200.
"""

from math import gcd
from typing import NamedTuple

from ..._cuda.gpu import Gpu, ceil_div

_WARP = 32
_FORWARD_BLOCK, _BACKWARD_BLOCK = 128, 256
_MOST_THREADS = 512  # Of a block. Larger ones leave a multiprocessor idle at their barriers.
_REGISTERS = 1 << 16  # Of a multiprocessor.
_DATA_REGISTERS = 72  # Backward: of a thread's 128, those that can hold the row and the sums,
_FEW_DATA_REGISTERS = 24  # and of 64, in a light call.
_MOST_COLUMNS = 32  # Backward, of a thread. With more, it spills wherever its sums are.
_OTHER_SHARED_BYTES = 24 << 10  # Backward: what an SM's blocks need besides their threads' sums.
_SEGMENT_COLUMNS = 2048  # Backward, of a row that is too wide for a block or a cluster.
_PEELED_FROM = 1025  # The width from which peeling beats loading 16-bit elements one by one.


class Row(NamedTuple):
    width: int
    lanes: int  # Of a vector,
    pieces: int  # which is moved in so many loads.
    is_light: bool  # No residual or dropout takes registers.
    is_peeled: bool = False  # Then `width` is that of its body: see kernels/layer_norm/row.cuh.

    @classmethod
    def of(cls, width: int, lanes: int, aligned: bool, residual: bool, dropout: bool) -> "Row":
        pieces = lanes // gcd(width, lanes) if aligned else lanes
        is_light = not (residual or dropout)
        # Dropout draws for whole vectors of columns, which those of a peeled row straddle.
        if aligned and not dropout and pieces == 8 and width >= _PEELED_FROM:
            return cls((width // lanes - 1) * lanes, lanes, 1, is_light, is_peeled=True)
        return cls(width, lanes, pieces, is_light)

    @property
    def vectors(self) -> int:
        return ceil_div(self.width, self.lanes)


class Held(NamedTuple):
    """What a thread holds in backward for each of its columns."""

    row_bytes: int
    sums: int
    sum_bytes: int


class Tiling(NamedTuple):
    """`row_threads` threads hold `chunks` vectors each: a row, or one of its segments."""

    row_threads: int
    chunks: int
    block_rows: int
    registers: int  # Of a thread.
    segmented: bool = False  # The segments are read twice.
    cluster: int = 1  # Backward: the blocks that hold a row's segments at once.
    shared_sums: int = 0  # Backward: parameters whose sums are in shared memory, not registers,
    shared_bytes: int = 0  # and the room that they take in a block.

    @property
    def threads(self) -> int:
        return self.row_threads * self.block_rows

    @property
    def blocks_per_sm(self) -> int:
        return _REGISTERS // self.registers // self.threads

    def segments(self, row: Row) -> int:
        return ceil_div(row.vectors, self.row_threads * self.chunks)

    def fullness(self, row: Row) -> float:
        """The share of a multiprocessor's registers that work on a row's vectors."""
        resident = self.threads * self.blocks_per_sm * self.registers / _REGISTERS
        return resident * row.vectors / (self.segments(row) * self.row_threads * self.chunks)

    def backward_blocks(self, row: Row, rows: int, resident: int) -> int:
        """For each segment. Peeled rows need whole periods of blocks, or a block for each row."""
        period = row.lanes if row.is_peeled else 1
        periods = min(ceil_div(rows, self.block_rows * period), max(1, resident // period))
        return min(rows, periods * period)

    def column_bounds(self, row: Row) -> tuple[int, int]:
        """The least and most columns of a segment, rounded to what one load of all threads moves,
        so that similar widths share a kernel."""
        segment = self.row_threads * self.chunks * row.lanes
        step = self.row_threads * row.lanes // (row.pieces if self.row_threads <= _WARP else 1)
        last = (row.width - 1) % segment + 1
        return last // step * step, min(segment, ceil_div(row.width, step) * step)


def _fit(row: Row, chunks: int, block: int, registers: int) -> Tiling:
    """A row's threads are a power of two within a warp, or whole warps."""
    needed = ceil_div(row.vectors, chunks)
    threads = 1 << (needed - 1).bit_length() if needed <= _WARP else ceil_div(needed, _WARP) * _WARP
    return Tiling(threads, chunks, max(1, block // threads), registers)


def _is_usable(tiling: Tiling, row: Row, is_forward: bool) -> bool:
    if tiling.chunks == 1:  # With several warps, that is too little work between two barriers.
        return tiling.row_threads <= _WARP
    # A row's threads must move 32 bytes with each piece, and a few must not take many turns.
    per_chunk = 2 / 3 if is_forward and row.pieces == 1 else 2
    return max(2 * row.pieces, per_chunk * tiling.chunks) <= tiling.row_threads <= _MOST_THREADS


def forward_tiling(row: Row) -> Tiling:
    if row.vectors > 4 * _MOST_THREADS:
        threads = 320 if row.vectors <= 2 * 4 * 320 else _MOST_THREADS  # Two well-filled segments.
        return Tiling(threads, 4, 1, 64, segmented=True)

    def speed(tiling: Tiling) -> float:
        return min(0.85, tiling.fullness(row) * (0.8 if tiling.blocks_per_sm < 3 else 1))

    # Vectors per thread, best first. More of them share the cost of the two sums over the row.
    order = (4, 3, 5, 6, 2, 1) if row.is_light else (2, 3, 4, 1)
    tilings = [_fit(row, chunks, _FORWARD_BLOCK, 64 if chunks <= 4 else 80) for chunks in order]
    return max((each for each in tilings if _is_usable(each, row, is_forward=True)), key=speed)


def backward_tiling(row: Row, held: Held, gpu: Gpu) -> Tiling:
    tilings = _by_cluster(row, held, gpu, _MOST_THREADS)
    if not tilings:
        segment = row._replace(width=_SEGMENT_COLUMNS, is_light=False)
        return backward_tiling(segment, held, gpu)._replace(segmented=True)
    first = tilings[0]
    if not (first.shared_sums and first.chunks >= 4 and first.blocks_per_sm == 1):
        return first
    # A larger cluster of small blocks is quicker. Only aligned rows gain from more than one step.
    smaller = _by_cluster(row, held, gpu, _BACKWARD_BLOCK)
    smaller = smaller[:1] if row.is_peeled or row.pieces > 1 else smaller
    return max(smaller, key=lambda tiling: _backward_speed(tiling, row), default=first)


def _by_cluster(row: Row, held: Held, gpu: Gpu, most_threads: int) -> list[Tiling]:
    """The best tiling for each size of cluster that can hold the row, smallest first."""
    best = []
    for cluster in (1, 2, 4, 8) if gpu.is_hopper_or_later else (1,):
        tilings = [
            tiling._replace(cluster=cluster)
            for tiling in _in_one_block(row._replace(width=ceil_div(row.width, cluster)), held, gpu)
            if tiling.threads <= most_threads and tiling.segments(row) == cluster
            if cluster == 1 or tiling.block_rows == 1
        ]
        if tilings:
            best.append(max(tilings, key=lambda tiling: _backward_speed(tiling, row)))
    return best


def _backward_speed(tiling: Tiling, row: Row) -> float:
    speed = min(0.8, tiling.fullness(row))
    if row.pieces > 1 and tiling.row_threads == _WARP:  # Bound by instructions, and has no barrier.
        return 1.1 * speed
    return 0.75 * speed if tiling.shared_sums else speed


def _in_one_block(row: Row, held: Held, gpu: Gpu) -> list[Tiling]:
    """Those that fit, in order of preference."""
    row_bytes, sums, sum_bytes = held
    # A light call in 16 bits needs so few registers that twice the threads fit.
    is_small = row.lanes == 8 and 8 * (row_bytes + sums * sum_bytes) <= 4 * _FEW_DATA_REGISTERS
    tilings = [_fit(row, 1, 2 * _BACKWARD_BLOCK, 64)] if row.is_light and is_small else []
    # Otherwise about 16 columns for each thread are best.
    for chunks in sorted(range(1, 9), key=lambda n: (abs(n * row.lanes - 16), -n)):
        tiling, columns = _fit(row, chunks, _BACKWARD_BLOCK, 128), chunks * row.lanes
        room = (4 * _DATA_REGISTERS // columns - row_bytes) // sum_bytes
        shared_sums = max(0, sums - room)
        thread_bytes = shared_sums * columns * sum_bytes
        fits = _MOST_THREADS * thread_bytes <= gpu.shared_bytes - _OTHER_SHARED_BYTES
        if fits and room >= 0 and columns <= _MOST_COLUMNS:
            shared_bytes = tiling.threads * thread_bytes
            tilings.append(tiling._replace(shared_sums=shared_sums, shared_bytes=shared_bytes))
    return [each for each in tilings if _is_usable(each, row, is_forward=False)]

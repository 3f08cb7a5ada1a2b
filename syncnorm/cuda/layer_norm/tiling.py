"""How a layer norm's rows are shared out over threads: a pure rule on width and types."""

from typing import NamedTuple

from ..runtime.gpu import Gpu
from ..runtime.sizes import ceil_div

_WARP = 32
_FORWARD_BLOCK, _BACKWARD_BLOCK = 128, 256
_MOST_THREADS = 512  # Of a block. Larger ones leave a multiprocessor idle at their barriers.
_REGISTERS = 1 << 16  # Of a multiprocessor.
_DATA_REGISTERS = 72  # Backward: of a thread's 128, those that can hold the row and the sums,
_FEW_DATA_REGISTERS = 24  # and of 64, in a light call.
_MOST_COLUMNS = 32  # Backward, of a thread. With more, it spills wherever its sums are.
_OTHER_SHARED_BYTES = 24 << 10  # Backward: what an SM's blocks need besides their threads' sums.
_SHARED_SUMS_SPEED = 0.75  # Beside sums in registers.
_FULL_ENOUGH = 0.8
_SEGMENT_COLUMNS = 2048  # Backward, of a row that is too wide for a block or a cluster.


class Row(NamedTuple):
    width: int
    lanes: int  # Of a vector,
    pieces: int  # which is moved in so many loads.
    is_light: bool  # No residual or dropout takes registers.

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
        return row.vectors / (self.row_threads * self.chunks)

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


def _is_usable(tiling: Tiling, row: Row) -> bool:
    """A row's threads must move 32 bytes with each piece, or as much as the row allows."""
    fills_sectors = row.pieces == 1 or tiling.chunks == 1 or tiling.row_threads >= 2 * row.pieces
    return fills_sectors and tiling.threads <= _MOST_THREADS


def forward_tiling(row: Row) -> Tiling:
    # Vectors per thread, best first. More of them share the cost of the two sums over the row.
    order = (4, 3, 2, 1) if row.is_light and row.vectors >= 48 else (2, 3, 4, 1)
    tilings = [_fit(row, chunks, _FORWARD_BLOCK, 64) for chunks in order]
    return max(
        (tiling for tiling in tilings if _is_usable(tiling, row)),
        key=lambda tiling: min(_FULL_ENOUGH, tiling.fullness(row)),
        default=Tiling(_MOST_THREADS, 4, 1, 64, segmented=True),
    )


def backward_tiling(row: Row, held: Held, gpu: Gpu) -> Tiling:
    for cluster in (1, 2, 4, 8) if gpu.is_hopper_or_later else (1,):
        tiling = _in_one_block(row._replace(width=ceil_div(row.width, cluster)), held, gpu)
        if tiling and tiling.segments(row) == cluster and (cluster == 1 or tiling.block_rows == 1):
            return tiling._replace(cluster=cluster)
    segment = row._replace(width=_SEGMENT_COLUMNS, is_light=False)
    return backward_tiling(segment, held, gpu)._replace(segmented=True)


def _in_one_block(row: Row, held: Held, gpu: Gpu) -> Tiling | None:
    row_bytes, sums, sum_bytes = held
    # A light call in 16 bits needs so few registers that twice the threads fit.
    is_small = row.lanes == 8 and 8 * (row_bytes + sums * sum_bytes) <= 4 * _FEW_DATA_REGISTERS
    tilings = [_fit(row, 1, _BACKWARD_BLOCK, 64)] if row.is_light and is_small else []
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

    def speed(tiling: Tiling) -> float:
        resident = tiling.threads * tiling.blocks_per_sm * tiling.registers / _REGISTERS
        busy = min(_FULL_ENOUGH, resident * tiling.fullness(row))
        return busy * (_SHARED_SUMS_SPEED if tiling.shared_sums else 1)

    return max((each for each in tilings if _is_usable(each, row)), key=speed, default=None)

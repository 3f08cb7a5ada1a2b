"""How a layer norm's rows are shared out over threads: a pure rule on width and types."""

from typing import NamedTuple

_FORWARD_CHUNKS = (2, 3, 4, 1)  # Vectors per thread, best first: loads in flight against threads.
_FORWARD_BLOCK = 128
_BACKWARD_COLUMNS = 16  # Columns per thread to aim for: each needs registers for its sums.
_BACKWARD_BLOCK = 256
_SM_THREADS = 512  # Backward: leaves each thread 128 registers,
_DATA_REGISTERS = 72  # of which this many can hold the row and the sums without spilling.
_OTHER_SHARED_BYTES = 24 << 10  # Backward: what an SM's blocks need besides their threads' sums.
_FULL_ENOUGH = 0.9
_SEGMENT_COLUMNS = 2048  # Backward, of a row that is too wide for a block.


class Tiling(NamedTuple):
    """`row_threads` threads hold `chunks` vectors each: a whole row, unless `segmented`."""

    row_threads: int
    chunks: int
    block_rows: int
    segmented: bool = False
    shared_sums: int = 0  # Backward: parameters whose sums are in shared memory, not registers,
    shared_bytes: int = 0  # and the room that they take in a block.

    @property
    def threads(self) -> int:
        return self.row_threads * self.block_rows

    def segments(self, vectors: int) -> int:
        return -(-vectors // (self.row_threads * self.chunks))

    @property
    def backward_blocks_per_sm(self) -> int:
        return _SM_THREADS // self.threads


def _fit(vectors: int, chunks: int, block: int) -> Tiling:
    """A row's threads are a power of two within a warp, or whole warps."""
    needed = -(-vectors // chunks)
    row_threads = 1 << (needed - 1).bit_length() if needed <= 32 else -(-needed // 32) * 32
    return Tiling(row_threads, chunks, max(1, block // row_threads))


def _fills_sectors(tiling: Tiling, pieces: int) -> bool:
    """Whether a row's threads move 32 bytes with each piece, or as much as the row allows."""
    return pieces == 1 or tiling.chunks == 1 or tiling.row_threads >= 2 * pieces


def forward_tiling(vectors: int, pieces: int) -> Tiling:
    """For rows of this many vectors, each of which is moved in so many pieces."""
    tilings = [_fit(vectors, chunks, _FORWARD_BLOCK) for chunks in _FORWARD_CHUNKS]
    tilings = [p for p in tilings if _fills_sectors(p, pieces)]
    tilings = [p for p in tilings if p.threads <= 512] or [p for p in tilings if p.threads <= 1024]
    if not tilings:
        return Tiling(512, 4, 1, segmented=True)
    return max(tilings, key=lambda p: min(_FULL_ENOUGH, vectors / (p.row_threads * p.chunks)))


def backward_tiling(
    vectors: int,
    pieces: int,
    lanes: int,
    row_bytes: int,
    sums: int,
    sum_bytes: int,
    sm_shared_bytes: int,
) -> Tiling:
    """For each of its columns, a thread holds `row_bytes` of the row and `sums` sums."""
    tilings = []
    for chunks in sorted(range(1, 9), key=lambda n: (abs(n * lanes - _BACKWARD_COLUMNS), -n)):
        tiling, columns = _fit(vectors, chunks, _BACKWARD_BLOCK), chunks * lanes
        room = (4 * _DATA_REGISTERS // columns - row_bytes) // sum_bytes
        shared_sums = max(0, sums - room)
        thread_bytes = shared_sums * columns * sum_bytes
        fits = room >= 0 and _SM_THREADS * thread_bytes <= sm_shared_bytes - _OTHER_SHARED_BYTES
        if fits and tiling.threads <= _SM_THREADS and _fills_sectors(tiling, pieces):
            shared_bytes = tiling.threads * thread_bytes
            tilings.append(tiling._replace(shared_sums=shared_sums, shared_bytes=shared_bytes))
    if not tilings:
        held = row_bytes, sums, sum_bytes, sm_shared_bytes
        segment = backward_tiling(_SEGMENT_COLUMNS // lanes, pieces, lanes, *held)
        return segment._replace(segmented=True)

    def busy(p: Tiling) -> float:
        resident = p.threads * p.backward_blocks_per_sm / _SM_THREADS
        return min(_FULL_ENOUGH, resident * vectors / (p.row_threads * p.chunks))

    return max(tilings, key=busy)

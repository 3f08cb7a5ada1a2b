"""Tilings cover their tensor and respect the kernels' limits, for any shape and GPU."""

from gpus import H100
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from syncnorm._batch_norm.cuda.tiling import MAX_SPANS, MAX_TILE_CHANNELS, THREADS, choose
from syncnorm._cuda.gpu import Gpu
from syncnorm._layer_norm.cuda import tiling as layer_norm

sizes = st.integers(1, 300) | st.integers(1, 200_000)
lanes = st.sampled_from([2, 4, 8])
shared_bytes = st.sampled_from([64 << 10, 100 << 10, 228 << 10])
gpus = st.builds(Gpu, st.integers(1, 200), st.floats(1e5, 1e7), shared_bytes, st.booleans())


@settings(max_examples=500)
@given(st.just(0) | sizes, sizes, st.just(1) | sizes, lanes, gpus)
def test_batch_norm_tilings_cover_the_tensor(outer, channels, inner, lanes, gpu):
    assume(outer * inner < 2**31)
    summing, writing = choose(outer, channels, inner, lanes, gpu)
    # One writes the activation's open bits, and the other reads them.
    assert summing.walk == writing.walk
    assert summing.geometry.row_length == writing.geometry.row_length
    for chosen in (summing, writing):
        assert_covers(chosen, channels, lanes)


def assert_covers(chosen, channels, lanes):
    walk, tiles, splits, g = chosen
    assert 1 <= g.width <= THREADS and g.tile_channels <= MAX_TILE_CHANNELS and 1 <= splits < 2**16
    assert (tiles - 1) * g.tile_channels < g.folded_channels <= tiles * g.tile_channels
    assert splits == 1 or chosen.partial_bytes
    assert g.span_channels % g.tile_channels == 0 and g.span_channels * MAX_SPANS >= channels
    if walk == "columns":
        assert tiles * g.width * lanes >= g.row_length
        per_step, needed = splits * (THREADS // g.width) * g.row_length, g.total
    else:
        per_step, needed = splits * g.width, g.channel_vectors
        for index in (g.plane_vectors - 1, g.plane_vectors, needed, 2**31 - 1):
            assert ((index * g.magic >> 32) + index) >> g.shift == index // g.plane_vectors
    assert (g.steps - 1) * per_step < needed <= g.steps * per_step


@settings(max_examples=500)
@given(
    st.integers(1, 40_000) | sizes,
    st.sampled_from([(8, 4, 4), (4, 6, 4), (4, 8, 4), (2, 16, 8)]),
    st.integers(0, 3),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    gpus,
)
def test_layer_norm_tilings_hold_the_row(width, types, sums, flags, gpu):
    lanes, row_bytes, sum_bytes = types
    row = layer_norm.Row.of(width, lanes, *flags)
    assert lanes <= width - row.width < 2 * lanes if row.is_peeled else row.width == width
    b = layer_norm.backward_tiling(row, layer_norm.Held(row_bytes, sums, sum_bytes), gpu)
    assert b.shared_sums <= sums
    assert b.shared_bytes == b.shared_sums * b.threads * b.chunks * lanes * sum_bytes
    # The flush takes a padded value for each lane, a cluster two inboxes, and the driver 1 KiB.
    fixed_bytes = b.threads * lanes * sum_bytes * 33 // 32 + 1024
    fixed_bytes += 4 * sum_bytes * (b.cluster * b.threads // 32 + 1)
    assert (b.shared_bytes + fixed_bytes) * b.blocks_per_sm < gpu.shared_bytes
    assert b.cluster == 1 or (gpu.is_hopper_or_later and b.block_rows == 1 and not b.segmented)
    for p in (layer_norm.forward_tiling(row), b):
        segment, (least, most) = p.row_threads * p.chunks * lanes, p.column_bounds(row)
        columns = [min(segment, row.width - start) for start in range(0, row.width, segment)]
        assert least <= min(columns) and max(columns) <= most <= segment
        assert len(columns) == p.segments(row)
        assert len(columns) > 1 if p.segmented else len(columns) == p.cluster
        assert not p.segmented or p.row_threads >= 32
        assert not row.is_peeled or p.row_threads >= 2 * lanes
        assert p.threads % 32 == 0 and p.threads <= 1024
        assert p.row_threads % 32 == 0 or 32 % p.row_threads == 0


@given(st.integers(0, 3000), st.integers(0, 300), st.sampled_from([1025, 2051, 9005]))
def test_each_backward_block_takes_rows_that_start_alike(rows, resident, width):
    row = layer_norm.Row.of(width, 8, aligned=True, residual=False, dropout=False)
    tiling = layer_norm.backward_tiling(row, layer_norm.Held(4, 2, 4), H100)
    blocks, slots = tiling.backward_blocks(row, rows, resident), tiling.block_rows
    taken = []
    for block in range(blocks):  # As in backward.cu.
        firsts = range(block // 8 * 8 * slots + block % 8, rows, blocks * slots)
        mine = [each for first in firsts for each in range(first, rows, 8)[:slots]]
        assert len({each * width % 8 for each in mine}) <= 1
        taken += mine
    assert sorted(taken) == list(range(rows))

"""Tilings cover their tensor and respect the kernels' limits, for any shape and GPU."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from syncnorm.cuda.batch_norm.tiling import MAX_SPANS, MAX_TILE_CHANNELS, THREADS, choose
from syncnorm.cuda.layer_norm.tiling import backward_tiling, forward_tiling

sizes = st.integers(1, 300) | st.integers(1, 200_000)
lanes = st.sampled_from([2, 4, 8])


@settings(max_examples=500)
@given(st.just(0) | sizes, sizes, st.just(1) | sizes, lanes, st.integers(1, 200))
def test_batch_norm_tiling_covers_the_tensor(outer, channels, inner, lanes, multiprocessors):
    assume(outer * inner < 2**31)
    walk, tiles, splits, g = chosen = choose(outer, channels, inner, lanes, multiprocessors)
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
    st.integers(1, 5000) | sizes,
    st.sampled_from([(8, 4, 4), (4, 6, 4), (4, 8, 4), (2, 16, 8)]),
    st.integers(0, 3),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([64 << 10, 100 << 10, 228 << 10]),
)
def test_layer_norm_tilings_hold_the_row(vectors, types, sums, pieces, shared_bytes):
    lanes, row_bytes, sum_bytes = types
    b = backward_tiling(vectors, pieces, lanes, row_bytes, sums, sum_bytes, shared_bytes)
    assert b.shared_sums <= sums
    assert b.shared_bytes == b.shared_sums * b.threads * b.chunks * lanes * sum_bytes
    # The flush takes a padded value for each lane, and the driver 1 KiB.
    fixed_bytes = b.threads * lanes * sum_bytes * 33 // 32 + 1024
    assert (b.shared_bytes + fixed_bytes) * b.backward_blocks_per_sm < shared_bytes
    for p in (forward_tiling(vectors, pieces), b):
        assert p.segmented == (p.row_threads * p.chunks < vectors) == (p.segments(vectors) > 1)
        assert not p.segmented or p.row_threads >= 32
        assert p.threads % 32 == 0 and p.threads <= 1024
        assert p.row_threads % 32 == 0 or 32 % p.row_threads == 0

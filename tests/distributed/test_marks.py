"""The marks in the last slot, for more ranks than a test can start."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from syncnorm._distributed import binding, mismatch

RANKS = st.sampled_from([1, 2, 3, 7, 8, 64, 255, 256, 1000, 1024, 2047, 2048, 20000])


def total_of(identities, counts):
    return sum(n + mismatch.forward_mark(each) for each, n in zip(identities, counts, strict=True))


@given(RANKS, st.integers(0, 2**38), st.floats(0, 1), st.floats(0, 1), st.integers(0, 10**6))
def test_ranks_at_one_layer_agree_and_count_exactly(ranks, count, named, needy, seed):
    draw, tag = random.Random(seed), binding.tag(f"layer{seed}")
    counts = [draw.randint(0, count // ranks) for _ in range(ranks)]
    names = [tag if draw.random() < named else 0 for _ in range(ranks)]
    needs = [mismatch.NEEDS * (draw.random() < needy) for _ in range(ranks)]
    identities = [mismatch.group_bits(ranks) | a | b for a, b in zip(names, needs, strict=True)]
    total, kinds = total_of(identities, counts), {*identities}
    assert int(total) == sum(counts)
    assert all(mismatch.agrees_in_forward(total, each) for each in kinds)
    backward = float(sum(map(mismatch.backward_mark, identities)))
    assert all(mismatch.agrees_in_backward(backward, each) for each in kinds)

    totals = torch.tensor([total], dtype=torch.float64)
    (is_needed,) = {mismatch.is_backward_needed(totals, each) for each in kinds}
    assert is_needed or not any(needs)
    if sum(counts) < 2**29 and len({*names}) == 1:
        assert is_needed == any(needs)


@pytest.mark.parametrize(("ranks", "one_in"), [(8, 61_673), (64, 1013), (256, 61)])
def test_share_of_mismatches_that_forward_misses(ranks, one_in):
    """The docs give these figures. It is the same when half of the ranks differ."""
    bits, missed = mismatch.group_bits(ranks), 0
    assert bits >> 43 == one_in
    for index in range(2000):
        pair = [bits | binding.tag(f"{side}.{index}.norm") for side in ("left", "right")]
        total = total_of(pair * (ranks // 2), [100] * ranks)
        (agrees,) = {mismatch.agrees_in_forward(total, each) for each in pair}
        missed += agrees
    assert missed <= 2 * 2000 / one_in + 2

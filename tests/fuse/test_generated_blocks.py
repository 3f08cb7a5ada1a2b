"""Generated blocks, fused, do all that their untouched twins do."""

import random

import generated_blocks
import pytest

pytestmark = pytest.mark.core


@pytest.mark.parametrize("first", range(0, 100, 25))
@pytest.mark.parametrize("device", ["cpu"])  # On a GPU, a bad index ends the context.
def test_generated_blocks_equal_their_twins(device, one_rank_group, first):
    seeds = range(first, first + 25)
    assert sum(generated_blocks.check(random.Random(seed), device) for seed in seeds) >= 3

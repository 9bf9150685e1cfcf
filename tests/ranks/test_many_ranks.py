"""What docs/speed.md works out for large jobs holds for simulated ranks."""

import os

import pytest

import many_ranks

SIZES = [8, 64, 1024] if os.environ.get("RLSTASH_SOAK") else [8, 64]


@pytest.mark.parametrize("size", SIZES)
def test_each_rank_adds_a_fixed_cost(tmp_path, size):
    costs = many_ranks.costs(tmp_path, size)
    assert 2_000 * size < costs.manifest_bytes < 4_000 + 24 * many_ranks.OWN_ARRAYS * size
    assert 6 * size <= costs.save_requests.total() <= 6 * size + 12
    assert costs.messages == 2 + 3 * size
    assert costs.resume_requests <= 12 + 7 * size
    assert costs.resume_bytes < 75_000 + 50 * size  # the front of the manifest, its index, and one body

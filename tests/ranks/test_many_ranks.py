"""What docs/speed.md works out for large jobs holds for simulated ranks."""

import os

import pytest

import many_ranks

SIZES = [8, 64, 1024] if os.environ.get("RLSTASH_SOAK") else [8, 64]


@pytest.mark.parametrize("size", SIZES)
def test_each_rank_adds_a_fixed_cost(tmp_path, size):
    costs = many_ranks.costs(tmp_path, size)
    assert 2_000 * size < costs.manifest_bytes < 4_000 + 24 * many_ranks.OWN_ARRAYS * size
    assert costs.save_requests.total() == 8 + 6 * size
    assert costs.messages == 2 + 3 * size
    assert costs.resume_requests <= 12 + 7 * size
    assert costs.resume_bytes < 80_000

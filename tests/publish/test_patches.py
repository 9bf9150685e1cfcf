"""The encoding of one patch."""

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from rlstash.store.patches import WIDTHS, BadPatch, Patcher


@given(st.sampled_from(WIDTHS), st.sampled_from([2, 100, 70_000, 131_072]), st.data())
def test_a_patch_leads_there_and_back_whatever_the_bits(width, count, data):
    old = np.random.default_rng(count).integers(0, 256, count * width, np.uint8)
    new = old.copy()
    extremes = st.sampled_from([0, 1, 256**width - 1, 256**width // 2])
    changes = st.dictionaries(st.integers(0, count - 1), st.integers(0, 256**width - 1) | extremes, max_size=count // 2)
    for position, value in data.draw(changes).items():
        new.view(f"u{width}")[position] = value
    patcher = Patcher()
    patch = patcher.make(old, new, width, most_bytes=np.inf)
    chunk = old.copy()
    patcher.apply(patch, chunk)
    assert chunk.tobytes() == new.tobytes()
    patcher.apply(patch, chunk, backwards=True)
    assert chunk.tobytes() == old.tobytes()


def test_a_patch_that_would_not_pay_is_not_made():
    old, new = np.random.default_rng(0).integers(0, 256, (2, 4096), np.uint8)
    assert Patcher().make(old, new, 2, most_bytes=1024) is None
    new[1600:] = old[1600:]
    assert Patcher().make(old, new, 2, most_bytes=1024) is None
    assert Patcher().make(old, new, 2, most_bytes=2048) is not None


@pytest.mark.parametrize(
    "patch",
    [
        b"",
        b"\2\1",
        b"\3\1" + zstandard.compress(bytes(4)),
        b"\2\3" + zstandard.compress(bytes(5)),
        b"\2\1" + zstandard.compress(bytes(4)),
        b"\2\1" + zstandard.compress(b"\x08\1\0"),
        b"\2\1" + zstandard.compress(bytes(3 << 20)),
        b"\2\1" + zstandard.compress(bytes(3))[:-1],
    ],
    ids=["empty", "no frame", "item width", "gap width", "uneven planes", "past the end", "too long", "cut"],
)
def test_a_malformed_patch_is_refused(patch):
    with pytest.raises(BadPatch):
        Patcher().apply(patch, np.zeros(16, np.uint8))

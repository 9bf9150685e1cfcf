import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlstash
from processes import eventually
from rlstash import DamageWarning, Pool
from rlstash.pool import outbox


def cells(pool):
    """{names: (games, mean payoffs)} for each played cell."""
    table = pool.payoffs()
    assert np.array_equal(np.isnan(table.mean[0]), table.games == 0)
    return {
        tuple(axis[i] for axis, i in zip(table.names, cell, strict=True)): (table.games[*cell], *table.mean[:, *cell])
        for cell in np.argwhere(table.games)
    }


def test_the_table(pool):
    assert (pool.payoffs().names, pool.payoffs().mean.shape) == ([[], []], (2, 0, 0))
    b, _, x = (pool.add({}, name=name, player=player) for name, player in (("b", 0), ("a", 0), ("x", 1)))
    pool.record((b, x), np.array([1, -1]), games=np.int64(3))
    pool.record(["b", "x"], (-1, 1))
    pool.record(("learner", "x"), (0.25, 2))
    table = pool.payoffs()
    assert table.names == [["b", "a", "learner"], ["x"]]
    np.testing.assert_array_equal(table.mean, [[[0.5], [np.nan], [0.25]], [[-0.5], [np.nan], [2]]])
    assert table.games.tolist() == [[4], [0], [1]]


def test_symmetric_results_fill_each_seating_once(pool, tmp_path):
    pool.record(("a", "b"), (1, -1), games=2, symmetric=True)
    pool.record(("a", "a"), (1, -1), symmetric=True)
    assert cells(pool) == {("a", "b"): (2, 1, -1), ("b", "a"): (2, -1, 1), ("a", "a"): (1, 0, 0)}

    with Pool(tmp_path / "three") as three:
        three.record(("a", "b", "a"), (1, 5, 3), symmetric=True)
        assert cells(three) == {tuple("aab"): (1, 2, 2, 5), tuple("aba"): (1, 2, 5, 2), tuple("baa"): (1, 5, 2, 2)}


def test_the_earliest_result_of_a_match_counts_everywhere(pool, folder):
    pool.add({}, name="b")
    with Pool(folder) as late:
        late.members()
        pool.record(("a", "b"), (1, -1), match_id=("round", np.int64(1)))
        late.record(("a", "b"), (-1, 1), match_id=("round", 1))
        late.record(("a", "b"), (-1, 1), match_id=("round", 1))
        assert late._core.pfsp("a", 0, 10).tolist() == [1]
    pool.flush()
    assert cells(pool) == cells(late) == cells(Pool(folder)) == {("a", "b"): (1, 1, -1)}
    assert late._core.pfsp("a", 0, 10).tolist() == [0]
    pool.record(("a", "b"), (1, -1), match_id=0)
    pool.record(("a", "b"), (1, -1), match_id="0")
    pool.record(("a", "b"), (1, -1), match_id=0)
    assert pool.payoffs().games.sum() == 3


@pytest.mark.parametrize(
    ("names", "payoffs", "options", "error"),
    [
        (("a", "b"), (1,), {}, ValueError),
        (("a",), (1,), {}, ValueError),
        (("a", "b", "c"), (1, 2, 3), {}, ValueError),
        (("a", "b"), (1, float("nan")), {}, ValueError),
        (("a", "b"), (1, float("inf")), {}, ValueError),
        (("a", "b"), ("1", "-1"), {}, TypeError),
        (("a", "b"), {0: 1, 1: -1}, {}, TypeError),
        (("a", "b"), 1, {}, TypeError),
        ("ab", (1, -1), {}, TypeError),
        (("a", None), (1, -1), {}, TypeError),
        (("a", "b"), (1, -1), {"games": 0}, ValueError),
        (("a", "b"), (1, -1), {"games": 1.5}, TypeError),
        (("a", "b"), (1, -1), {"match_id": object()}, TypeError),
    ],
)
def test_a_bad_result_changes_nothing(pool, folder, names, payoffs, options, error):
    pool.record(("a", "b"), (1, -1))
    with pytest.raises(error):
        Pool(folder).record(names, payoffs, **options)
    pool.flush()
    assert cells(Pool(folder)) == {("a", "b"): (1, 1, -1)}


def test_members_and_results_agree_on_the_number_of_players(pool):
    pool.add({}, player=2)
    with pytest.raises(ValueError, match="members for player 2"):
        pool.record(("a", "b"), (1, -1))
    pool.record(("a", "b", "c"), (1, -1, 0))
    with pytest.raises(ValueError, match="no player 3"):
        pool.add({}, player=3)


def test_results_spread_without_a_flush(pool, folder):
    other = Pool(folder)
    for count in (1, 2):
        pool.record(("a", "b"), (1, -1))
        eventually(lambda: other.payoffs().games.sum() == count)  # noqa: B023


def test_files_merge_and_keep_their_match_ids(pool, folder, monkeypatch):
    monkeypatch.setattr(outbox, "_SEALED", 100)
    reader = Pool(folder)
    for count in range(1, 131):
        pool.record(("a", "b"), (1, -1), match_id=count)
        pool.flush()
        assert len(list((folder / "results").iterdir())) <= 7 + 7 + 1  # per generation, and the sealed one
        if count % 7 == 0:
            assert reader.payoffs().games.sum() == count
    pool.close()
    assert len(list((folder / "results").iterdir())) == 2
    with Pool(folder) as other:
        other.record(("a", "b"), (-1, 1), match_id=3)
        assert cells(other) == {("a", "b"): (130, 1, -1)}


@pytest.mark.parametrize("listed", ["the old files", "neither", "only later files"])
def test_a_listing_that_a_merge_cuts_across(pool, folder, monkeypatch, listed):
    for count in range(9):
        if count == 7:
            old = pool._core.storage.list("results")
        pool.record(("a", "b"), (1, -1))
        pool.flush()
    mine = pool._core.storage.list("results")
    later = [name for name in mine if name.endswith("-9")]
    with Pool(folder) as other:  # so that no listing is empty
        other.record(("a", "b"), (1, -1))
    (others,) = set(pool._core.storage.list("results")).difference(mine)
    reader = Pool(folder)
    reader.members()
    stale = {"the old files": [old, old], "neither": [[]], "only later files": [later, later]}[listed]
    real = reader._core.storage.list
    monkeypatch.setattr(reader._core.storage, "list", lambda name: [*stale.pop(), others] if stale else real(name))
    assert reader.payoffs().games.sum() == 10


@pytest.mark.parametrize("landed", [False, True])
def test_a_background_failure_is_raised_and_loses_nothing(pool, folder, monkeypatch, landed):
    pool.record(("a", "b"), (1, -1))
    pool.flush()
    create = pool._core.storage.create

    def full(name, parts):
        if landed:
            create(name, parts)
        raise rlstash.StorageError("No space left")

    with monkeypatch.context() as patch:
        patch.setattr(pool._core.storage, "create", full)
        pool.record(("a", "b"), (1, -1))
        eventually(lambda: pool._core.ledger.outbox.failure)
    with pytest.raises(rlstash.StorageError, match="No space left"):
        pool.record(("refused", "b"), (1, -1))
    pool.record(("a", "b"), (1, -1))
    pool.flush()
    assert cells(pool) == cells(Pool(folder)) == {("a", "b"): (3, 1, -1)}


def test_a_failed_delete_fails_nothing(pool, folder, monkeypatch):
    def refuse(name):
        raise rlstash.StorageError("Busy")

    monkeypatch.setattr(pool._core.storage, "delete", refuse)
    for _ in range(9):
        pool.record(("a", "b"), (1, -1))
        pool.flush()
    assert len(list((folder / "results").iterdir())) == 9
    assert Pool(folder).payoffs().games.sum() == 9


def test_damaged_results_raise_until_they_are_moved_away(pool, folder, flip):
    for _ in range(3):
        pool.record(("a", "b"), (1, -1))
        pool.flush()
    flip(damaged := next(folder.glob("results/*-1-2")))
    with pytest.raises(rlstash.CorruptCheckpoint, match=damaged.name):
        Pool(folder).payoffs()
    damaged.unlink()
    with pytest.warns(DamageWarning, match="1 results are missing"):
        assert Pool(folder).payoffs().games.sum() == 2


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.tuples(st.sampled_from("abc"), st.sampled_from("abc")),
            st.floats(-1, 1),
            st.integers(1, 4),
            st.sampled_from([None, None, 1, 2, 3]),
            st.sampled_from(["", "flush", "sample"]),
        ),
        max_size=40,
    )
)
def test_three_writers_agree_with_a_model(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("pool")
    pools, counted, ids = [Pool(folder) for _ in range(3)], [], set()
    for name in "bc":
        pools[0].add({}, name=name)
    for who, names, payoff, games, match_id, then in steps:
        pools[who].record(names, (payoff, -payoff), games=games, match_id=match_id)
        if match_id is None or match_id not in ids:
            counted += [(names, payoff)] * games
        ids.add(match_id)
        if then == "flush":
            pools[who].flush()
        elif then == "sample":
            pools[who]._core.refresh()
            pools[who].sample("pfsp", against="a", window=5)
    for pool in pools:
        pool.close()

    expected = {}
    for names in itertools.product("abc", repeat=2):
        if some := [payoff for seated, payoff in counted if seated == names]:
            expected[names] = pytest.approx((len(some), np.mean(some), -np.mean(some)))
    weights = []
    for name in "bc":
        own = [payoff if names[0] == "a" else -payoff for names, payoff in counted if set(names) == {"a", name}]
        weights.append((1 - (np.mean(own[-5:] or [0]) + 1) / 2) ** 2)
    fresh = Pool(folder)
    assert cells(fresh) == expected
    for pool in pools:  # to the bit
        assert cells(pool) == cells(fresh)
        assert pool.ratings() == fresh.ratings()
        sums = pool._core.pfsp("a", 0, 5).tolist()
        assert sums == fresh._core.pfsp("a", 0, 5).tolist() == pytest.approx(np.cumsum(weights))

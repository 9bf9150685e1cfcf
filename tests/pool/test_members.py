import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlstash
from rlstash import Pool
from rlstash.members import roster
from rlstash.pool.digest import digest


def policy(value):
    return {"w": np.full(4, value, np.float32)}


def names(members):
    return [member.name for member in members]


def test_members_keep_their_order_parents_and_metadata(pool, folder):
    meta = {"step": np.int64(7), "shape": (1, 2), 3: Path("x"), "returns": np.arange(3.0)}
    first = pool.add(policy(1), name="z", meta=meta)
    pool.add(policy(2), name="a", player=1, parent=first)
    pool.add(policy(3), name="m", parent="z")

    again = Pool(folder)
    assert [(m.name, m.player, m.parent) for m in again.members()] == [("z", 0, None), ("a", 1, "z"), ("m", 0, "z")]
    assert (names(again.members(0)), names(again.members(1)), again.members(2)) == (["z", "m"], ["a"], [])
    assert repr(again["z"].meta) == repr(meta)
    assert again["a"].meta == {}
    assert again["z"] == first != again["a"]
    assert ("z" in again, first in again, "y" in again) == (True, True, False)


def test_a_member_is_frozen_and_is_a_source(pool):
    live = policy(1)
    member = pool.add(live, meta={"hidden": 64})
    live["w"] += 1
    checkpoint = rlstash.open(member)
    checkpoint.load()["w"][:] = 9  # the caller's own copy, not the cache's
    assert checkpoint.arrays()["w"].tolist() == [1] * 4
    assert checkpoint.config.hidden == 64
    assert rlstash.load_weights(live, member).target["w"].tolist() == [1] * 4
    assert pickle.loads(pickle.dumps(checkpoint)).load("w").tolist() == [1] * 4


def test_a_copy_of_a_pool_is_that_pool(pool):
    assert pickle.loads(pickle.dumps(pool)) is copy.deepcopy(pool) is pool


def test_a_member_that_is_named_in_a_source_pickles(pool, folder):
    pool.add(policy(1), name="a")
    assert pickle.loads(pickle.dumps(rlstash.open(f"{folder}@a"))).load("w").tolist() == [1] * 4


def test_a_bool_counts_as_an_integer(folder):
    with Pool(folder, cache_bytes=False) as pool:
        black = pool.add(policy(0), player=False)
        white = pool.add(policy(1), player=True)
        assert type(white.player) is int
        assert pool.members(True) == [white]
        pool.fill(lambda members, games: (1, -1), games=True)
        pool.record((black, white), (1, -1), games=True)
        assert pool.payoffs().games.tolist() == [[2]]
        assert pool.sample("pfsp", player=True, against=black, window=True) == white
        with pytest.raises(TypeError, match=r"player must be an integer, not 1\.0"):
            pool.sample(player=1.0)


def test_the_stored_digest_does_not_change():
    data = {"w": np.arange(3, dtype="<f4"), ("s", 1): [{0, 1}, None, True, 0.5, "é", 1 << 70, b"x"]}
    data["again"] = [data]
    assert digest(data).hex() == "fde93ced3a8e64e5a68f57c05c788eda"


def test_unnamed_members_get_free_names(pool):
    pool.add(policy(0), name="member-1")
    assert names([pool.add(policy(1)), pool.add(policy(1))]) == ["member-2", "member-3"]


def test_a_taken_name(pool, folder):
    member = pool.add({"w": np.ones(2), "b": np.zeros(2)}, name="a")
    files = sorted(folder.rglob("*"))
    assert Pool(folder).add({"b": np.zeros(2), "w": np.ones(2)}, name="a") == member
    assert pool.add(policy(2), name="a", if_exists="keep") == member
    for other in ({"w": np.zeros(2), "b": np.ones(2)}, {"w": np.ones((1, 2)), "b": np.zeros(2)}, {"w": np.ones(2)}):
        with pytest.raises(ValueError, match="'a', with other content"):
            pool.add(other, name="a")
    with pytest.raises(ValueError, match="player 0, not 1"):
        pool.add({"w": np.ones(2), "b": np.zeros(2)}, name="a", player=1)
    assert sorted(folder.rglob("*")) == files


def test_tables_that_differ_only_in_plain_values_are_different(pool):
    pool.add({"s": [0.5, 0.5], ("t", 1): {0, 1}}, name="a")
    pool.add({"s": [0.5, 0.5], ("t", 1): {1, 0}}, name="a")
    with pytest.raises(ValueError, match="other content"):
        pool.add({"s": [0.5, 0.25], ("t", 1): {0, 1}}, name="a")


def test_a_policy_that_refers_to_itself(pool):
    live = policy(1)
    live["self"] = live
    assert pool.add(live, name="a") == pool.add(live, name="a")


def test_any_text_is_a_name(pool, folder, tmp_path):
    odd = ["a/b", "../../x", "Bob", "bob", "\u00e9", "e\u0301", "\ud800", "x" * 5000, "a\0b\n", "CON", ".", "a@1"]
    for value, name in enumerate(odd):
        pool.add(policy(value), name=name, parent=odd[value - 1] if value else None)
        pool.record((name, name + "\udfff"), (1, -1), match_id=name)
    pool.close()

    again = Pool(folder)
    assert [(m.name, m.parent) for m in again.members()] == list(zip(odd, [None, *odd], strict=False))
    assert [rlstash.open(again[name]).load("w")[0] for name in odd] == list(range(len(odd)))
    assert again.payoffs().names[0] == odd
    assert again.payoffs().games.sum() == len(odd)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"name": ""}, ValueError),
        ({"name": 3}, TypeError),
        ({"player": -1}, ValueError),
        ({"player": "0"}, TypeError),
        ({"parent": "nobody"}, KeyError),
        ({"meta": [1]}, TypeError),
        ({"if_exists": "replace"}, ValueError),
        ({"part": "nothing"}, rlstash.StateMismatch),
        ({"policy": None}, TypeError),
        ({"policy": lambda observation: 0}, TypeError),
        ({"policy": "no/such/run"}, rlstash.CheckpointNotFound),
    ],
)
def test_a_bad_add_leaves_nothing(pool, folder, options, error):
    with pytest.raises(error):
        pool.add(**{"policy": policy(1)} | options)
    assert [path.name for path in folder.iterdir()] == ["rlstash-pool"]


def test_an_unknown_member_gets_a_suggestion(pool):
    pool.add(policy(1), name="champion")
    with pytest.raises(KeyError, match=r"no member named 'champoin'\. Did you mean 'champion'") as caught:
        pool["champoin"]
    assert isinstance(caught.value, rlstash.CheckpointNotFound)


def test_a_member_from_a_source_outlives_it(pool, tmp_path):
    with rlstash.Run(tmp_path / "run", config={"width": 2, "depth": 1}) as run:
        run.save(1, {"actor": {"old.w": np.ones(2)}, "critic": {"w": np.zeros(2)}, "table": {"s": [0.25, 0.75]}})
    renamed = pool.add(f"{tmp_path}/run@1", part="actor", rename={"^old": "new"}, meta={"depth": 3})
    table = pool.add(tmp_path / "run", part="table")
    shutil.rmtree(tmp_path / "run")
    assert {name: array.tolist() for name, array in rlstash.open(renamed).arrays().items()} == {"new.w": [1, 1]}
    assert rlstash.open(renamed).config == {"width": 2, "depth": 3}
    assert rlstash.open(Pool(tmp_path / "other").add(table)).load() == {"s": [0.25, 0.75]}


def test_part_and_rename_apply_to_a_live_policy_too(pool):
    member = pool.add({"actor": policy(1), "critic": policy(2)}, part="critic", rename={"w": "v"})
    assert {name: array[0] for name, array in rlstash.open(member).arrays().items()} == {"v": 2}


def test_a_resume_does_not_roll_the_pool_back(pool, tmp_path):
    with rlstash.Run(tmp_path / "run") as run:
        run.save(0, {"pool": pool, "count": 1})
    pool.add(policy(1), name="later")
    with rlstash.Run(tmp_path / "run") as run:
        state, _ = run.resume({"pool": pool, "count": 0})
    assert state["pool"] is pool
    assert (state["count"], names(pool.members())) == (1, ["later"])


def test_a_run_is_not_a_pool(tmp_path):
    rlstash.Run(tmp_path).close()
    with pytest.raises(rlstash.Error, match="holds a run"):
        Pool(tmp_path)


@pytest.mark.parametrize("pattern", ["packs/*.pack", "packs/*.policy", "members/*"])
def test_damage_is_never_loaded(pool, folder, flip, pattern):
    pool.add({"w": np.random.default_rng(0).random(100)}, name="a")
    flip(next(folder.glob(pattern)))
    with pytest.raises(rlstash.CorruptCheckpoint, match="members/00000000" if "members" in pattern else "member 'a'"):
        rlstash.open(Pool(folder)["a"]).load()


def test_the_pool_goes_on_without_a_lost_entry(pool, folder):
    for name in "abc":
        pool.add(policy(1), name=name)
    (folder / "members" / "00000001").unlink()
    with pytest.warns(rlstash.DamageWarning, match="members/00000001"):
        Pool(folder).add(policy(2), name="d")
    assert names(pool.members()) == list("abcd")


def test_the_catalogue_spares_reads_and_is_only_a_copy(pool, folder, flip, monkeypatch):
    monkeypatch.setattr(roster, "PAGE", 4)
    behind = Pool(folder)
    assert behind.members() == []
    added = [pool.add({"n": number}) for number in range(13)]
    assert behind.members() == added

    flip(folder / "members" / "00000001")  # never read
    flip(folder / "catalogue" / "000001")
    with pytest.warns(rlstash.DamageWarning, match="catalogue/000001"):
        assert Pool(folder).members() == added


def test_an_entry_that_loses_to_its_own_retry_is_added_once(pool, monkeypatch):
    create = pool._core.storage.create

    def twice(name, parts):
        create(name, parts)
        if name.startswith("members/"):
            create(name, parts)

    monkeypatch.setattr(pool._core.storage, "create", twice)
    member = pool.add(policy(5))
    assert pool.members() == [member]
    assert rlstash.open(member).load("w")[0] == 5

import os
import time

import numpy as np
import pytest

import rlstash
from rlstash import Pool
from rlstash.members import roster
from rlstash.pool import overview, upkeep


def test_verify_names_each_damaged_or_missing_file(pool, folder, flip, monkeypatch):
    monkeypatch.setattr(roster, "PAGE", 2)
    for seed in range(3):
        pool.add({"w": np.random.default_rng(seed).random(50)})
        pool.record(("a", "b"), (1, -1))
        pool.flush()
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) == 15
    assert upkeep.verify(pool) == []
    for path in files:
        name, undamaged = path.relative_to(folder).as_posix(), path.read_bytes()
        flip(path)
        assert [finding.file for finding in upkeep.verify(Pool(folder))] == [name]
        if name.startswith("packs/") or name.endswith("-1-2"):
            path.unlink()
            assert [finding.file for finding in upkeep.verify(Pool(folder))] == [name]
        path.write_bytes(undamaged)


@pytest.mark.parametrize("moment", [".pack", ".policy", "members/00000000"])
def test_orphans_are_cleared_under_an_add_in_flight(pool, folder, monkeypatch, moment):
    link, cleared = os.link, []

    def interrupted(source, target):
        if target.endswith(moment):
            monkeypatch.setattr(os, "link", link)
            cleared.extend(upkeep.clear_orphans(Pool(folder)))
        link(source, target)

    monkeypatch.setattr(os, "link", interrupted)
    member = pool.add({"w": np.ones(9)})
    assert cleared
    assert Pool(folder).members() == [member]
    assert rlstash.open(member).load("w").sum() == 9


def test_only_orphans_are_cleared(pool, folder, flip, monkeypatch):
    pool.add({"w": np.ones(9)})
    with monkeypatch.context() as patch:
        patch.setattr(pool._core.storage, "delete", lambda name: None)
        for _ in range(2):
            pool.record(("a", "b"), (1, -1))
            pool.flush()
        pool.close()
    old = [f"{name}.{'a' * 12}.tmp" for name in ("members/00000001", "players", "rlstash-pool", "rlstash-probe")]
    young = f"members/00000001.{'b' * 12}.tmp"
    for name in (*old, young, "packs/notes.pack", "results/notes.tmp", f"7.{'a' * 12}.tmp"):
        (folder / name).touch()
        os.utime(folder / name, None if name == young else (0, 0))
    merged = next(folder.glob("results/*-0-2"))
    writer, undamaged = merged.name[:16], merged.read_bytes()

    flip(merged)
    with pytest.raises(rlstash.CorruptCheckpoint):
        upkeep.clear_orphans(pool)
    merged.write_bytes(undamaged)
    cleared = [name for name, _ in upkeep.clear_orphans(pool)]
    assert cleared == sorted([*old, f"results/{writer}-0-1", f"results/{writer}-1-2"])
    assert Pool(folder).payoffs().games.sum() == 2
    assert upkeep.verify(pool) == []


def test_ratings_over_time(pool):
    assert overview.ratings_over_time(pool) == []
    before = time.time()
    pool.add({}, name="c")
    pool.record(("a", "b"), (1, -1))
    pool.record(("a", "b"), (-1, 1), games=9)
    pool.record(("c", "b"), (1, -1))
    times, games, (first, second, last) = zip(*overview.ratings_over_time(pool), strict=True)
    assert [before, *times] == sorted([before, *times])
    assert (list(first), first["a"] > first["b"], second["a"] < second["b"]) == (["a", "b"], True, True)
    assert games == (1, 10, 11)
    assert last == pool.ratings()

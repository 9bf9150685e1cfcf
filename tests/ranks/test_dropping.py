"""`Keep(drop=)` on a run that several ranks write."""

from pathlib import Path

import numpy as np
import pytest

import rlstash
from jobs import forked
from joint_runs import assert_all_ranks_read, held_at, place_on, whole_at, write_jointly
from rlstash import Keep
from rlstash.commands.copying import copy
from rlstash.commands.listing import list_checkpoints
from rlstash.commands.upkeep import gc, verify
from runs import disk, files, flip

KEEP = Keep(last=1, every=1, drop=["replay"])
REST = "model", "envs", "rank"
LOST = r"has lost 'replay' to the run's Keep\(drop=...\) rule"


def dropped(location):
    return {row.step: row.dropped for row in list_checkpoints(str(location)).rows}


def copies_on_disk(location, array):
    sample = array.tobytes()[-128:-64]
    return sum(Path(location, name).read_bytes().count(sample) for name in files(location))


@pytest.mark.parametrize("first_rule", [KEEP, None], ids=["packs of its own", "chunks move"])
def test_every_rank_loses_the_part_and_its_bytes(tmp_path, first_rule):
    write_jointly(tmp_path, [1, 2], keep=first_rule)
    write_jointly(tmp_path, [3], keep=KEEP)
    assert dropped(tmp_path) == {1: ["replay"], 2: ["replay"], 3: []}
    assert verify(str(tmp_path)).findings == []
    assert_all_ranks_read(tmp_path, 3)
    for step in 1, 2:
        assert_all_ranks_read(tmp_path, step, parts=REST)
        assert copies_on_disk(tmp_path, whole_at(step, 0)["model"]["shared"]) == 1
        for rank in range(3):
            assert [copies_on_disk(tmp_path, each) for each in whole_at(step, rank)["replay"].values()] == [0, 0]
            with pytest.raises(rlstash.CheckpointNotFound, match=LOST):
                rlstash.open(tmp_path, step, rank=rank).load("replay")
    sizes = [row.total_bytes for row in list_checkpoints(str(tmp_path)).rows]
    assert (
        sizes[2] - sizes[0] == 3 * whole_at(1, 0)["replay"]["own"].nbytes + whole_at(1, 0)["replay"]["sharded"].nbytes
    )
    assert disk(tmp_path) < sum(sizes)


def test_a_second_rule_thins_the_moved_chunks_again_and_a_copy_has_the_rest(tmp_path):
    run = tmp_path / "run"
    write_jointly(run, [1])
    write_jointly(run, [2], keep=KEEP)
    write_jointly(run, [3], keep=Keep(last=1, every=1, drop=["replay", "envs"]))
    copy(run, tmp_path / "copy")
    for location in run, tmp_path / "copy":
        assert dropped(location) == {1: ["replay", "envs"], 2: ["replay", "envs"], 3: []}
        assert_all_ranks_read(location, 1, parts=["model", "rank"])
        assert copies_on_disk(location, whole_at(1, 2)["envs"]) == 0


@pytest.mark.filterwarnings("ignore:In Keep's drop")
def test_a_part_that_only_one_rank_has(tmp_path):
    def state(step, rank, ranks):
        return {"envs": whole_at(step, rank)["envs"]} | ({"replay": whole_at(step, 1)["replay"]} if rank == 1 else {})

    write_jointly(tmp_path, [1, 2], state=state)
    with rlstash.Run(tmp_path, keep=KEEP) as run:
        run.save(3, whole_at(3, 0))
    assert dropped(tmp_path) == {1: ["replay"], 2: ["replay"], 3: []}
    assert copies_on_disk(tmp_path, whole_at(1, 1)["replay"]["own"]) == 0
    np.testing.assert_equal(rlstash.open(tmp_path, 1, rank=2).load(), state(1, 2, 3))


def test_bytes_that_another_rank_keeps_stay(tmp_path):
    def state(step, rank, ranks):
        table = whole_at(step, 0)["replay"]["own"]
        return {"replay": table, "pointer": table if rank else None}

    def work(group):
        with rlstash.Run(tmp_path, ranks=group) as run:
            run.save(1, state(1, group.rank, 2))

    forked(work, 2)
    with rlstash.Run(tmp_path, keep=KEEP) as run:
        run.save(2, state(2, 0, 1))
    assert dropped(tmp_path)[1] == ["replay"]
    np.testing.assert_equal(rlstash.open(tmp_path, 1, rank=1).load("pointer"), state(1, 1, 2)["pointer"])


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("has_read", [None, "envs", "model"])
def test_a_reader_from_before_the_drop_gets_the_rest_and_the_same_error(tmp_path, monkeypatch, rank, has_read):
    monkeypatch.setattr("rlstash.store.format._USUAL_MANIFEST", 100)  # so that each rank's body is read on its own
    write_jointly(tmp_path, [1])
    checkpoint = rlstash.open(tmp_path, rank=rank)
    if has_read:
        checkpoint.load(has_read)
    write_jointly(tmp_path, [2], keep=KEEP)
    with pytest.raises(rlstash.CheckpointNotFound, match=LOST):
        checkpoint.load("replay/sharded")
    np.testing.assert_equal(checkpoint.load("model"), whole_at(1, rank)["model"])


def test_gc_drops_once_a_tag_has_moved_and_hides_no_damage(tmp_path):
    write_jointly(tmp_path, [1])
    rlstash.open(tmp_path, rank=1).tag("paper")
    write_jointly(tmp_path, [2], keep=KEEP)
    assert_all_ranks_read(tmp_path, 1)
    flip(*place_on(tmp_path, 1, 2, "envs"))
    rlstash.open(tmp_path).tag("paper")
    assert gc(str(tmp_path)).thinned == [1]
    assert [(each.step, each.arrays, each.ranks) for each in verify(str(tmp_path)).findings] == [(1, ("envs",), (2,))]


def test_no_rank_resumes_from_one_that_has_lost_parts(tmp_path):
    def work(group):
        with pytest.raises(rlstash.CheckpointNotFound, match=LOST):
            rlstash.Run(tmp_path / "copy", ranks=group).resume(held_at(0, group.rank, 3))

    write_jointly(tmp_path / "run", [1, 2], keep=KEEP)
    copy(f"{tmp_path}/run@1", tmp_path / "copy")
    forked(work, 3)

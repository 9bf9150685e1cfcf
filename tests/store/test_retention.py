import errno
import math
import os

import numpy as np
import pytest

import rlstash
from rlstash import Keep
from runs import assert_is, disk, files, state_at, steps_of, write


@pytest.mark.parametrize(
    ("keep", "scores", "kept"),
    [
        (None, [1, 2, 3, 4], [1, 2, 3, 4]),
        (Keep(last=2), [1, 2, 3, 4], [3, 4]),
        (Keep(last=0), [1, 2, 3, 4], [4]),
        (Keep(every=2), [1, 2, 3, 4, 5], [2, 4, 5]),
        (Keep(best=1, by="return"), [9, 5, 4, 3], [1, 4]),
        (Keep(best=1, by="return"), [9, math.nan, 1, 0.5], [1, 4]),
        (Keep(best=1, by="return"), [math.nan, 1, math.nan, math.nan], [2, 4]),
        (Keep(best=2, by="return", mode="min"), [3, 1, 3, 2, 9], [2, 4, 5]),
        (Keep(best=1, by="return"), [5, 5, 5], [1, 3]),
        (Keep(best=1, by="eval", unscored=3), [1, 2, 3, 4], [2, 3, 4]),
    ],
)
def test_what_stays(tmp_path, keep, scores, kept):
    write(tmp_path, range(1, len(scores) + 1), scores, keep=keep)
    assert steps_of(tmp_path) == kept
    for step in kept:
        assert_is(rlstash.open(tmp_path, step).load(), step)


@pytest.mark.parametrize(
    "options", [{"last": -1}, {"every": 0}, {"best": 1}, {"unscored": 1}, {"mode": "high"}, {"last": 1.5}, {"by": 3}]
)
def test_bad_rules(options):
    with pytest.raises((ValueError, TypeError), match="Keep's"):
        Keep(**options)


def test_the_best_survives_restarts_and_a_late_score_changes_it(tmp_path):
    keep = Keep(last=2, best=1, by="return")
    write(tmp_path, [1, 2, 3], [9, 1, 2], keep=keep)
    write(tmp_path, [4], [3], keep=keep)
    assert rlstash.open(f"{tmp_path}@best").step == 1
    rlstash.open(tmp_path, 3).record({"return": 10})
    write(tmp_path, [5], [0], keep=keep)
    assert steps_of(tmp_path) == [3, 4, 5]
    write(tmp_path, [6], [0])
    assert rlstash.open(tmp_path, "best").step == 3


def test_a_tag_pins_until_it_moves(tmp_path):
    with rlstash.Run(tmp_path, keep=Keep(last=1)) as run:
        for step in range(1, 6):
            run.save(step, state_at(step))
            if step in (1, 3):
                rlstash.open(run).tag("../a b/É@x")
        assert steps_of(run) == [3, 5]
    assert_is(rlstash.open(f"{tmp_path}@../a b/É@x").load(), 3)


def test_a_deleted_checkpoint_says_so(tmp_path):
    write(tmp_path, [1])
    unread, read = rlstash.open(tmp_path), rlstash.open(tmp_path)
    read.load()
    write(tmp_path, [2], keep=Keep(last=1))
    for act in (unread.load, read.load, lambda: read.tag("x"), lambda: read.record({"a": 1})):
        with pytest.raises(rlstash.CheckpointNotFound, match="was deleted by the run's Keep rule"):
            act()


def test_only_our_own_files_are_deleted(tmp_path):
    write(tmp_path, [1])
    theirs = ["notes.txt", "packs/notes.pack", "packs/000001.tmp", "control/000001-00000001.notes", "logs/events"]
    (tmp_path / "logs").mkdir()
    for name in theirs:
        (tmp_path / name).write_text("mine")
    write(tmp_path, [2, 3], keep=Keep(last=1))
    assert steps_of(tmp_path) == [3]
    assert set(theirs) <= files(tmp_path).keys()


@pytest.mark.parametrize("code", [errno.ENOTEMPTY, errno.ENOENT, errno.EIO])
@pytest.mark.parametrize("victim", [".manifest", ".pack"])
def test_a_failed_delete_fails_no_save_and_is_retried(tmp_path, monkeypatch, code, victim):
    def unlink(path, unlink=os.unlink):
        if path.endswith(victim):
            raise OSError(code, os.strerror(code))
        unlink(path)

    with rlstash.Run(tmp_path, keep=Keep(last=1), global_rng=False) as run:
        with monkeypatch.context() as patch:
            patch.setattr(os, "unlink", unlink)
            for step in (1, 2, 3):
                run.save(step, {"weights": state_at(step)["weights"]})
            run.flush()
        assert sum(name.endswith(victim) for name in files(tmp_path)) == 3
        run.save(4, {"weights": state_at(4)["weights"]})
    assert sum(name.endswith((".manifest", ".pack")) for name in files(tmp_path)) == 2


@pytest.mark.parametrize("last", [1, 3])
@pytest.mark.parametrize("pattern", ["ring", "scattered", "all but a sliver"])
def test_the_folder_stays_within_twice_what_is_needed(tmp_path, pattern, last):
    rng = np.random.default_rng(0)
    state = {"buffer": rng.random((256, 1024)), "weights": rng.random(50_000)}
    with rlstash.Run(tmp_path, keep=Keep(last=last)) as run:
        for step in range(40):
            rows = {
                "ring": np.arange(step * 13, step * 13 + 13) % 256,
                "scattered": rng.choice(256, 30),
                "all but a sliver": np.arange(step, 256, 1 if step % 5 == 0 else 50),
            }[pattern]
            state["buffer"][rows] = rng.random((len(rows), 1024))
            state["weights"] += 1
            run.save(step, state)
            blobs = [blob for each in rlstash.checkpoints(run) for blob in each._reader.stored.body.contents.blobs]
            needed = {chunk.digest: chunk.length for blob in blobs for chunk in blob.chunks}
            assert disk(tmp_path) <= 2 * sum(needed.values())


def test_the_files_do_not_pile_up(tmp_path):
    counts = []
    with rlstash.Run(tmp_path, keep=Keep(last=2)) as run:
        for step in range(100):
            run.save(step, state_at(step, 3000))
            run.flush()
            counts.append(len(files(tmp_path)))
    assert max(counts[10:]) <= counts[9]

"""Release 0.1 and today's code on one run. Today's goes on from 0.1's packs, and 0.1 refuses what it could harm."""

import os
import shutil

import numpy as np
import pytest

import rlstash
from joint_runs import write_jointly
from old_release import process_of
from publishing import Learner, contents_of
from rlstash.storage import Folder
from rlstash.store.collection import gc
from rlstash.store.history import History
from rlstash.store.verify import verify
from runs import assert_is, blank, files, flip, manifest_of, state_at, steps_of

PRELUDE = """
import contextlib, io
from rlstash.cli import main
from runs import blank, state_at

def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        code = main(arguments)
    return f"exit {code}: {' '.join(output.getvalue().split())}"

def save(path, *steps, keep=None):
    with rlstash.Run(path, keep=keep) as run:
        for step in steps:
            run.save(step, state_at(step))
"""
CALLS = {
    "resume": "with rlstash.Run(path, keep=rlstash.Keep()) as run: run.resume(blank())",
    "steps": "for step in rlstash.Run(path, keep=rlstash.Keep()).steps(blank(), 99, every=1): pass",
    "save": "save(path, 98, 99, keep=rlstash.Keep())",
    "open": "rlstash.open(path).load()",
    "follow": "with rlstash.follow(path) as follower: follower.poll().load()",
    "gc": "result = command('gc', path)",
    "gc --set-aside": "result = command('gc', path, '--set-aside')",
    "ls": "result = command('ls', path)",
    "verify": "result = command('verify', path)",
    "cp": "result = command('cp', path, path + ' copy')",
}


@pytest.fixture(scope="module")
def released(released_source):
    with process_of(released_source) as process:
        assert process.run(PRELUDE) is None
        yield process


def save_without_resuming(path, state):
    with rlstash.Run(path) as run:
        run.save(3, state)


def reuses_packs(path):
    with rlstash.Run(path, keep=rlstash.Keep(last=2)) as run:
        run.resume(blank())
        run.save(3, state_at(3))


def has_only_resumed(path):
    with rlstash.Run(path) as run:
        run.resume(blank())


def deep_state():
    """Only its structure is new."""
    nested = []
    for _ in range(300):
        nested = [nested]
    return {"nested": nested, "weights": np.arange(5000.0)}


def nests_deeply(path):
    save_without_resuming(path, deep_state())


def has_a_ring_along_axis_1(path):
    save_without_resuming(path, rlstash.ring({"obs": np.ones((4, 100, 8)), "added": 3}, "obs", added="added", axis=1))


def has_records(path):
    save_without_resuming(path, {"replay": [(np.full(3, index), index, False) for index in range(5000)]})


def drops_a_part(path):
    with rlstash.Run(path, keep=rlstash.Keep(every=1, drop=["buffer"])) as run:
        run.save(3, state_at(3))


def has_several_ranks(path):
    """Nothing else in it needs version 2."""
    write_jointly(path, [3], state=lambda step, rank, ranks: state_at(step + rank))


def has_patches(path):
    """Its first publish needs nothing new."""
    shutil.rmtree(path)
    with rlstash.Run(path, keep=rlstash.Keep(last=2)) as run:
        Learner({"weights": (100, 100)}).publish(run, 1, 2)
    assert contents_of(path).chains


FORMAT_2 = [
    has_patches,
    has_several_ranks,
    reuses_packs,
    has_only_resumed,
    nests_deeply,
    has_a_ring_along_axis_1,
    has_records,
    drops_a_part,
]


@pytest.mark.parametrize("today", FORMAT_2)
def test_it_refuses_format_2_and_deletes_nothing(released, tmp_path, today):
    path = tmp_path / "run"
    assert released.run("save(path, 1, 2)", path=path) is None
    today(path)
    (path / "packs" / "000001-00000001-99.pack").write_bytes(b"an orphan, which any collection would take")
    before, steps = files(path), steps_of(path)
    for name, code in CALLS.items():
        said = released.run(code, path=path)
        assert said.startswith(("UnsupportedFormat: ", "exit 1: ")), (name, said)
        assert "has format version 2, and this rlstash reads version 1. Upgrade rlstash." in said, (name, said)
        assert "damage" not in said, (name, said)
        assert before.items() <= files(path).items(), name
    history = History(Folder(str(path)))
    assert [each.number for each in history.lineage] == steps
    assert verify(history) == []


def test_it_keeps_the_packs_that_a_damaged_manifest_reuses(released, tmp_path):
    """It would spare only those of the manifest's own epoch."""
    assert released.run("save(path, 1, 2)", path=tmp_path) is None
    with rlstash.Run(tmp_path, keep=rlstash.Keep()) as run:
        run.resume(blank())
        run.save(3, state_at(3))
    flip(manifest_of(tmp_path, 3), 40)
    before = files(tmp_path)
    assert "format version 2" in released.run(CALLS["gc"], path=tmp_path)
    assert files(tmp_path) == before


def test_it_refuses_a_pools_member_of_format_2_and_deletes_nothing(released, tmp_path):
    with rlstash.Pool(tmp_path) as pool:
        pool.add(deep_state(), name="new")
    for file in tmp_path.rglob("*"):
        os.utime(file, (0, 0))  # a pool's orphans go by their age
    before = files(tmp_path)
    said = released.run("rlstash.open(rlstash.Pool(path)['new']).load()", path=tmp_path)
    assert said.startswith("UnsupportedFormat: ")
    assert released.run(CALLS["verify"], path=tmp_path).startswith("exit 0")
    assert released.run(CALLS["gc"], path=tmp_path).startswith("exit 0")
    assert files(tmp_path) == before


def test_it_goes_on_from_a_run_that_needs_nothing_new(released, tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(1, state_at(1))
    assert released.run(CALLS["resume"], path=tmp_path) is None
    assert released.run(CALLS["save"], path=tmp_path) is None
    assert steps_of(tmp_path) == [99]


def test_its_run_goes_on_in_place(released, tmp_path):
    assert released.run("save(path, 1, 2, 3)", path=tmp_path) is None
    for step in (4, 5):
        with rlstash.Run(tmp_path, keep=rlstash.Keep()) as run:
            state, start = run.resume(blank())
            assert_is(state, start - 1)
            run.save(step, state_at(step))
        head = rlstash.open(tmp_path)._reader.stored.head
        assert head.new_bytes == state["weights"].nbytes
        assert {name for name in files(tmp_path) if name.startswith("packs/")} == set(head.packs)
    assert gc(Folder(str(tmp_path))).files == []
    assert steps_of(tmp_path) == [5]
    assert_is(rlstash.open(tmp_path).load(), 5)

"""Every command, on a run that several ranks wrote."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import processes
import rlstash
from jobs import forked
from joint_runs import SIZE, assert_all_ranks_read, held_at, place_on, whole_at, write_jointly
from rlstash.storage import Folder
from runs import disk, files, flip, manifest_of, steps_of, write

ROW = 8 * SIZE  # bytes
SHARED, FROZEN, SHARDED, OWN = ROW, ROW, 12 * ROW, 11 * ROW


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    location = tmp_path_factory.mktemp("ranks") / "run"
    write_jointly(location, [1, 2, 3])
    return location


@pytest.fixture
def run(cli, written):
    return shutil.copytree(written, "run")


def test_ls(cli, run):
    write("run", [4])
    rows = cli.json("ls", "run")
    assert [row["ranks"] for row in rows] == [3, 3, 3, 1]
    assert sum(row["new_bytes"] for row in rows) == disk("run/packs")
    assert rows[0]["new_bytes"] == pytest.approx(SHARED + FROZEN + SHARDED + 3 * OWN, rel=0.01)
    assert rows[0]["total_bytes"] == pytest.approx(3 * (SHARED + FROZEN + OWN) + SHARDED, rel=0.01)
    titles, first, *_ = cli("ls", "run").rows
    assert (titles[2:5], first[3:5]) == (["return", "ranks", "new"], ["1", "3"])
    assert "ranks" not in cli("ls", "run@4").out + cli("show", "run@4").out


def test_show(cli, run):
    for words, rank in ([], 0), (["--rank", 2], 2):
        found = cli.json("show", "run", *words)
        tree = {entry["path"]: entry for entry in found["tree"]}
        assert (found["ranks"], found["rank"], tree["rank"]["value"]) == (3, rank, str(rank))
        assert (tree["model/sharded"]["shape"], found["bytes"]) == ([5, SIZE], SHARED + FROZEN + SHARDED + OWN)
        assert f"3; this is the state of rank {rank}" in cli("show", "run", *words).out


@pytest.mark.parametrize("command", ["show run", "diff run run", "export run w.npz"])
def test_bad_ranks(cli, run, command):
    assert "has no rank 3: it was saved by ranks 0 to 2" in cli.error(*command.split(), "--rank", 3)
    cli(*command.split(), "--rank", -1, exit=2)


def test_export(cli, run):
    assert "6 arrays of rank 0" in cli("export", "run@2", "first.npz").out
    cli("export", "run@2", "last.npz", "--rank", 2, "--part", "replay")
    np.testing.assert_equal(np.load("first.npz")["model/sharded"], whole_at(2, 0)["model"]["sharded"])
    np.testing.assert_equal(dict(np.load("last.npz")), whole_at(2, 2)["replay"])


def changes(cli, *words):
    found = cli.json("diff", *words, exit=1)
    every = found["added"] + found["removed"] + found["changed"]
    return [(each["change"], each["path"], each.get("ranks")) for each in every]


def test_diff_looks_at_every_rank(cli, run):
    def state(step, rank, ranks):
        state = held_at(step, rank, ranks)
        state["model"]["shared"][0] = 7
        if rank == 2:
            state["envs"][5] = 7
            state["model"]["sharded"].pieces[0].array[0, 0] = 7
            del state["replay"]["own"]
        return state

    write_jointly("other", [3], state=state)
    assert cli("diff", "run", "run").out == "Identical: 7 values, bit for bit, on all 3 ranks.\n"
    assert changes(cli, "run", "other") == [
        ("removed", "replay/own", [2]),
        ("changed", "model/shared", [0, 1, 2]),
        ("changed", "model/sharded", [0, 1, 2]),
        ("changed", "envs", [2]),
    ]
    out = cli("diff", "run", "other", exit=1).out
    assert "changed  ranks 0-2  model/shared " in out
    assert out.endswith("0 added, 1 removed, 3 changed, 3 the same.\n")
    assert changes(cli, "run", "other", "--part", "envs") == [("changed", "", [2])]
    assert changes(cli, "run", "other", "--part", "replay/own") == [("removed", "", [2])]
    cli("diff", "run", "other", "--part", "envs", "--rank", 1)
    own = [("changed", path, None) for path in ("replay/own", "envs", "rank")]
    assert changes(cli, "run", "run", "--rank", 0, "--rank", 1) == own


def test_diff_between_different_numbers_of_ranks(cli, run):
    write_jointly("two", [3], ranks=2)
    assert "OLD has 3 ranks and NEW has 2" in cli("diff", "run", "two", "--part", "model").out
    assert {ranks[0] for *_, ranks in changes(cli, "two", "run")} == {2}
    np.savez("w.npz", **whole_at(3, 0)["replay"])
    parts = "--part", "/", "--part", "replay"
    assert changes(cli, "w.npz", "run", *parts) == [("changed", "own", [1]), ("changed", "own", [2])]
    cli("diff", "w.npz", "run", *parts, "--rank", 0)


def test_verify_reads_each_stored_chunk_once(cli, run, monkeypatch):
    sizes = []
    read_into = Folder.read_into
    monkeypatch.setattr(Folder, "read_into", lambda *args: sizes.append(read_into(*args)) or sizes[-1])
    assert cli.json("verify", "run")["sound"] == [1, 2, 3]
    assert sum(sizes) == disk("run/packs")


def test_verify_says_whose_arrays_are_damaged(cli, run):
    flip(*place_on("run", 1, 2, "envs"))
    flip(*place_on("run", 2, 1, "model/shared"))
    found = cli.json("verify", "run", exit=1)
    findings = [(each["step"], each["arrays"], each["ranks"]) for each in found["findings"]]
    assert (found["sound"], findings) == ([3], [(1, ["envs"], [2]), (2, ["model/shared"], [0, 1, 2])])
    assert "which damages envs of rank 2" in cli("verify", "run@1", exit=1).out


def test_verify_says_whose_body_is_damaged(cli, run):
    flip(manifest_of("run", 2), -1)
    assert ".2.manifest (rank 2) is damaged" in cli("verify", "run", exit=1).out
    assert [each["ranks"] for each in cli.json("verify", "run", exit=1)["findings"]] == [[2]]
    assert "1 damaged checkpoint" in cli.error("cp", "run", "copy")
    assert cli.json("verify", "copy")["sound"] == [1, 3]


def test_gc_takes_the_orphans_of_every_rank_and_nothing_else(cli, run):
    before = files("run")
    Path("run/packs/000001-00000002-999-rank2.pack").write_bytes(b"orphan")
    assert cli.json("gc", "run")["bytes"] == 6
    assert files("run") == before


def test_a_copy_is_as_small_and_a_job_goes_on_from_it(cli, run):
    def work(group):
        with rlstash.Run("copy", ranks=group) as run:
            state, start = run.resume(held_at(0, group.rank, 3))
            run.save(start, state)

    rlstash.open("run@2", rank=1).tag("paper")
    cli("cp", "run", "copy")
    assert disk("copy/packs") <= disk("run/packs")
    for step in 1, 2, 3:
        assert_all_ranks_read("copy", step)
    forked(work, 3)
    cli("diff", "run", "copy@4")
    rows = cli.json("ls", "copy")
    assert (rows[1]["tags"], rows[3]["ranks"]) == (["paper"], 3)
    assert rows[3]["new_bytes"] < 2 * ROW  # each rank has found its own packs, and builds on them


def test_one_checkpoint_through_a_bucket(cli, run, s3):
    cli("cp", "run@2", s3, "--step", 7)
    assert cli.json("verify", s3)["sound"] == [7]
    cli("cp", s3, "back")
    assert "on all 3 ranks" in cli("diff", "run@2", "back@7").out
    assert disk("back/packs") == pytest.approx(SHARED + FROZEN + SHARDED + 3 * OWN, rel=0.01)


def test_a_killed_copy_goes_on(cli, run):
    code = """
        from rlstash.commands.copying import copy
        copy("run", "copy", progress=lambda done, total: done > total / 2 and os.kill(os.getpid(), signal.SIGKILL))
    """
    processes.run(code, exit=-signal.SIGKILL)
    assert steps_of("copy") == [1]
    cli("cp", "run", "copy")
    for step in 1, 2, 3:
        assert_all_ranks_read("copy", step)
    assert sum(row["new_bytes"] for row in cli.json("ls", "copy")) == disk("copy/packs")


def test_damage_to_one_rank_is_not_copied(cli, run):
    flip(*place_on("run", 2, 2, "envs"))
    assert "'envs' is damaged" in cli.error("cp", "run", "copy")
    assert cli.json("verify", "copy") == {"ok": True, "sound": [1, 3], "findings": []}

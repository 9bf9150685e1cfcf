"""`verify` and `gc`."""

from pathlib import Path

import numpy as np

import rlstash
from runs import assert_is, cut, files, flip, manifest_of, place_of, steps_of, write


def test_verify_names_the_step_the_file_and_the_array(cli):
    write("run", [1, 2, 3])
    assert cli("verify", "run").out == "No damage in 3 checkpoints.\n"
    pack, offset = place_of("run", 2, "weights")
    flip(pack, offset + 100)
    found = cli.json("verify", "run", exit=1)
    assert (found["ok"], found["sound"]) == (False, [1, 3])
    assert [(each["step"], each["file"], each["arrays"]) for each in found["findings"]] == [
        (2, f"packs/{pack.name}", ["weights"])
    ]
    first, last = cli("verify", "run", exit=1).out.splitlines()
    assert first.startswith(f"step 2: packs/{pack.name}")
    assert first.endswith("weights")
    assert last == "Found 1 problem. Undamaged steps: 1, 3."
    assert cli.json("verify", "run@3") == {"ok": True, "sound": [3], "findings": []}
    assert cli.json("verify", "run@2", exit=1)["sound"] == []


def test_verify_finds_a_cut_manifest(cli):
    write("run", [1, 2])
    cut(manifest := manifest_of("run", 2))
    assert manifest.name in cli("verify", "run", exit=1).out
    assert manifest.name in cli.json("verify", "run@2", exit=1)["findings"][0]["problem"]


def test_verify_of_a_pool(cli, league):
    assert cli.json("verify", league())["sound"] == ["rock", "paper", "scissors"]
    key = rlstash.Pool("league")["paper"]._entry.key
    flip(next(Path("league/packs").glob(f"{key}*.pack")), -1)
    assert [each["member"] for each in cli.json("verify", "league", exit=1)["findings"]] == ["paper"]
    cli("verify", "league@rock")
    cli("verify", "league@paper", exit=1)


def test_verify_of_another_tools_file(cli):
    np.savez("w.npz", w=np.arange(1000.0))
    assert "may lack checksums" in cli("verify", "w.npz").out
    flip(Path("w.npz"), 4000)
    assert not cli.json("verify", "w.npz", exit=1)["ok"]


def test_gc_deletes_what_a_dry_run_names_and_no_more(cli):
    keep = rlstash.Keep(last=1, best=1, by="eval", unscored=5)
    write("run", [1, 2, 3], keep=keep)
    for step, score in (1, 9), (2, 0):
        rlstash.open("run", step).record({"eval": score})
    Path("run/notes.txt").write_text("mine")
    Path("run/packs/mine.pack").write_text("mine")
    assert "no: goes at the next gc" in cli("ls", "run").out.splitlines()[2]
    before = files("run")
    planned = cli.json("gc", "run", "--dry-run")
    assert "Would delete" in cli("gc", "run", "--dry-run").out
    assert (planned["steps"], files("run")) == ([2], before)
    assert cli.json("gc", "run") == planned | {"dry_run": False}
    assert sorted(before.keys() - files("run").keys()) == sorted(planned["files"])
    assert planned["bytes"] == sum(before[name] for name in planned["files"])
    assert {"notes.txt", "packs/mine.pack"} <= files("run").keys()
    for step in 1, 3:
        assert_is(rlstash.open("run", step).load(), step)
    assert cli("gc", "run").out == "Nothing to delete.\n"


def test_set_aside_and_damaged_checkpoints_go_only_when_asked(cli):
    write("run", [1, 2, 3])
    cut(manifest_of("run", 1))
    with rlstash.Run("run") as run:
        run.rewind(2)
    assert cli.json("gc", "run")["steps"] == []
    assert "steps 1, 3." in cli("gc", "run", "--set-aside").out
    assert steps_of("run") == cli.json("verify", "run")["sound"] == [2]


def test_gc_of_a_pool(cli, league):
    litter = Path(league(), "packs", f"{'ab' * 12}-0.pack")
    litter.write_bytes(b"left by a killed add")
    assert cli.json("gc", "league", "--dry-run")["files"] == [f"packs/{litter.name}"]
    assert litter.exists()
    assert cli("gc", "league").out == "Deleted 1 file, 20 B.\n"
    assert not litter.exists()
    cli("verify", "league")


def test_gc_refuses_any_other_folder(cli):
    Path("mine/packs").mkdir(parents=True)
    Path("mine/packs/000001-00000001-0.pack").touch()
    assert "no run or pool" in cli.error("gc", "mine")
    assert len(files("mine")) == 1

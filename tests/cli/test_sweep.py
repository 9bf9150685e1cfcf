"""The commands on a folder of runs."""

import math
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlstash
from rlstash.cli import output
from rlstash.commands.sweep_curves import mean_curve
from rlstash.commands.sweep_runs import RunSummary
from rlstash.commands.sweep_settings import Settings
from rlstash.storage.bucket import Bucket
from rlstash.store import format
from runs import cut, disk, files, flip, manifest_of, place_of, steps_of, write

BEST = rlstash.Keep(last=1, best=1, by="return")


def by_name(rows):
    return {row["run"]: row for row in rows}


def write_two(folder):
    write(f"{folder}/ppo/seed2", [1, 2, 3], [1, 9, 2], keep=BEST, config={"optim": {"lr": 0.1}, "seed": 2, "same": 1})
    write(f"{folder}/ppo/seed10", [5], [4], keep=BEST, config={"optim": {"lr": 0.25}, "seed": 10, "same": 1})


def make_newer(path):
    path.write_bytes(format.encode("anything", format.VERSION + 1))


def test_ls(cli, league):
    write_two("runs")
    with rlstash.Run("runs/ppo/seed10") as run:
        run.finish()
    rlstash.open("runs/ppo/seed10").record({"return": 6})
    write("runs/last", [1, 2], [7, 3], keep=rlstash.Keep(last=1), config={"seed": 1, "same": 1, "log_dir": "x"})
    league("runs/last/league")
    Path("runs/logs/tb").mkdir(parents=True)
    np.savez("runs/old.npz", w=np.ones(1))

    rows = by_name(cli.json("ls", "runs"))
    assert list(rows) == ["last", "ppo/seed2", "ppo/seed10"]
    assert [(row["step"], row["status"], row["checkpoints"]) for row in rows.values()] == [
        (2, "unfinished", 1),
        (3, "unfinished", 2),
        (5, "finished", 1),
    ]
    assert [(row["best"]["value"], row["best"]["step"], row["best"]["kept"]) for row in rows.values()] == [
        (7, 1, False),
        (9, 2, True),
        (6, 5, True),
    ]
    assert rows["ppo/seed2"]["settings"] == {"optim.lr": 0.1, "seed": 2}
    for name, row in rows.items():
        assert row["bytes"] == pytest.approx(disk(f"runs/{name}/packs"), rel=0.1)
    outcome = cli("ls", "runs")
    header, last, _, finished = outcome.rows[:4]
    assert header == ["run", "step", "status", "best", "return", "size", "optim.lr", "seed"]
    assert (last[2], last[5:7], last[-2:]) == ("saved", ["ago", "(7)"], ["-", "1"])
    assert (finished[:4], finished[-2:]) == (["ppo/seed10", "5", "finished", "6"], ["0.25", "10"])
    assert "also differ in log_dir" in outcome.out
    assert "last/league" in outcome.out
    assert cli("ls", "runs", "--all").rows[0][-1] == "log_dir"


@pytest.mark.parametrize(
    ("keep", "name", "title", "value"),
    [
        (rlstash.Keep(last=3, by="x", mode="min"), "x", "lowest x", "1"),
        (None, "charts/episodic_return", "best charts/episodic_return", "3"),
        (None, "reward_loss", "lowest reward_loss", "1"),
        (None, "entropy", "last entropy", "2"),
    ],
)
def test_what_counts_as_best(cli, keep, name, title, value):
    with rlstash.Run("runs/a", keep=keep) as run:
        for step, score in enumerate([math.nan, 3, 1, 2]):
            run.save(step, {}, metrics={name: score})
    header, row, _ = cli("ls", "runs").rows
    assert (" ".join(header[3:-1]), row[6]) == (title, value)


def test_a_narrow_terminal_and_users_text(cli, monkeypatch):
    for index in range(2):
        config = {f"setting{number}": f"\x1b[2J{'x' * 99}{index}" for number in range(20)}
        write(f"runs/{'long' * 40}\n{index}", [1], [1], config=config)
    monkeypatch.setattr(output, "terminal_width", lambda: 80)
    out = cli("ls", "runs").out
    assert max(map(len, out.splitlines())) <= 80
    assert (r"long\n1" in out, "xx0" in out, "xx1" in out) == (True, True, True)


def test_one_bad_run_stops_nothing(cli):
    for name in "cut", "flipped", "good", "lost", "newer", "newer-mark", "unmarked":
        write(f"runs/{name}", [1, 2], config={"name": name})
    rlstash.Run("runs/empty").close()
    cut(manifest_of("runs/cut", 2))
    flip(*place_of("runs/flipped", 2, "weights"))
    for manifest in list(Path("runs/lost/control").glob("*.manifest")):
        manifest.unlink()
    make_newer(manifest_of("runs/newer", 2))
    make_newer(Path("runs/newer-mark/rlstash-run"))
    Path("runs/unmarked/rlstash-run").unlink()
    orphan = Path("runs/unmarked/packs/000001-00000001-99.pack")
    orphan.write_bytes(b"orphan")

    assert {row["run"]: (row["status"], row["step"]) for row in cli.json("ls", "runs", exit=1)} == {
        "cut": ("damaged", 1),
        "empty": ("empty", None),
        "flipped": ("unfinished", 2),
        "good": ("unfinished", 2),
        "lost": ("damaged", None),
        "newer": ("newer format", None),
        "newer-mark": ("newer format", None),
        "unmarked": ("unfinished", 2),
    }
    assert cli("ls", "runs", exit=1).err.count("\n") == 4
    verified = cli.json("verify", "runs", exit=1)
    assert [row["run"] for row in verified["runs"] if row["ok"]] == ["empty", "good", "unmarked"]
    assert by_name(verified["runs"])["flipped"]["findings"][0]["arrays"] == ["weights"]
    out = cli("verify", "runs", exit=1).out
    assert out.endswith("Problems in 5 of 8 runs: cut, flipped, lost, newer, newer-mark.\n")
    assert "newer: Not verified: " in out
    before = files("runs")
    assert cli("gc", "runs", exit=1).out.endswith("6 B, in 1 of 8 runs. It failed for lost, newer, newer-mark.\n")
    assert before.keys() - files("runs").keys() == {str(orphan.relative_to("runs"))}
    assert "Upgrade rlstash" in cli("report", "runs", "-o", "-").out


def test_links_hidden_folders_and_runs_in_runs(cli):
    for name in "runs/b", "runs/b/actors", "runs/.snapshot/b", "elsewhere/c", "beside":
        write(name, [1])
    for link, target in ("a-latest", "b"), ("loop", "loop"), ("up", ".."), ("b/back", ".."), ("gone", "nothing"):
        os.symlink(target, f"runs/{link}")
    os.symlink("../elsewhere", "runs/linked")
    os.symlink("../runs", "elsewhere/again")
    assert list(by_name(cli.json("ls", "runs"))) == ["b", "b/actors", "linked/c"]
    assert "it holds runs, such as 'b'" in cli.error("show", "runs")
    orphan = Path("elsewhere/c/packs/000001-00000001-99.pack")
    orphan.touch()
    assert "linked/c: Left alone" in cli("gc", "runs").out
    assert orphan.exists()
    cli("gc", "runs/linked")
    assert not orphan.exists()


def test_a_folder_that_cannot_be_listed_is_a_finding(cli, monkeypatch):
    write_two("runs")
    Path("runs/private").mkdir()
    scandir = os.scandir

    def refusing(path):
        if path.endswith("private"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert [row["status"] for row in cli.json("ls", "runs", exit=1)] == ["unfinished", "unfinished", "unreadable"]
    assert "Permission denied" in cli("verify", "runs", exit=1).out


def test_gc_deletes_what_a_dry_run_names_and_keeps_what_is_set_aside(cli, league):
    write("runs/a", [1, 2, 3], keep=rlstash.Keep(last=1, best=1, by="eval", unscored=5))
    for step, score in (1, 9), (2, 0):
        rlstash.open("runs/a", step).record({"eval": score})
    write("runs/b", [1, 2])
    with rlstash.Run("runs/b") as run:
        run.rewind(1)
    Path(league("runs/league"), "packs", f"{'ab' * 12}-0.pack").write_bytes(b"left by a killed add")
    before = files("runs")
    assert "one run at a time" in cli("gc", "runs", "--set-aside", exit=2).err
    assert [row["steps"] for row in cli.json("gc", "runs", "--set-aside", "--dry-run")["runs"]] == [[2], [2], []]
    planned = cli.json("gc", "runs", "--dry-run")
    assert "in 2 of 2 runs and 1 pool" in cli("gc", "runs", "--dry-run").out
    assert files("runs") == before
    assert cli.json("gc", "runs") == planned | {"dry_run": False}
    named = {f"{row['run']}/{file}" for row in planned["runs"] for file in row["files"]}
    assert before.keys() - files("runs").keys() == named
    assert (steps_of("runs/a"), len(cli.json("ls", "runs/b", "--all"))) == ([1, 3], 2)
    assert cli("gc", "runs").out == "Nothing to delete in 2 runs and 1 pool.\n"
    assert cli.json("verify", "runs")["ok"]


@pytest.mark.parametrize("names", [["only"], ["a/x", "b/y"], ["0/checkpoints", "1/checkpoints"], ["checkpoints"]])
def test_the_rest_say_that_it_holds_runs(cli, names):
    for name in names:
        write(f"runs/{name}", [1])
    assert list(by_name(cli.json("ls", "runs"))) == names
    for call in rlstash.open, rlstash.checkpoints:
        with pytest.raises(rlstash.CheckpointNotFound, match=f"holds runs, such as '{names[0]}'"):
            call("runs")
    for command in "show runs", "show runs@best", "diff runs runs", "cp runs copy", "export runs w.npz":
        assert "holds runs" in cli.error(*command.split())


@pytest.mark.filterwarnings("always:Reading another tool")
def test_another_tools_checkpoints_beside_a_run_stay_what_they_are(cli):
    Path("old").mkdir()
    for epoch in 1, 2:
        Path(f"old/model-{epoch}.pkl").write_bytes(pickle.dumps(([np.ones(epoch)], (), 0)))
    write("old/copy", [1])
    assert [row["step"] for row in cli.json("ls", "old")] == [1, 2]
    assert "also holds runs, such as 'copy'" in cli("ls", "old").err
    cut(Path("old/model-2.pkl"))
    assert cli.json("verify", "old", exit=1)["sound"] == [1]
    Path("old/model-2.pkl").unlink()
    shutil.copytree("old/copy", "old/second")
    assert list(by_name(cli.json("ls", "old"))) == ["copy", "second"]
    with pytest.warns(rlstash.StashWarning, match="also holds runs"):
        assert rlstash.open("old").step == 1


def test_in_a_bucket(cli, s3, monkeypatch):
    write_two(s3)
    write_two("runs")
    same = ("run", "status", "step", "best", "bytes", "settings")
    requests = []
    request = Bucket._request
    monkeypatch.setattr(Bucket, "_request", lambda *args: requests.append(args) or request(*args))
    for remote, local in zip(cli.json("ls", s3), cli.json("ls", "runs"), strict=True):
        assert [remote[key] for key in same] == [local[key] for key in same]
    folders, runs, checkpoints = 2, 2, 3
    assert len(requests) <= 6 + folders + 5 * runs + checkpoints
    assert cli("verify", s3).out.count("No damage") == 3
    assert cli("gc", s3).out == "Nothing to delete in 2 runs.\n"
    assert "holds runs, such as 'ppo/seed2'" in cli.error("show", s3)


def grouped(configs):
    runs = [RunSummary(name, name, config=config) for name, config in configs.items()]
    return sorted([run.name for run in group.runs] for group in Settings(runs).groups())


@pytest.mark.parametrize(
    "noise",
    [
        lambda seed, number: {"run_name": "abcd"[number], "hostname": f"node{number % 3}"},
        lambda seed, number: {"trainer": {"logDir": Path("abcd"[number])}, "device": f"cuda:{seed}"},
        lambda seed, number: {"started": 1798761600.5 + number // 3, "out": f"out/2027-01-01_12-00-0{number // 3}"},
        lambda seed, number: {"anything": f"Pong-v5__ppo__{seed}"},
        lambda seed, number: {"name": ["brave-sun", "calm-sea", "red-fox", "old-oak"][number]},
        lambda seed, number: {"x": f"3fa85f64{number}", "wandb": {"group": "abcd"[number]}},
        lambda seed, number: {"env": {"seed": 1000 + number}, "steps": [1e6, 10**6][seed - 1], "clip": math.nan},
    ],
)
def test_bookkeeping_does_not_split_seeds(noise):
    grid = {"a": (0.1, 1), "b": (0.1, 2), "c": (0.2, 1), "d": (0.2, 2)}
    configs = {name: {"lr": lr, "seed": seed} | noise(seed, "abcd".index(name)) for name, (lr, seed) in grid.items()}
    assert grouped(configs) == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("env_id", ["CartPole-v1", "Hopper-v2"]),
        ("model_name_or_path", ["org/qwen-2025-01-01", "org/qwen-2025-06-01"]),
        ("activation", ["relu", "tanh"]),
        ("lr", [0.1, 0.2]),
        ("seed_steps", [1, 2]),
        ("action_repeat", [1, 2]),
        ("total_steps", [1_600_000_000, 1_800_000_000]),
        ("layers", [[64] * 9 + [1], [64] * 9 + [2]]),
        ("mask", [np.arange(2000), np.where(np.arange(2000) == 1000, 0, np.arange(2000))]),
        ("huge", [[1 << 20_000], [1 << 20_001]]),
        ("normalise", [True, None]),
    ],
)
def test_a_choice_splits_even_with_one_seed_each(name, values):
    assert grouped({"a": {name: values[0], "seed": 1}, "b": {name: values[1], "seed": 2}}) == [["a"], ["b"]]


def test_a_name_that_seeds_share_is_a_choice_and_folders_decide_the_rest():
    scripts = {f"{name}{seed}": {"exp_name": name, "seed": seed} for name in ("dqn", "ppo") for seed in (1, 2)}
    assert grouped(scripts) == [["dqn1", "dqn2"], ["ppo1", "ppo2"]]
    only_seeds = {name: {"seed": config["seed"]} for name, config in scripts.items()}
    assert grouped(only_seeds) == [["dqn1", "dqn2"], ["ppo1", "ppo2"]]
    names = ["dqn/seed1", "dqn/seed2", "lr0.1", "lr0.2", "ppo/0", "ppo/1"]
    assert grouped({name: {} for name in names}) == [names[:2], ["lr0.1"], ["lr0.2"], names[4:]]


def test_a_mean_interpolates_and_never_extrapolates():
    curves = [{0: 0, 10: 10, 20: 40}, {0: 2, 5: 7, 7: math.nan, 10: 12}, {}]
    runs = [RunSummary("", "", curves={step: {"x": value} for step, value in each.items()}) for each in curves]
    curve = mean_curve(runs, "x")
    assert (list(curve.steps), list(curve.mean)) == ([0, 5, 10, 20], [1, 6, 11, 40])
    assert list(curve.deviation) == pytest.approx([2**0.5] * 3 + [0])
    assert list(curve.is_of_all) == [True, True, True, False]

"""`ls` and `show`."""

import gzip
import math
import pickle
from argparse import Namespace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import rlstash
from runs import cut, files, manifest_of, write


def test_ls_says_why_each_checkpoint_is_kept(cli):
    keep = rlstash.Keep(last=2, every=20, best=1, by="return")
    write("run", [5], [0], keep=keep)
    rlstash.open("run").tag("paper")
    write("run", [10, 20, 30, 41, 42], [9, 1, 2, math.nan, 3.5], keep=keep)
    rlstash.open("run@20").record({"eval": -math.inf})

    rows = cli.json("ls", "run")
    assert [(row["step"], row["kept"], row["tags"], row["metrics"]) for row in rows] == [
        (5, ["tagged"], ["paper"], {"return": 0}),
        (10, ["best"], [], {"return": 9}),
        (20, ["every"], [], {"return": 1, "eval": None}),
        (41, ["last"], [], {"return": None}),
        (42, ["newest"], [], {"return": 3.5}),
    ]
    assert 240_000 <= rows[-1]["total_bytes"] < 260_000
    assert 60_000 < rows[-1]["new_bytes"] < 90_000  # the weights, and not the buffer
    header, *lines = cli("ls", "run").rows
    assert header == ["step", "time", "return", "eval", "new", "total", "kept"]
    assert (lines[0][-2:], lines[2][3:5], lines[3][3]) == (["tagged", "paper"], ["1", "-inf"], "nan")
    for at, step in ("best", 10), ("paper", 5), (20, 20):
        assert [row["step"] for row in cli.json("ls", f"run@{at}")] == [step]


def test_ls_of_an_empty_a_rewound_and_a_finished_run(cli):
    rlstash.Run("run")
    assert (cli("ls", "run").out, cli.json("ls", "run")) == ("No checkpoints yet.\n", [])
    write("run", [1, 2, 3])
    with rlstash.Run("run") as run:
        run.rewind(1)
        run.finish()
    assert cli("ls", "run").out.endswith("The run is finished. 2 more checkpoints set aside: see --all.\n")
    assert [row["kept"] for row in cli.json("ls", "run", "--all")] == [["newest"], ["set aside"], ["set aside"]]


def test_ls_lists_what_is_sound_beside_damage(cli):
    write("run", [1, 2])
    cut(manifest := manifest_of("run", 2))
    outcome = cli("ls", "run", exit=1)
    assert [(row[0], row[-1]) for row in outcome.rows[1:]] == [("1", "newest"), ("2", "damaged")]
    assert manifest.name in outcome.err
    assert [bool(row["problem"]) for row in cli.json("ls", "run", exit=1)] == [False, True]


def test_ls_of_a_numbered_folder(cli):
    Path("trax").mkdir()
    for epoch in 1, 2, 10:
        Path(f"trax/model-{epoch:06}.pkl").write_bytes(pickle.dumps(([np.ones(epoch)], (), 0)))
    assert [(row["step"], row["total_bytes"]) for row in cli.json("ls", "trax")] == [(1, 8), (2, 16), (10, 80)]
    assert cli.json("show", "trax@2")["step"] == 2
    cut(Path("trax/model-000002.pkl"))
    assert [row["format"] == "unreadable" for row in cli.json("ls", "trax", exit=1)] == [False, True, False]
    assert cli.json("verify", "trax", exit=1)["sound"] == [1, 10]


def test_show(cli):
    write("parent", [3])
    config = Namespace(lr=0.1, bounds=[-math.inf, math.nan], scale=np.float64(2), folder=Path("logs"))
    with rlstash.Run("run", config=config) as run:
        run.resume(rlstash.open("parent").load(), warm_start="parent")
        tied = np.ones((3, 4), np.float32)
        state = {"model": {"w": tied, "half": np.ones(5, ml_dtypes.bfloat16)}, "tied": tied, "n": 7}
        with pytest.warns(rlstash.InexactWarning, match="a resume will refuse a fresh state"):
            run.save(4, state, metrics={"loss": math.nan})
    shown = cli.json("show", "run")
    assert (shown["step"], shown["bytes"], shown["metrics"]) == (4, 58, {"loss": None})
    assert shown["parent"].endswith("parent@3")
    assert shown["versions"]["numpy"] == np.__version__
    assert (shown["config"]["lr"], shown["config"]["bounds"]) == (0.1, [None, None])
    assert [list(leaf.values()) for leaf in shown["tree"]] == [
        ["model/w", "float32", [3, 4], 48, ""],
        ["model/half", "bfloat16", [5], 10, ""],
        ["tied", "float32", [3, 4], 48, ""],
        ["n", "int", None, None, "7"],
    ]
    rows = cli("show", "run").rows
    for row in "model/w 48 B float32 (3, 4)", "bounds [-inf, nan]", "scale 2.0", f"parent {shown['parent']}":
        assert row.split() in rows
    assert [leaf["path"] for leaf in cli.json("show", "run", "--part", "model")["tree"]] == ["w", "half"]
    assert "Did you mean 'model'?" in cli.error("show", "run", "--part", "modle")


def test_show_shortens_long_sequences(cli):
    with rlstash.Run("run") as run:
        run.save(0, {"replay": [np.ones(2) for _ in range(1200)], "last": 1})
    out = cli("show", "run").out
    assert ("1,200 arrays" in out, "replay/0 " in out, "\nlast " in out) == (True, False, True)
    out = cli("show", "run", "--part", "replay").out
    assert ("\n99 " in out, "\n100 " in out) == (True, False)
    assert "1,100 more entries" in out
    assert "replay/1199 " in cli("show", "run", "--all").out


def test_values_that_json_cannot_hold(cli):
    loop = []
    loop.append(loop)
    rlstash.Pool("pool").add({"w": np.ones(1)}, meta={"loop": loop})
    assert cli.json("ls", "pool")[0]["meta"] == {"loop": ["..."]}
    with rlstash.Run("run", config={"huge": 1 << 20_000, "z": 1j, "keys": {(1, 2): b"\xff"}}) as run:
        run.save(0, np.ones(2))
    config = cli.json("show", "run")["config"]
    assert config == {"huge": hex(1 << 20_000), "z": "1j", "keys": {"(1, 2)": r"b'\xff'"}}
    assert ["(root)", "16", "B", "float64", "(2,)"] in cli("show", "run").rows


def test_another_tools_file_is_known_by_its_content(cli):
    Path("model [1]@é").write_bytes(gzip.compress(pickle.dumps({"w": np.ones((2, 3))})))
    assert [(row["step"], row["total_bytes"]) for row in cli.json("ls", "model [1]@é")] == [(None, 48)]
    assert ["w", "48", "B", "float64", "(2,", "3)"] in cli("show", "model [1]@é").rows


@pytest.mark.parametrize("command", ["ls", "show", "verify", "gc --dry-run", "report -o -"])
def test_looking_leaves_no_trace(cli, league, command):
    write("run", [1, 2])
    league()
    before = files(".")
    cli(*command.split(), "run")
    cli(*command.split(), "league@rock" if command == "show" else "league")
    assert files(".") == before

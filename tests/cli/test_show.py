"""`show`'s summary of a large state."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import rlstash
from rlstash.cli import output


def layers(count):
    names = [f"model.layers.{layer}.{name}.weight" for layer in range(count) for name in ("attn.q", "attn.k", "mlp")]
    return {name: np.zeros((2, 4), np.float32) for name in ["model.embed.weight", *names, "lm_head.weight"]}


def nested(depth):
    return {"a": nested(depth - 1), "b": nested(depth - 1)} if depth else np.zeros(1)


STATES = {
    "language model": lambda: layers(100),
    "q-table": lambda: {"q": {(x / 2, y): [0.5] * 4 for x in range(40) for y in range(40)}, "episode": 3},
    "wide": lambda: {f"{'long name ' * 20}{index}": np.zeros(index) for index in range(200)},
    "deep": lambda: nested(8),
    "one branch": lambda: {"agent": {"net": layers(30)}},
    "paths that are spelt twice": lambda: {1: 0, "1": 1, "a": 2, "a.b": 3, "": 4, "/": 5, "rest": [6] * 50},
}


@pytest.mark.parametrize("name", STATES)
def test_any_state_fits_a_small_terminal(cli, monkeypatch, name):
    with rlstash.Run("run", config={f"setting{index}": "x" * index for index in range(150)}) as run:
        run.save(1, STATES[name](), metrics={f"metric{index}": index for index in range(50)})
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    monkeypatch.setattr(output, "terminal_width", lambda: 80)
    source, *lines = cli("show", "run").out.splitlines()
    assert source.endswith("run@1")
    assert len(lines) <= 22
    assert max(map(len, lines)) <= 80
    assert "--part" in lines[-1]
    everything = cli("show", "run", "--all").out
    assert "setting149" in everything
    assert everything.partition("shape or value\n")[2].count("\n") == len(cli.json("show", "run")["tree"])


def test_each_line_adds_up_and_names_a_part(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("LINES", "32")
    with rlstash.Run("run") as run:
        run.save(1, {"policy": layers(100), "replay": {"obs": np.zeros((50, 4)), "at": 7}, "returns": [1.5] * 99})
    table = cli("show", "run").out.partition("shape or value\n")[2].splitlines()[:-1]
    rows = {path: " ".join(rest) for path, *rest in map(str.split, table)}
    assert rows.pop("(all)") == "11.3 kB float32, ... 303 arrays of 2,616 numbers, 100 values"
    assert rows["policy/model.layers"] == "9.6 kB float32 100 items with 300 arrays of 2,400 numbers"
    assert (rows["replay/at"], rows["returns"]) == ("int 7", "float 99 values")
    for path in rows:
        cli("show", "run", "--part", path)
    assert cli("show", "run", "--part", "policy").out.count("(2, 4)") == 302


def test_a_q_table_in_another_tools_file(cli):
    table = {(x, y): [0.5, x] for x in range(40) for y in range(40)}
    Path("q.pkl").write_bytes(pickle.dumps(table))
    out = cli("show", "q.pkl").out
    assert ("1,600 items with 3,200 values" in out, "0.5, 0\n" in out, "(1,595 more)" in out) == (True, True, True)
    Path("q.pkl").write_bytes(pickle.dumps({"q": table}))
    assert cli("show", "q.pkl", "--part", "q").out.endswith("2,900 more entries: see --all, or name a smaller part.\n")

import json
from pathlib import Path

import numpy as np
import pytest

import rlstash


def test_the_overview_and_each_of_its_parts(cli, league):
    names, found = ["rock", "paper", "scissors"], cli.json("pool", league())
    assert [(each["name"], each["parent"], each["meta"]) for each in found["members"]] == [
        (name, None if name == "rock" else "rock", {name: 1}) for name in names
    ]
    assert found["ratings"] == pytest.approx(dict.fromkeys(names, 1000))
    assert found["payoffs"]["names"] == [names, names]
    assert found["payoffs"]["mean"][0] == [[0, -1, 1], [1, 0, -1], [-1, 1, 0]]
    assert found["payoffs"]["games"] == [[1, 10, 10], [10, 1, 10], [10, 10, 1]]
    assert found["nash"] == [pytest.approx(dict.fromkeys(names, 1 / 3))] * 2
    overview = cli("pool", "league")
    assert overview.out.splitlines()[0].endswith("league: 3 members, 33 games")
    for part, row in ("ratings", "paper 1000 21 0 rock"), ("payoffs", "paper 1 0 -1"), ("nash", "paper 1 0.3333"):
        assert cli.json("pool", part, "league") == found[part]
        assert row.split() in cli("pool", part, "league").rows
        assert row.split() in overview.rows
    assert cli.json("pool", "members", "league") == cli.json("ls", "league") == found["members"]
    assert [row[0] for row in cli("ls", "league").rows] == ["name", *names]


def test_unplayed_cells_and_a_learner(cli, league):
    with rlstash.Pool(league()) as pool:
        pool.add({"w": np.zeros(1)}, name="new")
        pool.record(["learner", "rock"], [1, -1], games=50)
    found = cli.json("pool", "league")
    assert found["payoffs"]["mean"][0][-1] == [1, None, None, None]
    assert (found["nash"], "'rock' against 'new'" in found["why_no_nash"]) == (None, True)
    rows = cli("pool", "league").rows
    assert (rows[3][0], rows[3][2:]) == ("learner", ["50", "(not", "a", "member)"])
    assert ["learner", "1", "-", "-", "-"] in rows
    assert "unplayed" in cli.error("pool", "nash", "league")


def test_general_sum_and_three_players(cli):
    with rlstash.Pool("two") as two, rlstash.Pool("three") as three:
        two.record(["a", "b"], [3, 5])
        three.record(["a", "b", "c"], [1, 2, 3], games=4)
    assert [row for row in cli("pool", "payoffs", "two").rows if row[0] == "a"] == [["a", "3"], ["a", "5"]]
    assert list("abc1234") in cli("pool", "three").rows
    assert cli.json("pool", "payoffs", "three")["mean"] == [[[[1]]], [[[2]]], [[[3]]]]


def test_a_large_table_is_a_list_of_match_ups(cli):
    with rlstash.Pool("large") as pool:
        for index in range(1001):
            pool.record([f"a{index}", f"b{index}"], [1, -1])
    assert cli.json("pool", "payoffs", "large")["match_ups"][0] == {"names": ["a0", "b0"], "mean": [1, -1], "games": 1}
    assert len(cli("pool", "payoffs", "large").rows) == 1002
    assert len(cli("pool", "large").rows) < 70


def test_an_empty_pool_and_none(cli):
    rlstash.Pool("empty")
    rlstash.Run("run")
    assert cli("pool", "empty").out.endswith("0 members, 0 games\n")
    assert cli.json("pool", "empty")["members"] == []
    assert cli("pool", "payoffs", "empty").out == "No games yet.\n"
    assert "It is a run" in cli.error("pool", "run")
    assert "no pool" in cli.error("pool", "absent")
    assert "no member named 'x'" in cli.error("show", "empty@x")
    assert not Path("absent").exists()


def test_a_members_name_may_hold_anything(cli, league):
    names = ("a@b", "a/b/", "best")
    league("p@q", names)
    assert [cli.json("show", f"p@q@{name}")["config"] for name in names] == [{name: 1} for name in names]


def test_import(cli):
    Path("moved").mkdir()
    for name in "ab":
        np.savez(f"moved/{name}.npz", w=np.array([ord(name)]))
    table = {
        "n_players": 2,
        "strat_ids_to_specs": {name: {"metadata": {"checkpoint_path": f"/gone/{name}.npz"}} for name in "ab"},
        "player_and_strat_index_to_strat_id": {"(0, 0)": "a", "(1, 0)": "b"},
        "payoff_matrices_per_player": [[[0.5]], [[-0.5]]],
        "games_played_matrices_per_player": [[[30]], [[30]]],
    }
    Path("table.json").write_text(json.dumps(table))
    assert "not a payoff table" in cli.error("pool", "import", "moved/a.npz", "league")
    assert not Path("league").exists()
    assert "'a.npz', is nowhere under" in cli.error("pool", "import", "table.json", "league", "--policies", "absent")
    for added in "2 members and 30 games", "0 members and 0 games":
        assert cli("pool", "import", "table.json", "league", "--policies", "moved").out == f"Added {added} to league.\n"
    assert cli.json("pool", "payoffs", "league")["mean"] == table["payoff_matrices_per_player"]
    cli("diff", "league@b", "moved/b.npz")

import json

import numpy as np
import pytest

import rlstash
from rlstash.pool.nxdo import import_table


@pytest.fixture
def write(tmp_path):
    """Write a table, whose policies now lie under old/."""

    def write(axes, payoffs, games, **changes):
        specs = {}
        for strategy in dict.fromkeys(strategy for axis in axes for strategy in axis):
            (tmp_path / "old" / strategy).mkdir(parents=True, exist_ok=True)
            np.savez(tmp_path / "old" / strategy / "policy.npz", w=np.array([ord(strategy)]))
            specs[strategy] = {"id": strategy, "metadata": {"checkpoint_path": f"/gone/{strategy}/policy.npz"}}
        table = {
            "n_players": 2,
            "strat_ids_to_specs": specs,
            "player_and_strat_index_to_strat_id": {
                f"({player}, {index})": name for player, axis in enumerate(axes) for index, name in enumerate(axis)
            },
            "payoff_matrices_per_player": [payoffs, (-np.array(payoffs)).tolist()],
            "games_played_matrices_per_player": [games, games],
        }
        (tmp_path / "table.json").write_text(json.dumps(table | changes))
        return tmp_path / "table.json"

    return write


def test_a_real_table(pool, samples):
    path = samples / "nxdo-json" / "gen-payoff-table" / "payoff_table_checkpoint_0.json"
    assert import_table(pool, path, samples / "deepdish") == (5, 600)
    assert import_table(pool, path, samples / "deepdish" / "gen-nxdo-zlib") == (0, 0)
    table = pool.payoffs()
    assert table.names == [[f"player_{p}_policy_{i}" for i in range(2 + p)] for p in (0, 1)]
    np.testing.assert_allclose(table.mean, json.loads(path.read_text())["payoff_matrices_per_player"])
    assert (table.games == 100).all()
    member = pool["player_1_policy_2"]
    assert member.meta["timesteps_training_br"] == 40000
    assert rlstash.open(member).arrays()["_logits._model.0.weight"].shape == (3, 32)


def test_a_later_table_adds_only_its_new_games(pool, write):
    assert import_table(pool, write(["a", "xy"], [[0.5, 0]], [[10, 0]])) == (3, 10)
    assert np.isnan(pool.payoffs().mean[0][0, 1])
    later = write(["ab", "xy"], [[0.25, 1], [-1, 0]], [[30, 5], [5, 5]])
    assert import_table(pool, later) == (1, 35)
    assert import_table(pool, later) == (0, 0)
    assert pool.payoffs().games.tolist() == [[30, 5], [5, 5]]
    np.testing.assert_allclose(pool.payoffs().mean[0], [[0.25, 1], [-1, 0]])
    assert [rlstash.open(member).load("w")[0] for member in pool.members()] == list(b"axyb")


@pytest.mark.parametrize(("axes", "names"), [(["ab", "ab"], ["a", "b"]), (["ab", "bc"], ["b:1", "c"])])
def test_strategies_that_serve_several_players(pool, write, axes, names):
    import_table(pool, write(axes, [[0, 1], [-1, 0]], [[1, 1], [1, 1]]))
    assert pool.nash() == [{"a": 1, "b": 0}, dict(zip(names, (1, 0), strict=True))]


def test_an_empty_table(pool, write):
    assert import_table(pool, write(["a", ""], [], [])) == (1, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"n_players": 3},
        {"strat_ids_to_specs": {}},
        {"player_and_strat_index_to_strat_id": {"(0, 1)": "a", "(1, 0)": "x"}},
        {"payoff_matrices_per_player": [[[float("nan")]], [[0]]]},
        {"payoff_matrices_per_player": [[[0, 1]], [[0, 1]]]},
        {"games_played_matrices_per_player": [[[-1]], [[-1]]]},
        {"games_played_matrices_per_player": None},
    ],
)
def test_a_bad_table_adds_nothing(pool, write, changes):
    with pytest.raises(rlstash.UnsupportedFormat, match=r"table\.json"):
        import_table(pool, write(["a", "x"], [[1]], [[1]], **changes))
    assert pool.members() == []


def test_a_missing_policy_adds_nothing(pool, write, tmp_path):
    with pytest.raises(rlstash.CheckpointNotFound, match=r"policy of 'a', 'policy\.npz'"):
        import_table(pool, write(["a", "x"], [[1]], [[1]]), tmp_path / "elsewhere")
    assert pool.members() == []

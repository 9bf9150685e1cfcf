"""OpenSpiel's solvers, agents, games and states."""

import base64
import pickle
import random

import pyspiel
import pytest
from open_spiel.python import rl_environment
from open_spiel.python.algorithms import cfr
from open_spiel.python.games import iterated_prisoners_dilemma, kuhn_poker  # noqa: F401 - they register their games

import rlstash
from killed_programs import Launcher

IMPORTS = ["pyspiel", "open_spiel.python.games"]


@pytest.fixture(scope="module")
def with_torch():
    """A process that has imported torch takes several times as long to end."""
    with Launcher([*IMPORTS, "torch._dynamo", "open_spiel.python.pytorch.nfsp"]) as launcher:
        yield launcher


@pytest.mark.parametrize(
    ("solver", "form"),
    [
        ("CFR", "loop"),
        ("CFR+", "steps"),
        ("external sampling", "loop"),
        ("outcome sampling", "steps"),
        ("fictitious play", "loop"),
        ("native CFR", "as advised"),
        ("native outcome sampling", "as advised"),
    ],
)
def test_a_solver_resumes_exactly(launcher, tmp_path, solver, form):
    launcher.assert_exact(tmp_path, "open_spiel_solvers.py", solver, form, kills=[5])


def test_deep_cfr_resumes_exactly(with_torch, tmp_path):
    with_torch.assert_exact(tmp_path, "open_spiel_solvers.py", "Deep CFR", "loop", kills=[5])


@pytest.mark.parametrize(("agent", "game"), [("Q-learner", "python_tic_tac_toe"), ("MCTS", "tic_tac_toe")])
def test_agents_resume_exactly_in_the_middle_of_a_game(launcher, tmp_path, agent, game):
    launcher.assert_exact(tmp_path, "open_spiel_agents.py", agent, game, kills=(16, 44))


@pytest.mark.parametrize("agent", ["pytorch.dqn", "pytorch.nfsp", "pytorch.policy_gradient"])
def test_torch_agents_resume_exactly(with_torch, tmp_path, agent):
    with_torch.assert_exact(tmp_path, "open_spiel_agents.py", agent, "leduc_poker", kills=[37])


def test_a_jax_agent_resumes_exactly(launcher, tmp_path):
    launcher.assert_exact(tmp_path, "open_spiel_agents.py", "jax.dqn", "leduc_poker", kills=[37])


def played(game, moves):
    rng = random.Random(0)
    state = game.new_initial_state()
    for _ in range(moves):
        if state.is_simultaneous_node():
            state.apply_actions([rng.choice(state.legal_actions(player)) for player in range(game.num_players())])
        else:
            state.apply_action(rng.choice(state.legal_actions()))
    return state


def resumed(folder, saved, fresh):
    with rlstash.Run(folder) as run:
        run.save(0, saved)
        return run.resume(fresh)[0]


GAMES = ["chess", "leduc_poker(players=3)", "goofspiel", "python_kuhn_poker", "python_iterated_prisoners_dilemma"]


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.parametrize("moves_made", [None, 0, 3])
def test_a_state_comes_back_and_in_place_if_it_can(tmp_path, name, moves_made):
    old_game, game = pyspiel.load_game(name), pyspiel.load_game(name)
    saved = played(old_game, 2)
    own = None if moves_made is None else played(game, moves_made)
    back = resumed(tmp_path, {"state": saved, "game": old_game}, {"state": own, "game": game})["state"]
    assert (back is own) == (moves_made == 0)
    assert back.get_game() is game
    assert (type(back), str(back), back.history()) == (type(saved), str(saved), saved.history())
    assert list(back.returns()) == list(saved.returns())


def test_making_a_state_leaves_a_python_games_own_generator_as_it_was_saved(tmp_path):
    class Shuffled(kuhn_poker.KuhnPokerGame):
        def __init__(self):
            super().__init__()
            self.rng = random.Random(0)

        def new_initial_state(self):
            self.rng.random()
            return super().new_initial_state()

    old_game, game = Shuffled(), Shuffled()
    resumed(tmp_path, {"state": played(old_game, 2), "game": old_game}, {"state": None, "game": game})
    assert game.rng.random() == old_game.rng.random()


def test_a_state_keeps_its_starting_position(tmp_path):
    game = pyspiel.load_game("chess")
    saved = game.new_initial_state("8/8/8/4k3/8/8/4P3/4K3 w - - 0 1")
    saved.apply_action(saved.legal_actions()[0])
    assert str(resumed(tmp_path, {"state": saved}, {"state": game.new_initial_state()})["state"]) == str(saved)


def test_a_mean_field_state_says_that_its_history_is_lost(tmp_path):
    game = pyspiel.load_game("mfg_crowd_modelling")
    with pytest.warns(rlstash.InexactWarning, match="without its history"):
        resumed(tmp_path, {"state": played(game, 3), "game": game}, {"state": None, "game": game})


def test_a_restore_unpickles_nothing(tmp_path, monkeypatch):
    game = pyspiel.load_game("python_kuhn_poker")
    smuggled = base64.b64encode(pickle.dumps({"smuggled": True})).decode()
    text = f"history=\nmove_number=0\n__dict__={smuggled}"
    with monkeypatch.context() as patch, rlstash.Run(tmp_path) as run:
        patch.setattr("rlstash.tree.adapters.pyspiel._text_of", lambda state: text)
        run.save(0, {"state": game.new_initial_state(), "game": game})
    assert hasattr(game.deserialize_state(text), "smuggled")
    assert not hasattr(rlstash.open(tmp_path).restore({"state": None, "game": game})["state"], "smuggled")


def test_types_and_constants_pass(tmp_path):
    game = pyspiel.load_game("kuhn_poker")
    saved = {"type": game.get_type(), "node": pyspiel.StateType.CHANCE}
    back = resumed(tmp_path, saved, {"type": game.get_type(), "node": None})
    assert back["node"] == pyspiel.StateType.CHANCE


def test_a_policy_that_the_fresh_state_lacks_is_made_whole(tmp_path):
    game = pyspiel.load_game("kuhn_poker")
    solver = cfr.CFRSolver(game)
    solver.evaluate_and_update_policy()
    best = solver.average_policy()
    back = resumed(tmp_path, {"solver": solver, "best": best}, {"solver": cfr.CFRSolver(game), "best": None})["best"]
    assert back.action_probabilities(played(game, 2)) == best.action_probabilities(played(game, 2))


def test_another_game_is_refused(tmp_path):
    with pytest.raises(rlstash.StateMismatch, match=r"stored the game kuhn_poker\(\), but the target has leduc"):
        resumed(tmp_path, {"game": pyspiel.load_game("kuhn_poker")}, {"game": pyspiel.load_game("leduc_poker")})


def test_a_native_solver_is_refused_by_name(launcher, tmp_path):
    outcome = launcher.run("open_spiel_solvers.py", tmp_path, "native CFR", "loop")
    assert "cannot save 'solver': a CFRSolver is written in C++" in outcome.stderr
    assert "register(pyspiel.CFRSolver, get=pickle.dumps, set=lambda _, data: pickle.loads(data))" in outcome.stderr


def test_a_native_bot_is_refused_by_name(tmp_path):
    with rlstash.Run(tmp_path) as run, pytest.raises(rlstash.UnsupportedState, match="'bot': a Bot is written in C"):
        run.save(0, {"bot": pyspiel.make_uniform_random_bot(0, 1)})


@pytest.mark.parametrize("name", ["negotiation", "tarok", "stones_and_gems", "bridge_uncontested_bidding"])
def test_a_game_with_its_own_generator_is_refused_and_the_advice_works(tmp_path, name):
    with rlstash.Run(tmp_path) as run, pytest.raises(rlstash.UnsupportedState, match="'rng_seed': step"):
        run.save(0, {"env": rl_environment.Environment(name) if name == "negotiation" else pyspiel.load_game(name)})
    games = [pyspiel.load_game(name, {"rng_seed": step}) for step in (1, 1)]
    assert str(played(games[0], 3)) == str(played(games[1], 3))


def test_an_orbax_checkpointer_as_its_jax_agents_hold_is_left_alone(tmp_path):
    from orbax.checkpoint import StandardCheckpointer

    own = StandardCheckpointer()
    back = resumed(tmp_path, {"steps": 3, "saver": StandardCheckpointer()}, {"steps": 0, "saver": own})
    assert back == {"steps": 3, "saver": own}

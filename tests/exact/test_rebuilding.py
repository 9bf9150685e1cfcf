"""A resume makes the script's own objects with no `register`, and nothing else does."""

import argparse
import copy
import dataclasses
import sys
import types
from collections import deque

import gymnasium as gym
import pytest
import torch

import rlstash
from resuming import Thing, assert_exact, resume, saved
from rlstash import InexactWarning, StateMismatch


@dataclasses.dataclass(frozen=True, slots=True)
class Transition:
    reward: float


class Untouchable:
    def __new__(cls, made_by_hand):
        return super().__new__(cls)

    def __init__(self, made_by_hand):
        self.n = made_by_hand

    def __setstate__(self, state):
        raise AssertionError("a resume runs no __setstate__")


class WithMethods:
    def __init__(self, n):
        self.inner = Thing(n=n)
        self.say = self.state_dict

    def state_dict(self):
        return {"n": self.inner.n}

    def load_state_dict(self, state):
        self.inner.n = state["n"]


class Net(torch.nn.Linear):
    pass


def test_records_of_the_script_of_a_function_and_of_the_states_packages(tmp_path):
    def script():
        class Local:
            def __init__(self, n):
                self.n = n

        torch.manual_seed(0)
        env, net = gym.make("CartPole-v1"), Net(1, 1)
        RunningMeanStd = type(gym.wrappers.NormalizeReward(env).return_rms)  # it has moved between releases
        env.reset(seed=0)
        memory = deque()

        def step(n):
            net.bias.data += 1
            env.step(0)
            memory.append([Transition(n), Untouchable(n), Local(n), WithMethods(n), copy.deepcopy(net)])
            memory[-1].append(RunningMeanStd(n + 1))

        def result():
            return [(a, b.n, c.n, d.say(), e.bias.item(), f.count) for a, b, c, d, e, f in memory]

        return {"memory": memory, "env": env, "net": net}, step, result

    assert_exact(tmp_path, script)


def test_an_object_that_training_replaced_by_one_of_another_class(tmp_path):
    def script():
        agent = Thing(phase=Untouchable(0))
        return {"agent": agent}, lambda n: n == 1 and setattr(agent, "phase", Transition(1)), lambda: agent.phase

    assert_exact(tmp_path, script)


def test_a_lazy_layer_that_has_become_an_ordinary_one_is_nothing_new(tmp_path):
    def script():
        torch.manual_seed(0)
        net = torch.nn.LazyLinear(1)
        return {"net": net}, lambda _: net(torch.ones(2)), lambda: net.bias.item()

    assert_exact(tmp_path, script)


def test_no_other_way_to_read_makes_them(tmp_path):
    saved(tmp_path / "parent", {"memory": [Transition(1)]})
    with pytest.raises(StateMismatch, match=r"register\(Transition\)"):
        rlstash.open(tmp_path / "parent").restore({"memory": []})
    with pytest.raises(StateMismatch, match=r"register\(Transition\)"), rlstash.Run(tmp_path / "child") as run:
        run.resume({"memory": []}, warm_start=tmp_path / "parent")
    assert resume(tmp_path / "parent", {"memory": []}) == {"memory": [Transition(1)]}


class Finalized:
    def __del__(self):
        pass


@pytest.fixture
def strangers_class(monkeypatch):
    module = types.ModuleType("stranger")
    module.Record = type("Record", (), {"__module__": "stranger"})
    monkeypatch.setitem(sys.modules, "stranger", module)
    return module.Record


def test_what_will_not_be_made_is_told_at_the_first_save(tmp_path, strangers_class):
    makers = {
        "Finalized": Finalized,
        "Record": strangers_class,
        "RawTextHelpFormatter": lambda: object.__new__(argparse.RawTextHelpFormatter),
        "Adam": lambda: torch.optim.Adam([torch.zeros(1)]),
        "Identity": torch.nn.Identity,
    }
    for name, make in makers.items():
        state = {"late": None}
        with pytest.warns(InexactWarning, match=f"'late' is a {name} that the fresh state lacks") as caught:  # noqa: PT031
            for _ in rlstash.Run(tmp_path / name).steps(state, 3, every=1):
                state["late"] = make()
        assert len(caught) == 1
        with pytest.raises(StateMismatch, match=name):
            resume(tmp_path / name, {"late": None})


class Cell:
    def __init__(self, at):
        self.neighbours, self.at = set(), at

    def __hash__(self):
        return hash(self.at)


@pytest.mark.parametrize("built_by_the_script", [False, True])
def test_a_grid_of_cells_that_know_their_neighbours(tmp_path, built_by_the_script):
    def grid():
        cells = {(x, y): Cell((x, y)) for x in range(40) for y in range(40)}
        for (x, y), cell in cells.items():
            cell.neighbours = {cells[at] for at in [(x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)] if at in cells}
        return cells

    saved(tmp_path, {"grid": grid()})
    back = resume(tmp_path, {"grid": grid() if built_by_the_script else {}})["grid"]
    for at, cell in grid().items():
        assert back[at].neighbours == {back[other.at] for other in cell.neighbours}


def test_a_search_tree_twenty_thousand_moves_deep(tmp_path):
    root = leaf = Thing(parent=None, children=[], depth=0)
    for depth in range(1, 20_001):
        leaf.children.append(Thing(parent=leaf, children=[], depth=depth))
        (leaf,) = leaf.children
    saved(tmp_path, {"root": root})
    node = resume(tmp_path, {"root": Thing(parent=None, children=[], depth=0)})["root"]
    while node.children:
        assert node.children[0].parent is node
        (node,) = node.children
    assert node.depth == 20_000


def test_a_fault_in_the_users_hash_is_no_damage(tmp_path, monkeypatch):
    saved(tmp_path, {"visits": {Cell(1): 1}})
    monkeypatch.setattr(Cell, "__hash__", lambda cell: hash(cell.turn))
    with pytest.raises(StateMismatch, match="turn"):
        resume(tmp_path, {"visits": {}})

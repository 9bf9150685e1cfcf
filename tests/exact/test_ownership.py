"""A restore writes only to what the state owns."""

import dataclasses
from argparse import Namespace
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlstash
from resuming import Thing, assert_exact, resume, saved, train
from rlstash import InexactWarning

START = np.zeros(2)
LEVELS = {"easy": [0, 0]}


class Walker:
    HOME = [0, 0]  # noqa: RUF012

    def __init__(self, trail=[]):  # noqa: B006
        self.at, self.level, self.home, self.trail = START, LEVELS["easy"], self.HOME, trail


@pytest.mark.parametrize("read", [resume, lambda location, state: rlstash.open(location).restore(state)])
def test_constants_of_modules_classes_and_signatures(tmp_path, read):
    moved = Walker()
    moved.at, moved.level, moved.home, moved.trail = np.ones(2), [1, 1], [2, 2], [3]
    saved(tmp_path, {"walker": moved})
    back = read(tmp_path, {"walker": Walker()})["walker"]
    assert (back.at.tolist(), back.level, back.home, back.trail) == ([1, 1], [1, 1], [2, 2], [3])
    fresh = Walker()
    assert (fresh.at.tolist(), fresh.level, fresh.home, fresh.trail) == ([0, 0], [0, 0], [0, 0], [])


@pytest.mark.parametrize("make", [lambda: np.ones(2), lambda: torch.ones(2), lambda: [1.0]])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("root", [True, False])
def test_what_the_script_holds_too_changes_only_if_training_wrote_to_it(tmp_path, make, in_place, root):
    def script():
        first = make()
        holder = SimpleNamespace(value=first) if root else Thing(value=first)

        def step(_):
            if in_place:
                holder.value += first
            else:
                holder.value = holder.value + first

        return holder if root else {"holder": holder}, step, lambda: (str(holder.value), str(first))

    assert_exact(tmp_path, script)


@pytest.mark.parametrize("remembers", [False, True])
def test_a_variable_that_the_loop_copies_into_the_state_is_still_filled(tmp_path, remembers):
    def run(stop):
        obs = np.zeros(1)
        state = {"memory": [], "obs": obs}
        for _ in rlstash.Run(tmp_path).steps(state, stop):
            state["memory"].append(obs if remembers else obs.copy())
            obs = state["obs"] = obs + 1
        return [each[0] for each in (*state["memory"], obs)]

    assert [run(2), run(5)] == [[0, 1, 2], [0, 1, 2, 3, 4, 5]]


def test_copies_may_be_saved_and_the_originals_resumed(tmp_path):
    for expected in 0, 1:
        weights = np.zeros(1)
        with rlstash.Run(tmp_path) as run:
            _, start = run.resume({"weights": weights})
            assert weights[0] == expected
            run.save(start, {"weights": weights + 1})


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
@pytest.mark.parametrize("root", [True, False])
def test_a_window_onto_a_data_set(tmp_path, arange, root):
    def script():
        prices = arange(20)
        holder = SimpleNamespace(window=prices[:3]) if root else Thing(window=prices[:3])
        seen = holder.seen = []

        def step(number):
            seen.append(holder.window.tolist())
            holder.window = prices[number + 1 : number + 4]

        return holder if root else {"holder": holder}, step, lambda: (seen, prices.tolist())

    assert_exact(tmp_path, script)
    prices = arange(20)
    saved(tmp_path / "bare", {"window": arange(20)[5:8]})
    assert resume(tmp_path / "bare", {"window": prices[:3]})["window"].tolist() == [5, 6, 7]
    assert prices.tolist() == list(range(20))


@pytest.mark.parametrize(
    ("make", "borrow"), [(lambda: np.ones(2), torch.from_numpy), (lambda: torch.ones(2), torch.Tensor.numpy)]
)
def test_memory_that_is_borrowed_from_another_framework(tmp_path, make, borrow):
    for step in range(4):
        constant = make()
        with rlstash.Run(tmp_path) as run:
            state, _ = run.resume({"theta": borrow(constant)})
            assert (constant.tolist(), state["theta"].tolist()) == ([1, 1], [step + 1] * 2)
            run.save(step, {"theta": state["theta"] + 1})


def test_a_view_of_a_temporary_that_the_loop_copies_into_the_state_is_still_filled(tmp_path):
    def run(stop):
        obs = torch.from_numpy(np.zeros((2, 1))[0])
        state = {"obs": obs}
        for _ in rlstash.Run(tmp_path).steps(state, stop):
            obs = state["obs"] = obs + 1
        return obs.item()

    assert [run(2), run(5)] == [2, 5]


def test_an_array_that_only_the_resuming_script_holds_is_filled_in_place(tmp_path):
    saved(tmp_path, {"agent": Thing(weights=np.ones(1))})
    weights = np.zeros(1)
    resume(tmp_path, {"agent": Thing(weights=weights)})
    assert weights[0] == 1


def test_a_view_that_training_writes_through_is_filled_in_place(tmp_path):
    def script():
        shared = np.ones((2, 3))
        actor = Thing(row=shared[1])
        return {"actor": actor}, lambda number: np.add(actor.row, number, out=actor.row), shared.tolist

    assert_exact(tmp_path, script)


@pytest.mark.parametrize("part", [lambda data: data, lambda data: data[:4]])
def test_a_data_set_that_was_replaced_on_disk_stays_as_it_is(tmp_path, part):
    def script(first):
        np.save(tmp_path / "data.npy", np.arange(first, first + 9))
        env = Thing(data=part(np.load(tmp_path / "data.npy", mmap_mode="r+")))
        return {"env": env}, lambda _: None, lambda: env.data[0]

    train(tmp_path / "run", lambda: script(1), 2)
    train(tmp_path / "run", lambda: script(1), 3)
    with pytest.warns(InexactWarning, match="'env/data' differs"):
        assert train(tmp_path / "run", lambda: script(50), 4) == 1
    assert np.load(tmp_path / "data.npy")[0] == 50


def test_a_replay_in_a_file_is_filled_in_place(tmp_path):
    np.save(tmp_path / "replay.npy", np.zeros(9))
    for stop in 2, 4:
        replay = Thing(rows=np.load(tmp_path / "replay.npy", mmap_mode="r+"))
        for step in rlstash.Run(tmp_path / "run").steps({"replay": replay}, stop):
            assert not replay.rows[step:].any()
            replay.rows[step] = step + 1
        replay.rows[stop] = 99  # as a step after the last save leaves it
    assert np.load(tmp_path / "replay.npy")[:4].tolist() == [1, 2, 3, 4]


def test_a_pretrained_model_that_the_state_started_from(tmp_path):
    def script():
        torch.manual_seed(0)
        pretrained = torch.nn.Linear(1, 1)
        state = SimpleNamespace(opponent=pretrained)

        def step(_):
            state.opponent = torch.nn.Linear(1, 1)

        return state, step, lambda: (pretrained.bias.item(), state.opponent.bias.item())

    assert_exact(tmp_path, script)


@dataclasses.dataclass
class Args:
    total: int
    rate: float
    sizes: list


@pytest.mark.parametrize("cls", [Namespace, SimpleNamespace, Args, dict])
def test_the_config_keeps_the_scripts_values_but_for_those_that_training_changed(tmp_path, cls):
    def run(total, sizes):
        args = cls(total=total, rate=1.0, sizes=sizes)
        values = args if cls is dict else vars(args)
        agent = Thing(args=args)
        for _ in rlstash.Run(tmp_path, config=args).steps({"agent": agent}, total):
            values["rate"] /= 2
        assert agent.args is args
        return values

    run(2, [1])
    with pytest.warns(rlstash.StashWarning, match="config differs"):
        assert run(3, [2]) == {"total": 3, "rate": 1 / 8, "sizes": [2]}


def test_parsed_arguments_that_an_agent_holds_need_no_config(tmp_path):
    def script(**options):
        args = Namespace(**options)
        return {"agent": Thing(args=args)}, lambda _: None, lambda: vars(args)

    train(tmp_path, lambda: script(device="cuda"), 1)
    assert train(tmp_path, lambda: script(device="cpu", new=1), 2) == {"device": "cpu", "new": 1}


def test_a_save_that_never_saw_the_fresh_arguments_says_what_goes_back(tmp_path):
    saved(tmp_path, {"agent": Thing(args=Namespace(total=1))})
    with pytest.warns(InexactWarning, match="'agent/args/new' .* removed.*'agent/args/total' goes back from 2 to 1"):
        resume(tmp_path, {"agent": Thing(args=Namespace(total=2, new=1))})


@pytest.mark.parametrize(
    "make", [lambda n: deque(maxlen=n), lambda n: np.zeros((n, 2)), lambda n: torch.zeros(2, n), lambda n: [None] * n]
)
def test_another_capacity_is_named(tmp_path, make):
    train(tmp_path, lambda: ({"replay": make(100)}, int, int), 1)
    with pytest.warns(InexactWarning, match="'replay' goes back to its saved capacity"):
        train(tmp_path, lambda: ({"replay": make(200)}, int, int), 2)


def test_what_training_itself_removed_or_resized_is_no_news(tmp_path):
    def script():
        state = {"alive": {name: Thing() for name in "abcdefghi"}, "returns": np.zeros(20), "hook": print}

        def step(_):
            state["alive"].popitem()
            state["returns"] = np.append(state["returns"], 1)
            state["hook"] = None

        return state, step, lambda: (list(state["alive"]), len(state["returns"]), state["hook"])

    assert_exact(tmp_path, script)

"""Errors come early and whole, and slips are named."""

import itertools
import sys
import threading
from collections import OrderedDict, defaultdict

import gymnasium as gym
import pytest
import torch

import rlstash
from resuming import Thing, saved
from rlstash import InexactWarning, UnsupportedState


def test_one_error_lists_every_path(tmp_path):
    agent = Thing(lock=threading.Lock(), ticks=itertools.count(), parts={"lock": threading.Lock(), "wins": 3})
    with pytest.raises(UnsupportedState) as caught:
        saved(tmp_path, {"agent": agent, "sparse": torch.ones(2).to_sparse()})
    for path in "agent/lock", "agent/ticks", "agent/parts/lock", "sparse":
        assert repr(path) in str(caught.value)
    assert [name for name in vars(agent) if f"skip=[{name!r}]" in str(caught.value)] == ["lock"]


@pytest.mark.parametrize("wrap", [lambda code: code, lambda code: {"net": code}])
def test_a_method_in_place_of_its_object(tmp_path, wrap):
    with pytest.warns(InexactWarning, match="state_dict, which is code"):
        saved(tmp_path, wrap(torch.nn.Linear(1, 1).state_dict))


def test_a_state_dict_that_training_leaves_behind(tmp_path):
    net = torch.nn.Linear(1, 1)
    optim = torch.optim.Adam(net.parameters())
    best = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    with pytest.warns(InexactWarning, match=r"changes 'optim' .*not its state_dict") as caught:  # noqa: PT031
        for _ in rlstash.Run(tmp_path).steps({"net": net, "best": best, "optim": optim.state_dict()}, 3, every=1):
            net(torch.ones(1)).sum().backward()
            optim.step()
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda state: state["net"].append(torch.nn.Linear(1, 1)), "Sequential at 'net'"),
        (lambda state: state["net"].__setitem__(1, torch.nn.Tanh()), "Sequential at 'net'"),
        (lambda state: state["optim"].add_param_group({"params": torch.zeros(1)}), "Adam at 'optim'"),
        (lambda state: state["net"][0].weight.register_hook(lambda grad: grad / 2), "Sequential at 'net'"),
        (lambda state: state.update(net=torch.nn.Sequential(state["net"][0], torch.nn.Tanh())), "Sequential at 'net'"),
        (lambda state: state.update(best=1), "added 'best'"),
        (lambda state: state.pop("optim"), "lacks 'optim'"),
    ],
)
def test_what_a_fresh_state_could_not_take_back_is_told_at_the_first_save(tmp_path, change, said):
    net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
    with rlstash.Run(tmp_path) as run:
        state, _ = run.resume({"net": net, "optim": torch.optim.Adam(net.parameters())})
        change(state)
        with pytest.warns(InexactWarning, match=said):
            run.save(0, state)
        run.save(1, state)


def test_a_static_field_of_a_pytree_that_training_changed(tmp_path):
    optax = pytest.importorskip("optax")
    from flax.training.train_state import TrainState

    state = {"train": TrainState.create(apply_fn=None, params={}, tx=optax.adam(0.1))}
    with rlstash.Run(tmp_path) as run:
        run.resume(state)
        run.save(0, {"train": state["train"].replace(tx=optax.adam(0.1))})
        with pytest.warns(InexactWarning, match="TrainState at 'train'"):
            run.save(1, {"train": state["train"].replace(tx=optax.adam(0.01))})


def test_a_tensor_that_gradients_may_yet_flow_through(tmp_path):
    loss = torch.nn.Linear(1, 1)(torch.ones(1)).square().sum()
    with pytest.warns(InexactWarning, match="'losses/0' is part of an autograd graph"):
        saved(tmp_path / "before", {"losses": [loss]})
    loss.backward()
    saved(tmp_path / "after", {"losses": [loss]})


def test_a_class_attribute_that_training_changes(tmp_path):
    class Agent:
        memory = []  # noqa: RUF012

    with rlstash.Run(tmp_path) as run:
        state, _ = run.resume({"agent": Agent()})
        run.save(0, state)
        state["agent"].memory.append(1)
        with pytest.warns(InexactWarning, match=r"class attribute Agent\.memory"):
            run.save(1, state)


def test_a_dict_whose_keys_are_ids(tmp_path):
    weights = torch.ones(1)
    with pytest.warns(InexactWarning, match="keys of 'shadow' are ids"):
        saved(tmp_path, {"weights": weights, "shadow": {id(weights): 0.5}})


def test_a_fault_in_the_check_is_named_and_costs_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(rlstash.tree.carried, "of_function", lambda *_: 1 / 0)
    for stop in 1, 2:
        state = {"count": 0, "act": [].append}
        with pytest.warns(InexactWarning, match="check of the state failed with ZeroDivisionError"):  # noqa: PT031
            for _ in rlstash.Run(tmp_path).steps(state, stop):
                state["count"] += 1
    assert state["count"] == 2


def test_a_plain_data_loader(tmp_path):
    with pytest.warns(InexactWarning, match="'loader' is a DataLoader"):
        saved(tmp_path, {"loader": torch.utils.data.DataLoader([1, 2])})


@pytest.mark.parametrize("base", [gym.Env, gym.vector.VectorEnv])
def test_an_env_with_a_native_base_class(tmp_path, base):
    with pytest.raises(UnsupportedState, match=r"'env'.*out of Python's sight"):
        saved(tmp_path, {"env": itertools.count.__new__(type("Native", (itertools.count, base), {}))})


def test_an_entry_that_answers_any_attribute_with_a_key_error(tmp_path):
    dotted = type("Dotted", (dict,), {"__getattr__": dict.__getitem__})
    assert list(rlstash.Run(tmp_path).steps({"stats": dotted(wins=0)}, 2)) == [0, 1]


@pytest.mark.parametrize("cls", [dict, OrderedDict, defaultdict, type("Table", (dict,), {})])
def test_a_dict_that_changes_between_any_two_lines_of_a_save(tmp_path, cls):
    """Another thread may run wherever a trace function does."""
    table, numbers = cls(), itertools.count(5)
    table.update({n: n for n in range(5)})

    def evict(frame, event, argument):
        number = next(numbers)
        table[number] = number
        del table[number - 5]
        return evict

    with rlstash.Run(tmp_path) as run:
        sys.settrace(evict)
        try:
            run.save(0, {"table": table})
        finally:
            sys.settrace(None)
    stored = rlstash.open(tmp_path).load("table")
    assert len(stored) == 5
    assert list(stored) == list(stored.values())

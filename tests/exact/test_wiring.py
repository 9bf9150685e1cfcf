"""Who points at whom is state."""

import copy
import functools
import itertools
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import rlstash
from resuming import Thing, assert_exact, resume, resumed, saved, train
from rlstash import InexactWarning


def descend(optim, loss):
    optim.zero_grad()
    loss.square().sum().backward()
    optim.step()


def test_a_tensor_that_only_an_optimizer_holds(tmp_path):
    def script():
        log_alpha = torch.zeros(1, requires_grad=True)
        optim = torch.optim.Adam([log_alpha], 0.1)
        return {"optim": optim}, lambda _: descend(optim, log_alpha - 1), log_alpha.item

    assert_exact(tmp_path, script)


def test_an_optimizer_restored_as_a_part_leaves_the_weights_alone(tmp_path):
    old, new = nn.Linear(1, 1), nn.Linear(1, 1)
    saved(tmp_path, {"net": old, "optim": torch.optim.Adam(old.parameters())})
    before = new.bias.item()
    rlstash.open(tmp_path).restore(torch.optim.Adam(new.parameters()), "optim")
    assert new.bias.item() == before


def test_a_learning_rate_that_is_a_tensor(tmp_path):
    def script():
        weight, rate = torch.zeros(1, requires_grad=True), torch.tensor(0.1)
        optim = torch.optim.SGD([weight], rate)
        return {"optim": optim}, lambda _: (descend(optim, weight - 1), rate.mul_(0.5)), weight.item

    assert_exact(tmp_path, script)


@pytest.mark.parametrize("holder", [Thing, nn.Module])
@pytest.mark.parametrize("optim_first", [False, True])
def test_critics_that_change_places(tmp_path, holder, optim_first):
    def script():
        torch.manual_seed(0)
        critics = holder()
        critics.a, critics.b = nn.Linear(1, 1), nn.Linear(1, 1)
        optim = torch.optim.Adam([*critics.a.parameters(), *critics.b.parameters()], 0.1)

        def step(number):
            descend(optim, critics.a(torch.ones(1)) - number)
            critics.a, critics.b = critics.b, critics.a

        state = {"optim": optim, "critics": critics} if optim_first else {"critics": critics, "optim": optim}
        return state, step, lambda: (critics.a.bias.item(), critics.b.bias.item())

    assert_exact(tmp_path, script)


@pytest.mark.parametrize("make", [lambda: Thing(games=[]), list, lambda: np.zeros(1)])
@pytest.mark.parametrize("order", list(itertools.permutations(["current", "waiting", "white", "black"])))
def test_pointers_in_any_order_and_the_scripts_own_variables(tmp_path, make, order):
    def play(player, number):
        games = getattr(player, "games", player)
        games += [number]

    def script():
        white, black = make(), make()
        players = {"current": white, "waiting": black, "white": white, "black": black}
        state = {name: players[name] for name in order}

        def step(number):
            play(state["current"], number)
            state["current"], state["waiting"] = state["waiting"], state["current"]

        def result():
            return [str(getattr(each, "games", each)) for each in (white, black)], white is state["white"]

        return state, step, result

    assert_exact(tmp_path, script, (3, 4))


@pytest.mark.parametrize("order", list(itertools.permutations(["current", "white", "black"])))
@pytest.mark.parametrize(("was", "now"), list(itertools.product(["white", "black"], repeat=2)))
def test_a_pointer_in_a_plain_restore(tmp_path, order, was, now):
    def build(current, games):
        players = {"white": Thing(games=games), "black": Thing(games=2 * games)}
        return {name: players.get(name, players[current]) for name in order}

    saved(tmp_path, build(was, 1))
    state = build(now, 0)
    white, black = state["white"], state["black"]
    rlstash.open(tmp_path).restore(state)
    assert (state["white"], state["black"], state["current"]) == (white, black, state[was])
    assert (white.games, black.games) == (1, 2)


def test_a_population_that_is_sorted_culled_and_cloned(tmp_path):
    def script():
        torch.manual_seed(0)
        population = []
        for _ in range(3):
            net = nn.Linear(1, 1)
            population.append(Thing(net=net, optim=torch.optim.Adam(net.parameters(), 0.1)))

        def step(number):
            for member in population:
                descend(member.optim, member.net(torch.ones(1)) - number)
            population.sort(key=lambda member: member.net.bias.item())
            if number % 3 == 2:
                population[0] = copy.deepcopy(population[-1])

        return {"population": population}, step, lambda: [member.net.bias.item() for member in population]

    assert_exact(tmp_path, script)


def test_a_best_that_starts_as_the_agent_itself(tmp_path):
    def script():
        torch.manual_seed(0)
        net = nn.Linear(1, 1)
        state = {"best": net, "net": net}

        def step(number):
            if number == 1:
                state["best"] = copy.deepcopy(net)
            net.bias.data += 1

        return state, step, lambda: (state["best"].bias.item(), net.bias.item())

    assert_exact(tmp_path, script)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("first", [lambda rows: None, lambda rows: rows[0], lambda rows: rows[0] + 0])
def test_a_view_is_a_view_again(tmp_path, zeros, first):
    def script():
        buffer = Thing(rows=zeros((9, 2)))
        buffer.row = first(buffer.rows)

        def step(number):
            if number:
                buffer.row += number
            buffer.row = buffer.rows[number + 1]

        return {"buffer": buffer}, step, lambda: buffer.rows.tolist()

    assert_exact(tmp_path, script)


def test_parameters_that_were_views_of_one_vector_are_named(tmp_path):
    net, flat = nn.Linear(2, 1), torch.zeros(3)
    nn.utils.vector_to_parameters(flat, net.parameters())
    saved(tmp_path, {"net": net, "flat": flat})
    with pytest.warns(InexactWarning, match="'net/weight' shared its memory with 'flat'"):
        resume(tmp_path, {"net": nn.Linear(2, 1), "flat": torch.zeros(3)})


def explore():
    return "explore"


def exploit():
    return "exploit"


class Player(Thing):
    def greet(self):
        return f"hello from {self.name}"

    def leave(self):
        return f"bye from {self.name}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda a, b: a.greet, lambda a, b: a.leave),
        (lambda a, b: a.greet, lambda a, b: b.greet),
        (lambda a, b: explore, lambda a, b: exploit),
        (lambda a, b: None, lambda a, b: b.leave),
    ],
)
def test_the_function_that_a_name_is_bound_to(tmp_path, before, after):
    def script():
        a, b = Player(name="a"), Player(name="b")
        state = {"act": before(a, b), "a": a, "b": b}
        return state, lambda number: number == 1 and state.update(act=after(a, b)), lambda: state["act"]()

    assert_exact(tmp_path, script)


def scaled(factor):
    return lambda: factor


@pytest.mark.parametrize(
    ("before", "after"),
    [(lambda: 1, lambda: 2), (scaled(1), scaled(2)), (functools.partial(abs, 1), functools.partial(abs, 2))],
)
def test_a_function_that_cannot_come_back_is_named(tmp_path, before, after):
    def script():
        agent = Thing(rate=before)
        return {"agent": agent}, lambda _: setattr(agent, "rate", after), int

    with pytest.warns(InexactWarning, match="'agent/rate'"):
        resumed(tmp_path, script)


def test_a_closure_that_training_made_equal_to_another_is_named(tmp_path):
    def script():
        agent = Thing(actor_rate=scaled(1), critic_rate=scaled(2))
        return {"agent": agent}, lambda _: setattr(agent, "actor_rate", scaled(2)), int

    with pytest.warns(InexactWarning, match="'agent/actor_rate' had other values"):
        resumed(tmp_path, script)


def test_a_count_in_a_closure_is_named_and_a_setting_in_one_is_not(tmp_path):
    def script(count, counts):
        def tick():
            nonlocal count
            count += counts

        return {"tick": tick}, lambda _: tick(), int

    train(tmp_path / "setting", lambda: script(1, 0), 1)
    train(tmp_path / "setting", lambda: script(2, 0), 2)
    with (
        pytest.warns(InexactWarning, match="The loop changes 'count'"),
        pytest.warns(InexactWarning, match="'tick' had other values in its closure"),
    ):
        resumed(tmp_path, lambda: script(0, 1))


def test_a_method_of_an_object_outside_the_state_is_named_if_that_changes(tmp_path):
    def script():
        rng = np.random.default_rng(0)
        noise = Player(name="noise", counts=Counter(), rng=rng)
        return {"agent": Thing(act=noise.greet)}, lambda number: noise.counts.update([number]), int

    with pytest.warns(InexactWarning, match="'agent/act' had other values"):
        resumed(tmp_path, script)


def test_the_scripts_own_objects_that_training_brings_into_the_state(tmp_path):
    for stop in 2, 5:
        tasks, tries = [Thing(size=1), Thing(size=2)], Counter()
        for step in rlstash.Run(tmp_path).steps({"tries": tries}, stop):
            tries[tasks[step % 2]] += 1
    assert [tries[task] for task in tasks] == [3, 2]


def test_a_function_that_the_script_has_changed_stays(tmp_path):
    train(tmp_path, lambda: ({"act": explore}, int, int), 1)
    with pytest.warns(InexactWarning, match="'act' was explore"):
        assert resume(tmp_path, {"act": exploit})["act"] is exploit


@pytest.mark.parametrize("cls", [OrderedDict, Counter])
def test_a_dicts_attributes(tmp_path, cls):
    table = cls(a=1)
    table.version = [2]
    saved(tmp_path, {"table": table})
    back = resume(tmp_path, {"table": cls()})["table"]
    assert (back, back.version) == (table, [2])
    assert rlstash.open(tmp_path).load("table") == table


def test_a_layers_method_that_was_swapped_for_one_call_and_put_back(tmp_path):
    def script():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2))

        def step(_):
            own, model[0].forward = model[0].forward, torch.tanh
            with torch.no_grad():
                model[0].bias += model(torch.rand(2))
            model[0].forward = own

        return {"model": model}, step, lambda: model(torch.ones(2)).tolist()

    assert_exact(tmp_path, script)


def test_a_layers_method_that_was_not_put_back_is_named(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    model[0].forward = model[1].forward
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"model": model})
    with rlstash.Run(tmp_path) as run, pytest.warns(InexactWarning, match=r"0\.forward' was not stored"):
        run.resume({"model": nn.Sequential(nn.Linear(2, 2), nn.Tanh())})

"""A checkpoint goes on with another number of ranks: what is shared comes back, and a warning names the rest."""

from argparse import Namespace
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import rlstash
from regrouped_jobs import (
    Agent,
    Env,
    Rows,
    WithOwnMethods,
    job,
    named,
    regrouped,
    stepped,
    told_by,
    train_agent,
    with_agent,
)
from rlstash.run import regrouping
from rlstash.store.format import read_bodies


@pytest.mark.parametrize("cls", [Agent, WithOwnMethods])
@pytest.mark.parametrize("before", [1, 2])
def test_a_new_rank_takes_what_is_shared_and_nothing_else(tmp_path, cls, before):
    saved, resumed, message = regrouped(tmp_path, before, 3, with_agent(cls), train_agent)
    for rank, each in enumerate(resumed):
        agent = each.state["agent"]
        assert (agent.w.tolist(), agent.updates, each.state["frames"]) == ([[5, 5]] * 4, 5, 50)
        own = saved[rank].state["agent"] if rank < before else cls(rank, 3)
        assert (agent.simulator.clock, agent.kept.n) == (own.simulator.clock, own.kept.n)
        assert agent.simulator.step(0).tolist() == own.simulator.step(0).tolist()
        assert (agent.last.tolist(), agent.kept.paid.tolist()) == (own.last.tolist(), own.kept.paid.tolist())
        assert agent.world_size == 3
        numpy_draw = saved[rank].draws[1] if rank < before else np.random.RandomState(rank).rand()
        assert each.draws == (saved[0].draws[0], numpy_draw)  # Python's generator was the same on all
    assert named(message, "afresh") == {"agent/simulator", "agent/last", "agent/kept"}
    assert "the global generators (numpy)" in message
    assert "dropped" not in message


@pytest.mark.parametrize("now", [1, 2])
def test_fewer_ranks_keep_their_own_and_name_what_is_dropped(tmp_path, now):
    saved, resumed, message = regrouped(tmp_path, 3, now, with_agent(Agent), train_agent)
    for before, after in zip(saved, resumed, strict=False):
        assert after.state["agent"].kept.seen.tolist() == before.state["agent"].kept.seen.tolist()
        assert after.draws == before.draws
    assert named(message, "dropped") == {"agent/simulator", "agent/last", "agent/kept"}
    assert ("rank 2," if now == 2 else "ranks 1 and 2,") in message
    assert "afresh" not in message


@pytest.mark.parametrize("ranks", [None, True, False])
def test_one_process_resumes_a_job(tmp_path, ranks):
    saved = stepped(tmp_path, 3, 5, with_agent(Agent), train_agent)
    with rlstash.Run(tmp_path, ranks=ranks) as run:
        with pytest.warns(rlstash.InexactWarning, match="saved by 3 ranks, and goes on with 1.*'agent/kept'"):
            state, start = run.resume(with_agent(Agent)(0, 1))
        assert (start, state["agent"].last.tolist()) == (5, saved[0].state["agent"].last.tolist())
        run.save(5, state)
    with rlstash.Run(tmp_path, ranks=ranks) as run:
        assert run.resume(with_agent(Agent)(0, 1))[1] == 6


def test_there_and_back_is_the_unbroken_run_for_the_ranks_that_stay(tmp_path):
    unbroken = stepped(tmp_path / "unbroken", 2, 12, with_agent(Agent), train_agent)
    for size, stop, warned in (2, 3, 0), (3, 6, 1), (3, 8, 0), (2, 12, 1):
        last = stepped(tmp_path / "run", size, stop, with_agent(Agent), train_agent, every=1)
        assert [len(each.told) for each in last] == [warned] * size
    for one, other in zip(unbroken, last, strict=True):
        assert one.state["agent"].kept.seen.tolist() == other.state["agent"].kept.seen.tolist()
        assert one.draws == other.draws


@pytest.mark.parametrize(("before", "now"), [(2, 3), (3, 2), (1, 2)])
def test_nothing_is_named_if_nothing_differed(tmp_path, before, now):
    def build(rank, size):
        np.random.seed(0)
        return {"q": np.zeros((300, 4)), "steps": 0, "tags": set()}

    def turn(state, rank):
        state["q"] += 1
        state["steps"] += 1
        state["tags"].add(f"tag {state['steps']}")

    _, resumed, message = regrouped(tmp_path, before, now, build, turn)
    if before == 1:  # one rank does not show whether all are meant to draw the same numbers
        assert "rank 1 got a copy: the global generators (python, numpy" in message
        assert named(message, "got a copy") == set()
        assert "afresh" not in message
    else:
        assert message.endswith("bit for bit. The whole state comes back.")
    assert [(each.state["q"].sum(), each.state["steps"]) for each in resumed] == [(6000, 5)] * now


@pytest.mark.parametrize(("before", "seeds"), [(1, [0, 1, 0]), (2, [0, 0, 1])])
def test_a_new_rank_that_is_built_unlike_the_former_ones_clones_nothing(tmp_path, before, seeds):
    def build(rank, size):
        return {"rng": np.random.default_rng(seeds[rank]), "group": seeds[rank], "w": np.zeros(2)}

    def turn(state, rank):
        state["rng"].random()
        state["w"] += 1

    _, resumed, message = regrouped(tmp_path, before, 3, build, turn)
    state = resumed[seeds.index(1)].state
    assert (state["rng"].random(), state["group"], state["w"][0]) == (np.random.default_rng(1).random(), 1, 5)
    assert named(message, "afresh") == {"rng", "group"}


def test_weights_that_ranks_draw_apart_and_train_together_come_back(tmp_path):
    def turn(state, rank):
        state["w"][:] = 7

    _, resumed, message = regrouped(tmp_path, 2, 3, lambda rank, size: {"w": np.full(2, rank)}, turn)
    assert (resumed[2].state["w"].tolist(), named(message, "afresh")) == ([7, 7], set())


def test_each_generator_of_a_single_rank_starts_afresh_or_is_named_as_a_copy(tmp_path):
    def build(rank, size):
        params = {"w": np.zeros(3), "rng": np.random.default_rng(rank)}
        return {"params": params, "key": None, "shuffle": np.random.default_rng(0)}

    def turn(state, rank):
        state["key"] = np.array([0, rank], np.uint32)

    _, resumed, message = regrouped(tmp_path, 1, 2, build, turn)
    assert resumed[1].state["key"] is None
    assert (named(message, "afresh"), named(message, "got a copy")) == ({"key"}, {"params/rng", "shuffle"})


@pytest.mark.parametrize("before", [1, 2])
def test_a_generator_takes_nothing_with_it(tmp_path, before):
    def build(rank, size):
        return {"agent": SimpleNamespace(q={}, epsilon=32.0, rng=np.random.default_rng(rank))}

    def turn(state, rank):
        state["agent"].q[len(state["agent"].q)] = 1.0
        state["agent"].epsilon /= 2

    _, resumed, message = regrouped(tmp_path, before, 3, build, turn)
    agent = resumed[2].state["agent"]
    assert (len(agent.q), agent.epsilon, agent.rng.random()) == (5, 1, np.random.default_rng(2).random())
    assert named(message, "afresh") == {"agent/rng"}


def test_a_table_with_a_row_for_each_rank_fits_the_new_number(tmp_path):
    def build(rank, size):
        return {"scores": np.zeros((size, 4)), "turns": [0] * size}

    def turn(state, rank):
        state["scores"] += 1
        state["turns"][0] += 1

    _, resumed, message = regrouped(tmp_path, 2, 3, build, turn)
    np.testing.assert_equal([each.state for each in resumed], [build(0, 3)] * 3)
    assert named(message, "have shapes") == {"scores", "turns"}


@pytest.mark.parametrize(("before", "now"), [(1, 2), (2, 1)])
def test_a_size_that_training_changed_does_not_follow_the_number_of_ranks(tmp_path, before, now):
    def turn(state, rank):
        state.update(payoffs=np.ones((4, 4)), members=["first", "second"])

    def build(rank, size):
        return {"payoffs": np.zeros((2, 2)), "members": ["first"]}

    saved, resumed, _ = regrouped(tmp_path, before, now, build, turn)
    np.testing.assert_equal([each.state for each in resumed], [saved[0].state] * now)


def test_a_list_of_weights_with_own_scores_is_copied_with_no_holes(tmp_path):
    def turn(state, rank):
        state["league"].append({"params": np.ones(2), "score": rank})

    saved, resumed, message = regrouped(tmp_path, 2, 3, lambda rank, size: {"league": []}, turn)
    np.testing.assert_equal(resumed[2].state, saved[0].state)
    assert (named(message, "afresh"), named(message, "got a copy")) == (set(), {"league"})


def table():
    return {"a": np.zeros((50, 4)), "b": np.zeros(50), "count": 0}


def fill_table(held, rank):
    held["a"][held["count"]] = rank + 1
    held["b"][held["count"]] = 1
    held["count"] += 1


def fill_beside(state, rank):
    state["data"][state["pos"]] = rank + 1
    state["paid"][state["pos"]] = 1
    state["pos"] += 1


BUFFERS = {
    "a dict with its counter": (lambda: {"data": table()}, lambda state, rank: fill_table(state["data"], rank)),
    "a counter at the root": (lambda: {"data": np.zeros((50, 4)), "paid": np.zeros(50), "pos": 0}, fill_beside),
    "a few transitions": (lambda: {"data": deque()}, lambda state, rank: state["data"].append((rank, 1.0))),
    "records": (lambda: {"data": []}, lambda state, rank: state["data"].extend([(rank, n, 1.0) for n in range(300)])),
}


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("before", [1, 2])
def test_a_buffer_starts_afresh_whole(tmp_path, kind, before):
    make, fill = BUFFERS[kind]

    def turn(state, rank):
        fill(state, rank)
        state["steps"] += 1

    saved, resumed, message = regrouped(tmp_path, before, 3, lambda rank, size: make() | {"steps": 0}, turn)
    np.testing.assert_equal(resumed[0].state, saved[0].state)
    np.testing.assert_equal(resumed[2].state, make() | {"steps": 5})
    assert named(message, "afresh") == make().keys()


def test_what_is_kept_of_an_episode_starts_afresh_with_its_env(tmp_path):
    def turn(state, rank):
        state["world"].step(0)
        state["ep_len"] += 1
        state["episodes"] += 1

    _, resumed, message = regrouped(
        tmp_path, 2, 3, lambda rank, _: {"world": Env(rank), "ep_len": 0, "episodes": 0}, turn
    )
    assert [(each.state["ep_len"], each.state["episodes"]) for each in resumed] == [(5, 5), (5, 5), (0, 5)]
    assert named(message, "afresh") == {"world", "ep_len"}


@pytest.mark.parametrize("before", [1, 2])
def test_a_count_of_all_steps_comes_back_from_beside_a_ranks_own_values(tmp_path, before):
    def build(rank, size):
        return {"stats": SimpleNamespace(global_step=0, returns=[])}

    def turn(state, rank):
        state["stats"].global_step += 8
        state["stats"].returns.append(rank)

    _, resumed, message = regrouped(tmp_path, before, 3, build, turn)
    assert vars(resumed[2].state["stats"]) == {"global_step": 40, "returns": []}
    assert named(message, "afresh") == {"stats/returns"}


def test_beside_known_weights_a_buffers_equal_priorities_start_afresh_too(tmp_path):
    def build(rank, size):
        return {"params": np.zeros(3), "data": table() | {"tree": np.zeros(100)}}

    def turn(state, rank):
        fill_table(state["data"], rank)
        state["data"]["tree"] += 1

    _, resumed, _ = regrouped(tmp_path, 2, 3, build, turn)
    np.testing.assert_equal(resumed[2].state, build(2, 3))


def test_equal_records_come_back(tmp_path):
    def turn(state, rank):
        state["own"].extend([(rank, n) for n in range(300 + rank)])
        state["shared"].extend([(n, 0.5) for n in range(300)])

    saved, resumed, message = regrouped(tmp_path, 2, 3, lambda rank, size: {"own": [], "shared": []}, turn)
    assert resumed[2].state == {"own": [], "shared": saved[0].state["shared"]}
    assert named(message, "afresh") == {"own"}


def test_functional_state_keeps_its_weights_and_moments(tmp_path):
    def build(rank, size):
        train = {"net": [np.zeros((4, 8)), np.zeros(8)], "count": 0}
        worlds = {"x": np.zeros((6, 2)), "time": np.zeros(6)}
        return {"runner": (train, worlds, np.array([0, rank], np.uint32))}

    def turn(state, rank):
        train, worlds, key = state["runner"]
        train = {"net": [each + 1 for each in train["net"]], "count": train["count"] + 1}
        state["runner"] = train, {"x": worlds["x"] + rank + 1, "time": worlds["time"] + 1}, key + 1

    saved, resumed, message = regrouped(tmp_path, 2, 3, build, turn)
    np.testing.assert_equal(resumed[2].state["runner"], (saved[0].state["runner"][0], *build(2, 3)["runner"][1:]))
    assert named(message, "afresh") == {"runner/1", "runner/2"}


@pytest.mark.parametrize(("differs", "count"), [(False, 5), (True, 0)])
def test_a_normalizer_in_an_env_comes_back_unless_it_differed(tmp_path, differs, count):
    def build(rank, size):
        env = Env(rank)
        env.rms = SimpleNamespace(mean=np.zeros(4), var=np.ones(4), count=0)
        return {"world": env}

    def turn(state, rank):
        state["world"].step(0)
        state["world"].rms.mean += 1 + rank * differs
        state["world"].rms.count += 1

    _, resumed, message = regrouped(tmp_path, 2, 3, build, turn)
    env = resumed[2].state["world"]
    assert (env.clock, env.position, env.rms.count, env.rms.mean[0]) == (0, 0, count, count)
    assert named(message, "afresh") == ({"world", "world/rms"} if differs else {"world"})


def test_one_ranks_normalizer_goes_to_all(tmp_path):
    def build(rank, size):
        return {"rms": SimpleNamespace(mean=np.full(4, rank / 2), var=np.ones(4), count=1)}

    def turn(state, rank):
        state["rms"].mean += 1

    _, resumed, _ = regrouped(tmp_path, 1, 2, build, turn)
    assert resumed[1].state["rms"].mean.tolist() == [5] * 4


def test_damage_to_what_a_new_rank_reads_takes_all_back_a_step(tmp_path):
    def build(rank, size):
        return {"w": np.zeros(50_000)}

    def turn(state, rank):
        state["w"] += np.random.default_rng(0).random(50_000)

    def work(group, rank, size):
        with pytest.warns(rlstash.StashWarning) as told:
            _, start = rlstash.Run(tmp_path, ranks=group).resume(build(rank, size))
        return start, sorted(each.category.__name__ for each in told)

    stepped(tmp_path, 2, 2, build, turn, every=1)
    for pack in tmp_path.glob("packs/*-00000002-*"):
        pack.write_bytes(bytes(pack.stat().st_size))
    assert job(3, work) == [(1, ["DamageWarning", "InexactWarning"])] * 3


def test_only_rank_0_reads_the_other_ranks_bodies(tmp_path, monkeypatch):
    def work(group, rank, size):
        reads = []
        monkeypatch.setattr(regrouping, "read_bodies", lambda *where: reads.append(where) or read_bodies(*where))
        told_by(lambda: rlstash.Run(tmp_path, ranks=group).resume(with_agent(Agent)(rank, size)))
        return len(reads)

    stepped(tmp_path, 2, 1, with_agent(Agent), train_agent)
    assert job(3, work) == [1, 0, 0]


@pytest.mark.parametrize(("before", "now"), [(2, 3), (3, 1), (1, 2)])
def test_values_whose_shapes_follow_the_number_of_ranks_start_afresh(tmp_path, before, now):
    def build(rank, size):
        envs = [Env([rank, number]) for number in range(13 // size)]
        return {"envs": envs, "obs": None, "lengths": np.zeros(len(envs)), "rows": Rows(), "w": np.zeros(2)}

    def turn(state, rank):
        state["obs"] = np.stack([env.step(0) for env in state["envs"]])
        state["rows"].write(state["obs"][0])
        state["lengths"] += 1
        state["w"] += 1

    _, resumed, message = regrouped(tmp_path, before, now, build, turn)
    for rank, each in enumerate(resumed):
        assert [env.clock for env in each.state["envs"]] == each.state["lengths"].tolist() == [0] * (13 // now)
        assert (each.state["obs"], each.state["w"][0], each.state["rows"].n) == (None, 5, 5 if rank < before else 0)
    assert named(message, "have shapes") == {"envs", "obs", "lengths"}


def test_another_misfit_is_an_error_with_advice_on_every_rank(tmp_path):
    def build(rank, size):
        return {f"part {number}": np.zeros(2) for number in range(size)}

    def work(group, rank, size):
        with pytest.raises(rlstash.StateMismatch) as caught:
            rlstash.Run(tmp_path, ranks=group).resume(build(rank, size))
        return str(caught.value)

    stepped(tmp_path, 2, 1, build, lambda state, rank: None)
    assert all("`num_envs // 2`" in message for message in job(3, work))


def test_parts_that_only_rank_0_has(tmp_path):
    def build(rank, size):
        return {"steps": 0, "judge": None if rank else Env(9)} | ({"notes": [rank]} if rank else {"best": 0.0})

    def turn(state, rank):
        state["steps"] += 1

    for before in 1, 2:
        _, resumed, _ = regrouped(tmp_path / str(before), before, 3, build, turn)
        assert resumed[2].state == {"steps": 5, "judge": None, "notes": [2]}


def test_a_config_is_each_ranks_own_and_its_changes_join_the_one_warning(tmp_path):
    def work(group, rank, size):
        args = Namespace(rank=rank, seed=7 + rank, world_size=size, epsilon=1.0)
        with rlstash.Run(tmp_path, ranks=group, config=args) as run:
            for _ in run.steps({"args": args}, size):
                args.epsilon /= 2
        return vars(args)

    assert [told for _, told in job(2, lambda *arguments: told_by(lambda: work(*arguments)))] == [[], []]
    for rank, (args, told) in enumerate(job(3, lambda *arguments: told_by(lambda: work(*arguments)))):
        assert args == {"rank": rank, "seed": 7 + rank, "world_size": 3, "epsilon": 0.125}
        (message,) = told
        assert "'world_size' was 2, is 3" in message
        assert "seed" not in message
    assert [told for _, told in job(3, lambda *arguments: told_by(lambda: work(*arguments)))] == [[], [], []]


@pytest.mark.parametrize("before", [1, 2])
def test_a_loop(tmp_path, before):
    def script(group, rank, size, stop):
        env = Env(rank)
        share = np.arange(12.0)[rank::size]
        w = np.zeros(3)
        total = 0
        obs = None
        best = 0
        for step in rlstash.Run(tmp_path, ranks=group).loop(range(stop)):
            if obs is None:
                obs = np.zeros(4)
            if step:
                total += previous.size  # noqa: F821
            previous = obs = env.step(obs)  # noqa: F841
            w = w + len(share[:1])
            if rank == 1:
                best += 1
        return env.clock, w[0], total, best

    job(before, lambda *arguments: script(*arguments, stop=3))
    results = job(3, lambda *arguments: told_by(lambda: script(*arguments, stop=5)))
    assert [result for result, _ in results] == [
        (5, 5, 16, 0),
        (5, 5, 16, 5) if before > 1 else (2, 5, 16, 2),
        (2, 5, 16, 0),
    ]
    for _, (message,) in results:
        assert named(message, "afresh") >= {"env", "obs"}
        assert named(message, "got a copy") == {"previous"}

"""Runs whose replay is a container of records: what a save writes, and that a resume is exact."""

import itertools
import json
import random
import weakref
from collections import defaultdict, deque

import numpy as np
import pytest

import rlstash
from replays import ROW_TYPES, Transition, episodes, picture, replay, transitions
from resuming import Thing, assert_exact
from rlstash import Keep, cli
from rlstash.tree.nodes import no_gc


def files(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def written(run, folder, step, state):
    before = files(folder)
    run.save(step, state)
    run.flush()
    return sum(size for path, size in files(folder).items() if path not in before)


def frames(rng):
    return rng.integers(256, size=(20, 20), dtype=np.uint8)


SOURCES = {
    "namedtuples": (40_000, transitions),
    "lists": (40_000, lambda: transitions(row=ROW_TYPES["list"])),
    "frames": (10_000, lambda: transitions(observe=frames)),
    "episodes": (1200, lambda: episodes(np.random.default_rng(0))),
}


@pytest.mark.parametrize(("rows", "make"), SOURCES.values(), ids=SOURCES)
def test_a_deque_that_turns_writes_little_more_than_its_new_rows_also_after_a_resume(tmp_path, rows, make):
    source = make()
    state = {"replay": deque(itertools.islice(source, rows), rows)}
    with rlstash.Run(tmp_path) as run:
        whole = written(run, tmp_path, 0, state)
        state["replay"].extend(itertools.islice(source, rows // 100))
        assert written(run, tmp_path, 1, state) < whole / 10
    with rlstash.Run(tmp_path) as run:
        resumed, _ = run.resume({"replay": deque(maxlen=rows)})
        assert len(resumed["replay"]) == rows
        assert picture([resumed["replay"][at] for at in (0, 1, -1)]) == picture(
            [state["replay"][at] for at in (0, 1, -1)]
        )
        resumed["replay"].extend(itertools.islice(source, rows // 100))
        assert written(run, tmp_path, 2, resumed) < whole / 10


def test_the_disk_stays_bounded_while_a_deque_laps(tmp_path):
    source = transitions(observe=frames)
    state = {"replay": deque(itertools.islice(source, 2000), 2000)}
    with rlstash.Run(tmp_path, keep=Keep(last=1)) as run:
        whole = written(run, tmp_path, 0, state)
        for step in range(1, 20):
            state["replay"].extend(itertools.islice(source, 150))
            written(run, tmp_path, step, state)
            assert sum(files(tmp_path).values()) < 2 * whole
    assert picture(rlstash.open(tmp_path).load()) == picture(state)


@pytest.mark.parametrize("rows", [5, 600])
def test_a_row_that_leaves_the_replay_is_freed_without_a_garbage_collection(tmp_path, rows):
    def is_freed(state):
        obs = weakref.ref(state["replay"][3].obs)
        state["replay"].clear()
        return obs() is None

    with no_gc():
        state = {"replay": replay(rows=rows)}
        with rlstash.Run(tmp_path) as run:
            run.save(0, state)
            run.flush()
            assert is_freed(state)
        with rlstash.Run(tmp_path) as run:
            assert is_freed(run.resume({"replay": deque(replay(rows=2), rows)})[0])
        assert is_freed(rlstash.open(tmp_path).load())


class Row:
    """Not registered: a resume may make the script's own classes."""

    def __init__(self, *values):
        self.obs, self.action, self.reward, self.next_obs, self.done = values


class Memory:
    def __init__(self):
        self.rows = []

    def state_dict(self):
        return {"rows": list(self.rows)}

    def load_state_dict(self, state):
        self.rows = list(state["rows"])


@pytest.mark.parametrize("row", [Transition, Row])
@pytest.mark.parametrize("holder", [lambda: Thing(rows=deque(maxlen=900)), Memory])
def test_training_that_changes_shared_rows_in_place_resumes_exactly(tmp_path, row, holder):
    def script():
        rng = random.Random(0)
        terminal = np.zeros(2)  # the script holds these two beside the state
        first = np.ones(2)
        agent = Thing(memory=holder(), obs=first, recent=deque(maxlen=3), q=defaultdict(lambda: np.zeros(2)))
        state = {"agent": agent, "rng": rng, "first": first, "terminal": terminal}

        def step(number):
            for _ in range(250):
                next_obs = terminal if rng.random() < 0.1 else agent.obs + rng.random()
                agent.recent.append(row(agent.obs, rng.randrange(2), rng.random(), next_obs, False))
                agent.memory.rows.append(agent.recent[-1])
                agent.q[number, rng.randrange(1000)] += rng.choice(agent.memory.rows).next_obs
                agent.obs = next_obs
            for shared in agent.obs, agent.recent[0].obs, rng.choice(agent.memory.rows).obs, terminal, first:
                shared += 1

        return state, step, lambda: picture([agent, first, terminal])

    assert_exact(tmp_path, script)


def test_a_loop_finds_a_replay_and_a_q_table(tmp_path):
    def train(location, steps):
        random.seed(0)
        memory = deque(maxlen=700)
        q = {}
        obs = np.zeros(2)
        for step in rlstash.Run(location).loop(range(steps)):
            for _ in range(300):
                memory.append((obs, obs := obs + random.random()))
                q[step, random.randrange(999)] = float(random.choice(memory)[0][0])
        return picture([memory, q, obs])

    train(tmp_path / "resumed", 3)
    assert train(tmp_path / "resumed", 5) == train(tmp_path / "unbroken", 5)


def test_a_replay_that_the_script_has_begun_to_fill_gives_way(tmp_path):
    state = {"deque": replay(), "list": list(replay(rows=700))}
    with rlstash.Run(tmp_path) as run:
        run.save(0, state)
    warm = list(itertools.islice(transitions(1), 100))
    with rlstash.Run(tmp_path) as run:
        resumed, _ = run.resume({"deque": deque(warm[:50], 600), "list": warm[50:]})
    assert picture(resumed) == picture(state)


def test_damage_to_a_page_falls_back_before_the_replay_is_touched(tmp_path):
    state = {"replay": replay()}
    with rlstash.Run(tmp_path) as run:
        run.save(0, state)
        run.flush()
        older = set(tmp_path.glob("packs/*"))
        run.save(1, {"replay": replay(observe=frames)})
    for pack in set(tmp_path.glob("packs/*")) - older:
        pack.write_bytes(pack.read_bytes()[::-1])
    with rlstash.Run(tmp_path) as run, pytest.warns(rlstash.DamageWarning, match="Resuming from step 0"):
        assert picture(run.resume({"replay": deque(maxlen=600)})[0]) == picture(state)


def test_a_milestone_loses_its_records_and_keeps_those_of_other_parts(tmp_path):
    rows = replay(observe=frames)
    state = {"replay": rows, "obs": rows[-1].obs, "demonstrations": list(replay())}
    with rlstash.Run(tmp_path, keep=Keep(last=1, every=10, drop=["replay"])) as run:
        whole = written(run, tmp_path, 0, state)
        run.save(1, {"replay": deque(), "obs": None, "demonstrations": []})
    assert sum(files(tmp_path).values()) < whole / 4
    milestone = rlstash.open(tmp_path, at=0)
    assert picture(milestone.load("demonstrations")) == picture(state["demonstrations"])
    assert np.array_equal(milestone.load("obs"), state["obs"])
    with pytest.raises(rlstash.Error, match="drop"):
        milestone.load("replay")


def test_a_part_of_one_of_many_agents_can_be_dropped(tmp_path):
    agents = [{"number": number, "replay": list(replay(rows=100))} for number in range(8)]
    with rlstash.Run(tmp_path, keep=Keep(last=1, every=10, drop=["agents/0/replay"])) as run:
        run.save(0, {"agents": agents})
        run.save(1, {"agents": agents})
    milestone = rlstash.open(tmp_path, at=0)
    assert picture(milestone.load("agents/1")) == picture(agents[1])
    with pytest.raises(rlstash.Error, match="drop"):
        milestone.load("agents/0/replay")


def test_dropping_records_that_a_kept_part_repeats_leaves_only_that_parts_rows(tmp_path):
    rows = replay(observe=frames, rows=3000)
    state = {"replay": rows, "best": list(rows)[:600]}
    with rlstash.Run(tmp_path, keep=Keep(last=1, every=10, drop=["replay"])) as run:
        run.save(0, state)
        run.save(1, state)
    thin, whole = rlstash.checkpoints(tmp_path)
    assert thin._reader.stored.head.total_bytes < whole._reader.stored.head.total_bytes / 4
    assert picture(thin.restore([], "best")) == picture(state["best"])
    assert picture(whole.restore({"replay": replay(rows=3000), "best": []})) == picture(state)


def test_the_commands_give_each_rows_path(tmp_path, capsys):
    state = {"replay": replay()}
    location = tmp_path / "run"
    with rlstash.Run(location) as run:
        run.save(0, state)
        state["replay"][3].obs[0] += 1
        run.save(1, state)

    def output(*arguments):
        cli.main([str(each) for each in arguments])
        return capsys.readouterr().out

    assert "replay/599/obs" in rlstash.open(location).arrays()
    assert '"replay/599/reward"' in output("show", location, "--json")
    changes = json.loads(output("diff", f"{location}@0", f"{location}@1", "--json"))
    assert "replay/3/obs" in str(changes)
    assert "replay/4/obs" not in str(changes)
    output("cp", location, tmp_path / "copy")
    assert picture(rlstash.open(tmp_path / "copy").load()) == picture(state)
    output("report", location, "-o", tmp_path / "report.html")
    assert "replay" in (tmp_path / "report.html").read_text()

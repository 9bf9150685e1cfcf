"""What `Keep(drop=)` cuts out of a state, and what stays for the other parts."""

import collections

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN

import rlstash
from rlstash.sb3 import Resume, load_policy
from rlstash.tree import node_graph, nodes
from runs import disk

ROWS = 50_000


def noise(seed, size=ROWS):
    return np.random.default_rng(seed).random(size)


def thinned(folder, state, *drop):
    """Return the checkpoint of `state` after the drop. The one after it holds next to nothing."""
    with rlstash.Run(folder, keep=rlstash.Keep(every=10, drop=drop), global_rng=False) as run:
        run.resume(state)
        for obj in state.values():
            getattr(obj, "learn", lambda: None)()
        run.save(0, state)
        run.save(1, dict.fromkeys(state))
    return rlstash.open(folder, 0)


def is_freed(folder):
    return disk(folder) < 8 * ROWS / 10


class Buffer:
    """Its own methods leave its priorities out."""

    def __init__(self):
        self.rows, self.priorities = np.zeros(ROWS), np.zeros(ROWS)

    def learn(self):
        self.rows[:], self.priorities[:] = noise(1), noise(2)

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows[:] = state["rows"]


class Agent:
    """Its own methods leave its buffer out."""

    def __init__(self, replay):
        self.w, self.replay, self.updates = np.zeros(10), replay, 0

    def learn(self):
        self.w += 1
        self.updates += 1
        self.replay.learn()

    def state_dict(self):
        return {"w": self.w}

    def load_state_dict(self, state):
        self.w[:] = state["w"]


Pair = collections.namedtuple("Pair", "w replay")


@pytest.mark.parametrize(
    ("agent", "name", "kept"),
    [
        ({"w": 1, "replay": noise(0)}, "agent/replay", "agent/w"),
        ([1, noise(0)], "agent/1", "agent/0"),
        (Pair(1, noise(0).tobytes()), "agent.replay", "agent/w"),
        ({"w": 1, "replay.a": noise(0), "replay.b": noise(1)}, "agent/replay", "agent/w"),
        ({"w": 1, "replay": [Pair(row, None) for row in noise(0).reshape(500, -1)]}, "agent/replay", "agent/w"),
    ],
)
def test_a_name_is_a_path_as_part_reads_it(tmp_path, agent, name, kept):
    checkpoint = thinned(tmp_path, {"agent": agent}, name)
    assert is_freed(tmp_path)
    assert checkpoint.load(kept) == 1
    for part in (name, "agent"):
        with pytest.raises(rlstash.CheckpointNotFound, match=f"has lost '{name}'"):
            checkpoint.load(part)


def test_a_buffers_left_out_parts_go_with_it(tmp_path):
    thinned(tmp_path, {"replay": Buffer()}, "replay")
    assert is_freed(tmp_path)


def test_a_buffer_that_an_agents_own_methods_leave_out_has_a_name_too(tmp_path):
    checkpoint = thinned(tmp_path, {"agent": Agent(Buffer())}, "agent/replay")
    assert is_freed(tmp_path)
    assert checkpoint.load("agent/w").sum() == 10
    target = Agent(Buffer())
    with pytest.raises(rlstash.CheckpointNotFound, match="has lost 'agent/replay'"):
        checkpoint.restore(target, "agent")
    assert not target.w.any()


def test_an_agent_that_only_points_at_the_buffer_does_not_keep_it(tmp_path):
    replay = Buffer()
    checkpoint = thinned(tmp_path, {"agent": Agent(replay), "replay": replay}, "replay")
    assert is_freed(tmp_path)
    own = Buffer()
    target = checkpoint.restore(Agent(own), "agent")
    assert (target.w.sum(), target.updates, target.replay) == (10, 1, own)


def test_a_modules_buffer_goes_and_its_weights_load(tmp_path):
    model, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    model.memory = collections.deque(noise(0).reshape(10, -1))
    rlstash.load_weights(target, thinned(tmp_path, {"model": model}, "model/memory"))
    assert is_freed(tmp_path)
    assert torch.equal(target.weight, model.weight)


def test_a_kept_part_keeps_what_it_shares_with_a_dropped_one(tmp_path):
    replay = list(noise(0).reshape(100, -1))
    checkpoint = thinned(tmp_path, {"replay": replay, "last": [replay[-1], replay[-1]]}, "replay")
    assert is_freed(tmp_path)
    one, other = checkpoint.restore([None, None], "last")
    assert one is other
    np.testing.assert_equal(one, replay[-1])


@pytest.mark.parametrize("share", [lambda replay: replay, lambda replay: replay["rows"]])
def test_a_second_name_that_keeps_the_bytes_is_told(tmp_path, share):
    replay = {"rows": noise(0, 200_000)}
    state = {"agent": {"memory": share(replay)}, "replay": replay}
    with pytest.warns(rlstash.StashWarning, match="'replay' shares its data with 'agent/memory'"):
        checkpoint = thinned(tmp_path / "told", state, "replay")
    np.testing.assert_equal(checkpoint.load("agent"), state["agent"])
    thinned(tmp_path / "mended", state, "replay", "agent/memory")
    assert is_freed(tmp_path / "mended")


def test_so_is_a_view_that_keeps_a_left_out_array(tmp_path):
    replay = Buffer()
    replay.priorities = np.zeros(4 * ROWS)
    replay.learn = lambda: replay.priorities.fill(1)
    with pytest.warns(rlstash.StashWarning, match="'replay' shares its data with 'batch'"):
        thinned(tmp_path, {"batch": replay.priorities[:4], "replay": replay}, "replay")


def test_so_is_a_long_list_of_its_records_once_the_buffer_has_filled(tmp_path):
    replay = []
    with rlstash.Run(tmp_path, keep=rlstash.Keep(every=2, drop="replay")) as run:
        run.save(0, {"replay": replay, "episode": []})
        replay += [Pair(row.copy(), 1) for row in noise(0, 200_000).reshape(2000, -1)]
        with pytest.warns(rlstash.StashWarning, match="'replay' shares its data with 'episode'"):
            run.save(2, {"replay": replay, "episode": replay[-1500:]})
        run.save(3, {"replay": replay, "episode": replay[-1500:]})
        run.save(4, {"replay": replay, "episode": replay[-1500:]})
    np.testing.assert_equal(rlstash.open(tmp_path, 2).load("episode"), replay[-1500:])


def test_it_can_walk_every_kind_of_node():
    others = nodes.ValueNode, nodes.ObjectNode, nodes.LeftOutNode, nodes.ArrayNode, nodes.CodeNode, nodes.RecordsNode
    others += (nodes.ShardedNode,)
    assert {*node_graph._LEAVES, *node_graph._CONTAINERS, *others} == set(nodes._CLASSES.values())


def test_a_loops_variables_are_its_parts(tmp_path):
    def train(steps):
        replay, total = [0.5], 0
        for step in rlstash.Run(tmp_path, keep=rlstash.Keep(every=2, drop="replay")).loop(range(steps), every=1):
            if step:  # so at the first save it is unchanged, and not stored
                replay.append(step)
            total += step
        return replay

    train(4)
    assert train(6) == [0.5, 1, 2, 3, 4, 5]
    assert rlstash.open(tmp_path, 0).load() == {"total": 0}
    assert rlstash.open(tmp_path, 4).load("total") == 10
    with pytest.raises(rlstash.CheckpointNotFound, match="has lost 'replay'"):
        rlstash.open(tmp_path, 4).load("replay")


def test_sb3s_buffer_goes_and_its_policy_loads(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=100, learning_starts=10, policy_kwargs={"net_arch": [4]})
    with rlstash.Run(tmp_path, keep=rlstash.Keep(every=20, drop="replay_buffer")) as run:
        model.learn(40, Resume(run, every=20))
    first, newest = rlstash.checkpoints(tmp_path)
    paths = [{blob.path.split("/")[0] for blob in each._reader.stored.body.contents.blobs} for each in (first, newest)]
    assert paths[1] - paths[0] == {"replay_buffer"}
    assert load_policy(first).predict(np.zeros(4, np.float32))[0] in (0, 1)

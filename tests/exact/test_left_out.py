"""What an object's own methods leave out."""

import copy
import gc
import itertools
import tempfile
import threading
import weakref
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rlstash
from resuming import Thing, assert_exact, resume, resumed, saved, train
from rlstash import InexactWarning


class Learner(Thing):
    def get_weights(self):
        return [self.w]

    def set_weights(self, weights):
        (self.w,) = weights


def learner(**attributes):
    return Learner(w=np.zeros(2), **attributes)


class Agent:
    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.Linear(2, 1)
        self.target = copy.deepcopy(self.net)
        self.optim = torch.optim.Adam(self.net.parameters(), 0.1)
        self.replay, self.epsilon, self.lock = deque(maxlen=4), 1.0, threading.Lock()

    def get_weights(self):
        return self.net.state_dict()

    def set_weights(self, weights):
        self.net.load_state_dict(weights)

    def learn(self, step):
        self.replay.append(torch.randn(2))
        batch = torch.stack(list(self.replay))
        self.optim.zero_grad()
        (self.net(batch) - self.target(batch) - self.epsilon).square().sum().backward()
        self.optim.step()
        self.epsilon /= 2
        if step % 2:
            self.target.load_state_dict(self.net.state_dict())


def test_an_agent_with_get_weights_keeps_its_optimizer_and_its_replay(tmp_path):
    def script():
        agent = Agent()
        return {"agent": agent}, agent.learn, lambda: agent.net.weight.tolist()

    assert_exact(tmp_path, script)


def test_they_come_back_with_a_part_too_and_load_shows_what_the_methods_gave(tmp_path):
    agent, other = Agent(), Agent()
    agent.learn(0)
    saved(tmp_path, {"agent": agent})
    rlstash.open(tmp_path).restore(other, "agent")
    assert (other.epsilon, len(other.replay), len(other.optim.state)) == (0.5, 1, 2)
    assert list(rlstash.open(tmp_path).load("agent")) == ["weight", "bias"]


def test_weights_that_the_methods_and_the_attributes_both_hold_are_stored_once(tmp_path):
    class Whole(Thing):
        def state_dict(self):
            return self.net.state_dict()

        def load_state_dict(self, state):
            self.net.load_state_dict(state)

    blobs = rlstash.tree.checked_capture(Whole(net=nn.Linear(100, 100)), rlstash.tree.FreshState()).blobs
    assert sum(blob.data.nbytes for blob in blobs) == 4 * 101 * 100


def test_a_loader_that_forgets_what_the_getter_gave(tmp_path):
    class Forgetful(Thing):
        def state_dict(self):
            return {"count": self.count, "log": self.log, "sums": self.sums}

        def load_state_dict(self, state):
            state["log"].clear()

    def script():
        log, sums = [], np.zeros(2)
        agent = Forgetful(count=0, log=log, sums=sums)

        def step(number):
            agent.count += 1
            agent.log.append(number)
            agent.sums += number

        return {"agent": agent}, step, lambda: (agent.count, log, sums.tolist())

    assert_exact(tmp_path, script)


def test_a_list_of_the_script_that_training_begins_to_fill_only_after_a_save(tmp_path):
    for stop in 3, 5:
        log = []
        agent = learner(log=log)
        for step in rlstash.Run(tmp_path).steps({"agent": agent}, stop, every=1):
            agent.log += [step] * (step > 1)
    assert log == [2, 3, 4]


def test_what_training_left_alone_is_not_stored_and_takes_the_scripts_value(tmp_path):
    def script(gamma):
        agent = learner(gamma=gamma, data=np.random.default_rng(0).random(1 << 17))
        return {"agent": agent}, lambda _: None, lambda: agent.gamma

    train(tmp_path, lambda: script(0.9), 2)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 100_000
    assert train(tmp_path, lambda: script(0.99), 3) == 0.99


def test_unchanged_arrays_that_the_script_builds_differently_are_named(tmp_path):
    seeds = itertools.count()

    def script():
        return {"agent": learner(projection=np.random.default_rng(next(seeds)).random(3))}, lambda _: None, int

    with pytest.warns(InexactWarning, match="'agent/projection' differs"):
        resumed(tmp_path, script)


@pytest.mark.parametrize("make", [itertools.count, lambda: iter(range(99)), lambda: (n for n in range(99))])
def test_what_cannot_be_stored_is_named_only_if_training_moved_it(tmp_path, make):
    def script(moves):
        agent = learner(ticks=make())
        return {"agent": agent}, lambda _: moves and next(agent.ticks), int

    resumed(tmp_path, lambda: script(False))
    with pytest.warns(InexactWarning, match="'agent/ticks'"):
        resumed(tmp_path, lambda: script(True))


def test_a_native_object_that_the_methods_do_restore_stays_as_they_made_it(tmp_path):
    class Simulator(Thing):
        def get_state(self):
            return self.inner.steps

        def set_state(self, steps):
            self.inner = Thing(steps=steps, native=itertools.count(steps))

    def script():
        simulator = Simulator()
        simulator.set_state(0)

        def step(_):
            simulator.inner.steps = next(simulator.inner.native) + 1

        return {"simulator": simulator}, step, lambda: simulator.inner.steps

    assert_exact(tmp_path, script)


def test_what_a_loader_resets_and_what_training_deleted(tmp_path):
    class Resetting(Learner):
        def set_weights(self, weights):
            self.warmup = 0

    def script():
        agent = Resetting(w=np.zeros(1), warmup=9, demos=[1])
        return {"agent": agent}, lambda n: n or delattr(agent, "demos"), lambda: (agent.warmup, list(vars(agent)))

    assert_exact(tmp_path, script)


def test_a_dict_whose_keys_are_ids_is_left_to_the_methods(tmp_path):
    class Average(Thing):
        def state_dict(self):
            return list(self.shadow.values())

        def load_state_dict(self, state):
            self.shadow = {id(self.of): state[0]}

    alive = []  # so that no id is used again

    def script():
        alive.append(weights := np.zeros(1))
        average = Average(of=weights, shadow={id(weights): 0})

        def step(number):
            average.shadow[id(weights)] += number

        return {"average": average}, step, average.state_dict

    assert_exact(tmp_path, script)


def test_a_flag_that_guards_what_cannot_come_back_stays_down(tmp_path):
    saved(tmp_path, {"agent": learner(started=True, worker=threading.Thread(), epsilon=0.5)})
    agent = learner(started=False, worker=None, epsilon=1.0)
    with pytest.warns(InexactWarning, match="'agent/started' stays False, since 'worker'"):
        resume(tmp_path, {"agent": agent})
    assert (agent.started, agent.epsilon) == (False, 0.5)


@pytest.mark.parametrize("changes", [False, True])
def test_a_change_deep_in_a_long_list_is_seen(tmp_path, changes):
    def script():
        agent = learner(demos=[(np.full(2, n), n) for n in range(2000)])
        return {"agent": agent}, lambda _: agent.demos[1500][0].__iadd__(changes), lambda: agent.demos[1500][0][0]

    assert_exact(tmp_path, script)


def test_what_an_object_sets_up_on_first_use_is_set_up_again(tmp_path):
    with open(tmp_path / "log", "w") as file, tempfile.TemporaryDirectory() as scratch:
        used = learner(log=Thing(keys=["a"], file=file), workers=[threading.Thread()], scratch=scratch, epsilon=0.5)
        saved(tmp_path / "run", {"agent": used})
    agent = learner(log=Thing(keys=None, file=None), workers=[], scratch=None, epsilon=1.0)
    with pytest.warns(InexactWarning, match="'agent/log/file'.*'agent/workers/0'.*'agent/scratch' stays None"):
        resume(tmp_path / "run", {"agent": agent})
    assert (agent.log.keys, agent.workers, agent.scratch, agent.epsilon) == (None, [], None, 0.5)


def lattice():
    nodes = [{}, {}]
    for _ in range(150):
        nodes.append({"next": nodes[-2:]})
    return nodes


@pytest.mark.parametrize(
    "make", [lambda: torch.empty(2, device="meta"), lambda: np.zeros(2, [("name", object)]), lattice]
)
def test_odd_parts_that_training_leaves_alone(tmp_path, make):
    assert_exact(tmp_path, lambda: ({"agent": learner(odd=make())}, int, int))


def test_a_finished_run_keeps_no_part_of_the_state_alive(tmp_path):
    def train_once():
        memory = []
        with rlstash.Run(tmp_path) as run:
            for _ in run.steps({"agent": learner(memory=memory)}, 2):
                memory.append(np.ones(1))
        return run, weakref.ref(memory[0])

    _run, first = train_once()
    gc.collect()
    assert first() is None


def test_a_part_that_does_not_fit_is_named_and_the_others_come_back(tmp_path):
    saved(tmp_path, {"agent": learner(net=nn.Linear(2, 2), epsilon=0.1)})
    agent = learner(net=nn.Linear(3, 3), epsilon=1.0)
    with pytest.warns(InexactWarning, match="'agent/net/weight'"):
        resume(tmp_path, {"agent": agent})
    assert agent.epsilon == 0.1


def test_a_state_that_is_resumed_again_in_one_process_still_knows_what_changed(tmp_path):
    agent = learner(epsilon=1.0)
    for stop in 2, 4:
        for step in rlstash.Run(tmp_path).steps({"agent": agent}, stop):
            if step == 0:
                agent.epsilon = 0.5
    assert resume(tmp_path, {"agent": learner(epsilon=1.0)})["agent"].epsilon == 0.5


def test_a_rewind_names_what_changed_only_after_that_checkpoint(tmp_path):
    state = {"agent": learner(epsilon=1.0)}
    with rlstash.Run(tmp_path) as run:
        for step in run.steps(state, 3, every=1):
            state["agent"].epsilon = 1.0 if step < 2 else 0.5
        run.rewind(0)
        with pytest.warns(InexactWarning, match="'agent/epsilon'"):
            run.resume(state)


class Walk(gym.Env):
    action_space = observation_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.x, self.fuel = 0, 9

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.x, self.fuel = self.x + 1, self.fuel - 1
        return 0, float(self.fuel), False, False, {}

    def get_state(self):
        return self.x

    def set_state(self, state):
        self.x = state


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_an_envs_get_state_here_and_in_a_worker(tmp_path, kind):
    def script():
        envs, rewards = kind([lambda: rlstash.gym.Resumable(Walk())]), []
        envs.reset(seed=0)
        return {"envs": envs, "rewards": rewards}, lambda _: rewards.append(envs.step([0])[1][0]), lambda: rewards

    assert_exact(tmp_path, script)


def test_a_module_and_an_optimizer_with_a_state_dict_of_their_own(tmp_path):
    class Net(nn.Linear):
        def state_dict(self, **options):
            return {"weight": self.weight}

        def load_state_dict(self, state):
            self.weight.data.copy_(state["weight"])

    class Decaying(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict()

    def script():
        torch.manual_seed(0)
        net = Net(1, 1)
        net.register_buffer("seen", torch.zeros(()))
        optim = Decaying([net.weight], 0.1)
        optim.calls = 0

        def step(_):
            optim.calls += 1
            net.seen = net.seen + optim.calls
            net.bias.data += net.seen

        return {"net": net, "optim": optim}, step, lambda: net.bias.item()

    assert_exact(tmp_path, script)

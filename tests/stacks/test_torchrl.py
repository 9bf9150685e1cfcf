"""TorchRL and tensordict, with no `register` and no warm-up call."""

import stacks.torchrl_extension  # noqa: F401 - it must come before TorchRL

# isort: split
import threading
import types

import numpy as np
import pytest
import tensordict
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import collectors, data, envs, modules, objectives, trainers

import rlstash
from killed_programs import fingerprint
from rlstash import tree
from rlstash.compare import differences
from rlstash.store import changes
from rlstash.tree import registry
from rlstash.tree.adapters.torch.modules import Module
from rlstash.tree.general import STATE_DICT

IMPORTS = ["stacks.torchrl_extension", "torch._dynamo", "torchrl.collectors", "torchrl.objectives", "gymnasium"]
IMPORTS += ["stable_baselines3"]  # which GymEnv imports if it can

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # TorchRL's own


@pytest.mark.parametrize("program", ["torchrl_ppo.py single", "torchrl_sac.py", "torchrl_dqn.py"])
def test_a_killed_training_matches_the_unbroken_one(launcher, tmp_path, program):
    launcher.assert_exact(tmp_path, *program.split(), kills=(4,))


def seed():
    torch.manual_seed(0)
    np.random.seed(0)


def summary(value):
    if isinstance(value, tuple | list):
        return [summary(each) for each in value]
    if tensordict.is_tensor_collection(value):
        entries = {key: summary(entry) for key, entry in value.items()}
        return type(value), value.batch_size, value.names, entries, tensordict.is_non_tensor(value) and value.tolist()
    return fingerprint(value) if torch.is_tensor(value) else value


def assert_goes_on(folder, build, turn, turns=3):
    """Save after some turns. A new state must then take the same turns as the old one. Return the new state."""
    seed()
    old = types.SimpleNamespace(**build())
    with rlstash.Run(folder) as run:
        run.resume(old)
        for _ in range(turns):
            turn(old)
        run.save(0, old)
    expected = [summary(turn(old)) for _ in range(3)]

    seed()
    new = types.SimpleNamespace(**build())
    with rlstash.Run(folder) as run:
        run.resume(new)
    assert [summary(turn(new)) for _ in range(3)] == expected
    return new


def save(folder, **state):
    with rlstash.Run(folder) as run:
        run.save(0, state)
    return rlstash.open(folder)


# tensordict


@tensordict.tensorclass
class Step:
    obs: torch.Tensor
    label: str


class Derived(tensordict.TensorClass):
    obs: torch.Tensor


CONTAINERS = {
    "nested": lambda n: TensorDict({"a": torch.rand(n, 2), ("b", "c"): torch.rand(n, 2, 3)}, [n, 2], names=["x", "y"]),
    "locked": lambda n: TensorDict({("a", "b"): torch.rand(n)}, [n]).lock_(),
    "consolidated": lambda n: TensorDict(a=torch.rand(n), b=torch.arange(n), batch_size=[n]).consolidate(),
    "non-tensor": lambda n: TensorDict(text=f"{n}", each=tensordict.NonTensorStack(*"abc"[:n]), batch_size=[n]),
    "lazy stack": lambda n: tensordict.lazy_stack([TensorDict(a=torch.rand(size + 1)) for size in range(n)]),
    "tensorclass": lambda n: Step(torch.rand(n), f"{n}", batch_size=[n]),
    "TensorClass": lambda n: Derived(torch.rand(n), batch_size=[n]),
}


@pytest.mark.parametrize("target", ["None", "alike", "other"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_comes_back_whole(tmp_path, name, target):
    make = CONTAINERS[name]
    old = make(3)
    own = {"None": None, "alike": make(3), "other": make(2)}[target]
    new = save(tmp_path, value=old).restore({"value": own})["value"]
    assert own is None or new is own
    assert new.is_locked == old.is_locked
    assert summary(new.clone().unbind(0)) == summary(old.unbind(0))
    assert new.names == old.names


def test_a_tensordict_may_be_the_whole_state_or_the_part(tmp_path):
    old = CONTAINERS["nested"](3)
    with rlstash.Run(tmp_path / "whole") as run:
        run.save(0, old)
    whole, part = CONTAINERS["nested"](2), CONTAINERS["nested"](2)
    rlstash.open(tmp_path / "whole").restore(whole)
    save(tmp_path / "part", value=old).restore(part, "value")
    assert summary(whole) == summary(part) == summary(old)


def test_a_state_dict_with_joined_keys_is_refused(tmp_path):
    checkpoint = save(tmp_path, value=CONTAINERS["nested"](3).state_dict())
    with pytest.raises(rlstash.StateMismatch, match="Save the TensorDict itself"):
        checkpoint.restore(CONTAINERS["nested"](3), "value")


def test_a_locked_container_forgets_what_it_had_cached(tmp_path):
    old, new = CONTAINERS["locked"](3), CONTAINERS["locked"](2)
    assert len(new.flatten_keys()["a.b"]) == 2
    save(tmp_path, value=old).restore({"value": new})
    assert torch.equal(new.flatten_keys()["a.b"], old["a", "b"])
    with pytest.raises(RuntimeError, match="lock"):
        new["a"].unlock_()


def test_load_shows_a_tensordict_as_a_dict(tmp_path):
    old = CONTAINERS["nested"](3)
    assert np.array_equal(save(tmp_path, value=old).load("value")["b"]["c"], old["b", "c"])


def test_a_constant_that_a_tensordict_began_with_is_not_overwritten(tmp_path):
    constants = []

    def build():
        constants.append(torch.zeros(2))
        return {"memory": TensorDict(hidden=constants[-1])}

    assert_goes_on(tmp_path, build, lambda state: state.memory.set("hidden", state.memory["hidden"] + 1))
    assert not constants[-1].any()


# Modules and losses


def gaussian_actor(spec):
    network = nn.Sequential(modules.MLP(3, 2, num_cells=[4]), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )


def plain_actor(spec):
    return modules.Actor(modules.MLP(3, 1, num_cells=[4]), spec=spec)


def q_function():
    return modules.ValueOperator(modules.MLP(4, 1, num_cells=[4]), in_keys=["observation", "action"])


def v_function():
    return modules.ValueOperator(modules.MLP(3, 1, num_cells=[4]))


def transitions(size=4):
    after = {"observation": torch.randn(size, 3), "reward": torch.randn(size, 1), "done": torch.rand(size, 1) < 0.2}
    after["terminated"] = after["done"]
    action = {"action": torch.rand(size, 1), "action_log_prob": -torch.rand(size)}
    return TensorDict({"observation": torch.randn(size, 3), **action, "next": after}, [size])


LOSSES = {
    "A2C": lambda spec: objectives.A2CLoss(gaussian_actor(spec), v_function()),
    "CQL": lambda spec: objectives.CQLLoss(gaussian_actor(spec), q_function()),
    "CrossQ": lambda spec: objectives.CrossQLoss(gaussian_actor(spec), q_function()),
    "DDPG": lambda spec: objectives.DDPGLoss(plain_actor(spec), q_function()),
    "IQL": lambda spec: objectives.IQLLoss(gaussian_actor(spec), q_function(), v_function()),
    "KL PPO": lambda spec: objectives.KLPENPPOLoss(gaussian_actor(spec), v_function()),
    "REDQ": lambda spec: objectives.REDQLoss(gaussian_actor(spec), q_function(), num_qvalue_nets=3),
    "SAC": lambda spec: objectives.SACLoss(gaussian_actor(spec), q_function()),
    "TD3": lambda spec: objectives.TD3Loss(plain_actor(spec), q_function(), action_spec=spec),
}


def learner(name):
    loss = LOSSES[name](data.Bounded(-1, 1, (1,)))
    has_targets = any(child.startswith("target_") for child, _ in loss.named_children())
    updater = objectives.SoftUpdate(loss, eps=0.5) if has_targets else None
    agent = nn.ModuleDict({"loss": loss})  # as a user's own module may hold it
    return {"agent": agent, "updater": updater, "optimizer": torch.optim.Adam(loss.parameters(), 0.1)}


def learn(state):
    batch = transitions().update({"loc": torch.zeros(4, 1), "scale": torch.ones(4, 1)})
    losses = state.agent["loss"](batch)
    total = sum(value for key, value in losses.items() if key.startswith("loss"))
    total.backward()
    state.optimizer.step()
    state.optimizer.zero_grad()
    if state.updater:
        state.updater.step()
    return total


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_goes_on(tmp_path, name):
    assert_goes_on(tmp_path, lambda: learner(name), learn)


def test_a_used_loss_goes_back_to_before_its_first_call(tmp_path):
    state = learner("SAC")
    checkpoint = save(tmp_path, **state)
    losses = []
    for _ in range(2):
        seed()
        losses.append(learn(types.SimpleNamespace(**state)))
        estimator = state["agent"]["loss"].value_estimator
        checkpoint.restore(state)
        assert state["agent"]["loss"].value_estimator is estimator
    assert torch.equal(*losses)


def test_a_loss_that_is_built_otherwise_is_refused(tmp_path):
    state = learner("SAC")
    learn(types.SimpleNamespace(**state))
    with pytest.raises(rlstash.StateMismatch, match="log_alpha"):
        save(tmp_path, agent=state["agent"]).restore({"agent": learner("TD3")["agent"]})


AGENTS = {"n_agents": 2, "centralized": False, "depth": 1}
NETWORKS = {
    "lazy": lambda: nn.Sequential(modules.ConvNet(num_cells=[2], kernel_sizes=2), modules.MLP(out_features=2, depth=1)),
    "agents": lambda: nn.Sequential(modules.MultiAgentMLP(3, 2, share_params=False, **AGENTS)),
    "lazy agents": lambda: modules.MultiAgentMLP(None, 2, share_params=False, **AGENTS),
    "lazy shared": lambda: modules.MultiAgentMLP(None, 2, share_params=True, **AGENTS),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_needs_no_first_call(tmp_path, name):
    def build():
        network = NETWORKS[name]()
        return {"network": network, "optimizer": torch.optim.Adam(network.parameters())}

    def turn(state):
        output = state.network(torch.rand(2, 1, 2, 3))
        output.sum().backward()
        state.optimizer.step()
        return output

    assert_goes_on(tmp_path, build, turn)


def test_a_loss_takes_a_lazy_critic_that_was_never_called(tmp_path):
    def build():
        critic = modules.ValueOperator(modules.MLP(out_features=1, depth=1))
        loss = objectives.ClipPPOLoss(gaussian_actor(data.Bounded(-1, 1, (1,))), critic)
        optimizer = torch.optim.Adam(loss.parameters())
        return {"agent": nn.ModuleDict({"loss": loss}), "updater": None, "optimizer": optimizer}

    def turn(state):
        state.agent["loss"].critic_network(transitions())  # as GAE does
        return learn(state)

    assert_goes_on(tmp_path, build, turn)


def test_load_weights_finds_the_actor_and_the_statistics(tmp_path):
    def build():
        env = pendulum(envs.VecNormV2(["observation"]), envs.ObservationNorm(torch.rand(3), 2.0, ["observation"]))
        return env, gaussian_actor(env.action_spec)

    (env, actor), (eval_env, eval_actor) = build(), build()
    env.rollout(5, actor)
    checkpoint = save(tmp_path, collector=collectors.Collector(env, actor, frames_per_batch=2))
    rlstash.load_weights(eval_actor, checkpoint)
    rlstash.load_weights(eval_env, checkpoint)
    assert summary(list(eval_actor.parameters())) == summary(list(actor.parameters()))
    assert torch.equal(eval_env.transform[0].loc["observation"], env.transform[0].loc["observation"])
    assert torch.equal(eval_env.transform[1].loc, env.transform[1].loc)


def test_load_weights_fills_a_loss_that_was_never_called(tmp_path):
    old, new = learner("SAC"), learner("SAC")
    learn(types.SimpleNamespace(**old))
    rlstash.load_weights(new["agent"], save(tmp_path, **old), part="agent")
    assert summary(list(new["agent"].parameters())) == summary(list(old["agent"].parameters()))


# Replay buffers


def rows(size=7):
    return transitions(size).set("episode", torch.randint(1000, ()).expand(size).clone())


def seeded_generator():
    return torch.Generator().manual_seed(1)


BUFFERS = {
    "list": lambda: {"storage": data.ListStorage(16)},
    "lazy stack": lambda: {"storage": data.LazyStackStorage(16)},
    "given tensors": lambda: {"storage": data.TensorStorage(rows(16).set("index", torch.arange(16)))},
    "memmap": lambda: {"storage": data.LazyMemmapStorage(16)},
    "compilable": lambda: {"storage": data.LazyTensorStorage(16, compilable=True), "compilable": True},
    "consolidated": lambda: {"storage": data.LazyTensorStorage(16, consolidated=True)},
    "without replacement": lambda: {"sampler": data.SamplerWithoutReplacement()},
    "slices": lambda: {"sampler": data.SliceSampler(num_slices=2, traj_key="episode", cache_values=True)},
    "slices, each once": lambda: {"sampler": data.SliceSamplerWithoutReplacement(num_slices=2, traj_key="episode")},
    "prioritized": lambda: {"sampler": data.PrioritizedSampler(16, 0.7, 0.5)},
    "prioritized slices": lambda: {"sampler": data.PrioritizedSliceSampler(16, 1, 1, num_slices=2, traj_key="episode")},
    "best rows": lambda: {"writer": data.TensorDictMaxValueWriter(rank_key="action_log_prob")},
    "own generator": lambda: {"generator": seeded_generator()},
    "n-step": lambda: {"transform": envs.transforms.MultiStepTransform(2, 0.9)},
    "delayed": lambda: {"delayed_init": True},
}


@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer_goes_on(tmp_path, name):
    def build():
        options = {"storage": data.LazyTensorStorage(16), "batch_size": 4} | BUFFERS[name]()
        return {"buffer": data.TensorDictReplayBuffer(**options)}

    def turn(state):
        state.buffer.extend(rows())
        sample = state.buffer.sample()
        state.buffer.update_tensordict_priority(sample.clone().set("td_error", torch.rand(len(sample))))
        return sample, len(state.buffer), state.buffer.write_count

    assert_goes_on(tmp_path, build, turn, turns=2)


ITEMS = {
    "tensor": lambda: torch.rand(3, 2, 1),
    "pytree": lambda: {"a": torch.rand(3, 2), "b": (torch.rand(3, 2),)},
    "tensorclass": lambda: Derived(torch.rand(3, 2), batch_size=[3, 2]),
    "tensordict": lambda: TensorDict({("a", "b"): torch.rand(3, 2, 4)}, [3, 2]),
}


@pytest.mark.parametrize("storage", [data.LazyTensorStorage, data.LazyMemmapStorage])
@pytest.mark.parametrize("name", ITEMS)
def test_a_storage_with_two_dimensions_goes_on(tmp_path, name, storage):
    def turn(state):
        state.buffer.extend(ITEMS[name]())
        return torch.utils._pytree.tree_leaves(state.buffer.sample(5))

    new = assert_goes_on(tmp_path, lambda: {"buffer": data.ReplayBuffer(storage=storage(20, ndim=2))}, turn)
    (leaf, *_) = torch.utils._pytree.tree_leaves(new.buffer.storage._storage)
    assert isinstance(leaf, tensordict.MemoryMappedTensor) == (storage is data.LazyMemmapStorage)


def test_batches_that_were_sampled_ahead_come_back(tmp_path):
    def build():
        buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(16), batch_size=4, prefetch=1, generator=seeded_generator()
        )
        buffer.extend(rows(16))
        return {"buffer": buffer}

    assert_goes_on(tmp_path, build, lambda state: state.buffer.sample())


def test_prefetch_from_the_global_generator_is_named_and_can_be_left_out(tmp_path):
    old, new = (data.ReplayBuffer(storage=data.LazyTensorStorage(16), batch_size=4, prefetch=n) for n in (2, None))
    old.extend(rows())
    old.sample()
    with pytest.warns(rlstash.InexactWarning, match="leave out prefetch"):
        checkpoint = save(tmp_path / "old", buffer=old)
    checkpoint.restore({"buffer": new})
    assert len(new.sample()) == 4
    save(tmp_path / "new", buffer=new)


def test_another_capacity_is_refused(tmp_path):
    old, new = (data.ReplayBuffer(storage=data.LazyTensorStorage(size)) for size in (16, 32))
    old.extend(rows())
    with pytest.raises(rlstash.StateMismatch, match="for 16 items, but the target's is for 32"):
        save(tmp_path, buffer=old).restore({"buffer": new})


def ring_of(buffer):
    (blob,) = [blob for blob in tree.capture(buffer).blobs if blob.path.endswith("/observation")]
    return blob.ring


def observations(size):
    return TensorDict(observation=torch.rand(size, 256), batch_size=[size])


@pytest.mark.parametrize("storage", [data.LazyTensorStorage, data.LazyMemmapStorage])
def test_a_tensor_storage_is_a_ring(storage):
    buffer = data.TensorDictReplayBuffer(storage=storage(16))
    for turn in range(1, 4):
        buffer.extend(observations(5))
        buffer.extend(observations(5))
        buffer.sample(2)
        assert ring_of(buffer) == (16, 10 * turn)
    buffer.add(observations(1)[0])
    assert ring_of(buffer) == (16, 31)


@pytest.mark.parametrize("storage", [data.LazyTensorStorage, data.LazyMemmapStorage])
def test_only_the_first_save_after_a_resume_looks_at_old_rows(tmp_path, monkeypatch, storage):
    hashed, digest = [], changes.xxh3_128_digest
    monkeypatch.setattr(changes, "xxh3_128_digest", lambda data: hashed.append(len(data)) or digest(data))
    for counts in [30_000], [100, 100]:
        with rlstash.Run(tmp_path) as run:
            state, start = run.resume({"buffer": data.ReplayBuffer(storage=storage(32_768))})
            if start:
                state["buffer"].storage[:]["observation"].numpy()[25_000] = 7  # torch does not see it
            for step, count in enumerate(counts, start):
                state["buffer"].extend(observations(count))
                hashed.clear()
                run.save(step, state)
    assert 0 < sum(hashed) < 8 << 20
    restored = rlstash.open(tmp_path).restore({"buffer": data.ReplayBuffer(storage=storage(32_768))})
    assert torch.equal(restored["buffer"][:]["observation"], state["buffer"][:]["observation"])


EDITS = {
    "item": lambda buffer: buffer.__setitem__(9000, observations(1)[0]),
    "view": lambda buffer: buffer[9000:9001]["observation"].mul_(2),
    "emptied": lambda buffer: (buffer.empty(), buffer.extend(observations(16_000))),
}


@pytest.mark.parametrize("edit", EDITS)
def test_old_rows_that_the_script_edits_are_saved(tmp_path, edit):
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(16_384))
    buffer.extend(observations(16_000))
    with rlstash.Run(tmp_path / "often") as often, rlstash.Run(tmp_path / "seldom") as seldom:
        seldom.save(0, {"buffer": buffer})
        often.save(0, {"buffer": buffer})
        EDITS[edit](buffer)
        buffer.extend(observations(10))
        often.save(1, {"buffer": buffer})
        seldom.save(1, {"buffer": buffer})
    for name in "often", "seldom":
        stored = rlstash.open(tmp_path / name).load("buffer/_storage/_storage/observation")
        assert np.array_equal(stored[: len(buffer)], buffer[:]["observation"])


def test_unused_rows_are_stored_as_zeros(tmp_path):
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(16))
    buffer.extend(torch.ones(4))
    buffer.storage._storage[4:] = 7  # as `torch.empty` may leave them
    assert save(tmp_path, buffer=buffer).load("buffer/_storage/_storage").tolist() == [1] * 4 + [0] * 12


# Environments and collectors


def pendulum(*transforms):
    env = envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.Compose(*transforms, envs.StepCounter(8)))
    env.set_seed(0)
    return env


def seeded(env):
    env.set_seed(0)
    return env


ENVS = {
    "VecNorm": lambda: pendulum(envs.VecNorm(["observation"])),
    "VecNormV2": lambda: pendulum(envs.VecNormV2(["observation", "reward"])),
    "CatFrames": lambda: pendulum(envs.CatFrames(3, dim=-1, in_keys=["observation"]), envs.RewardSum()),
    "TrajCounter": lambda: pendulum(envs.TrajCounter(), envs.FrameSkipTransform(2), envs.DoubleToFloat()),
    "in torch": lambda: seeded(envs.TransformedEnv(envs.PendulumEnv(), envs.StepCounter(8))),
    "masked": lambda: envs.TransformedEnv(envs.TicTacToeEnv(), envs.ActionMask(mask_key="mask")),
    "serial": lambda: envs.SerialEnv(2, lambda: pendulum(envs.VecNormV2(["observation"]))),
}


@pytest.mark.parametrize("name", ENVS)
def test_an_env_goes_on_in_mid_episode(tmp_path, name):
    def turn(state):
        start = state.env.reset() if state.last is None else state.last
        for _ in range(2):
            step, start = state.env.step_and_maybe_reset(start.update(state.env.full_action_spec.rand()))
        state.last = start
        return step

    assert_goes_on(tmp_path, lambda: {"env": ENVS[name](), "last": None}, turn)


def test_an_env_takes_a_bare_state_dict(tmp_path):
    old, new = (pendulum(envs.ObservationNorm(torch.rand(3), torch.rand(3), ["observation"])) for _ in range(2))
    save(tmp_path, env=old.state_dict()).restore({"env": new})
    assert summary(list(new.state_dict().values())) == summary(list(old.state_dict().values()))


def test_a_plain_restore_makes_what_a_fresh_env_lacks(tmp_path):
    old, new = ENVS["serial"](), ENVS["serial"]()
    old.rollout(3)
    save(tmp_path, env=old).restore({"env": new})
    assert summary(new.reset()) == summary(old.reset())


def recurrent(cls, env):
    memory = cls(input_size=3, hidden_size=3, in_key="observation", out_key="observation")
    env.append_transform(memory.make_tensordict_primer())
    return TensorDictSequential(memory, plain_actor(env.action_spec))


def exploring(cls, env):
    return TensorDictSequential(plain_actor(env.action_spec), cls(env.action_spec, annealing_num_steps=20))


POLICIES = {
    "random": lambda env: None,
    "LSTM": lambda env: recurrent(modules.LSTMModule, env),
    "GRU": lambda env: recurrent(modules.GRUModule, env),
    "OU": lambda env: exploring(modules.OrnsteinUhlenbeckProcessModule, env),
    "Gaussian": lambda env: exploring(modules.AdditiveGaussianModule, env),
    "noisy": lambda env: modules.Actor(modules.MLP(3, 1, num_cells=[4], layer_class=modules.NoisyLinear)),
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_collector_goes_on_in_mid_episode(tmp_path, name):
    def build():
        env = pendulum(envs.InitTracker())
        return {"collector": collectors.Collector(env, POLICIES[name](env), frames_per_batch=3)}

    def turn(state):
        if name in ("OU", "Gaussian"):
            state.collector.policy[1].step(3)
        return state.collector.next()

    assert_goes_on(tmp_path, build, turn)


def test_the_order_of_a_policys_keys_is_not_stored(tmp_path):
    """It is that of a set, so `rlstash check` would find that two runs differ."""
    env = pendulum()
    collector = collectors.Collector(env, gaussian_actor(env.action_spec), frames_per_batch=3)
    first = save(tmp_path / "first", collector=collector).load()
    collector._policy_output_keys.reverse()
    assert not list(differences(first, save(tmp_path / "second", collector=collector).load()))


def test_a_collector_that_fills_a_buffer_itself_is_the_loops_items():
    def train(run):
        seed()
        buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(10))
        collector = collectors.Collector(pendulum(), frames_per_batch=3, total_frames=9, replay_buffer=buffer)
        total = 0
        for _ in run.loop(collector, every=1):
            total += buffer.sample(2)["action"].sum().item()

    rlstash.check_resume(train)


def test_an_iterator_over_a_collector_can_be_skipped():
    def train(run, skip=("batches",)):
        seed()
        collector = collectors.Collector(pendulum(), frames_per_batch=3)
        batches = iter(collector)
        total = 0
        for _ in run.loop(range(3), every=1, skip=skip):
            total += next(batches)["action"].sum().item()

    rlstash.check_resume(train)
    with pytest.raises(rlstash.UnsupportedState, match=r"skip=\['batches'\]"):
        rlstash.check_resume(lambda run: train(run, skip=()))


def test_a_loop_over_a_serial_collector_that_has_no_name_gives_each_batch_once(tmp_path):
    def batches(folder, stop=None):
        seed()
        env = seeded(envs.SerialEnv(2, pendulum))
        seen = []
        with rlstash.Run(folder) as run:
            for i, batch in enumerate(
                run.loop(collectors.Collector(env, frames_per_batch=6, total_frames=24), every=1)
            ):
                if i == stop:
                    break
                seen.append((i, fingerprint(batch["observation"])))
        return seen

    unbroken = batches(tmp_path / "unbroken")
    assert len(unbroken) == 4
    assert batches(tmp_path / "broken", stop=2) == unbroken[:2]
    assert batches(tmp_path / "broken") == unbroken
    assert batches(tmp_path / "broken") == unbroken  # with no turn left


def train_for(folder, make_env, total_frames):
    seed()
    collector = collectors.Collector(seeded(make_env()), frames_per_batch=6, total_frames=total_frames)
    seen = []
    with rlstash.Run(folder) as run:
        for batch in run.loop(collector):
            seen.append(fingerprint(batch["observation"]))
    return seen


def test_a_finished_run_goes_on_with_more_frames(tmp_path):
    train_for(tmp_path / "extended", pendulum, 12)
    assert train_for(tmp_path / "extended", pendulum, 24) == train_for(tmp_path / "unbroken", pendulum, 24)


def test_a_finished_run_has_lost_the_episodes_of_its_serial_env(tmp_path):
    train_for(tmp_path, lambda: envs.SerialEnv(2, pendulum), 12)
    with pytest.warns(rlstash.InexactWarning, match="closed its SerialEnv"):
        assert len(train_for(tmp_path, lambda: envs.SerialEnv(2, pendulum), 24)) == 4


def test_a_collector_of_whole_trajectories_is_named(tmp_path):
    collector = collectors.Collector(pendulum(), frames_per_batch=5, trajs_per_batch=1)
    collector.next()
    with pytest.warns(rlstash.InexactWarning, match="'collector' is a Collector of whole trajectories"):
        save(tmp_path, collector=collector)


def test_a_collector_in_a_thread_is_named(tmp_path):
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(8))
    is_collecting, may_go_on = threading.Event(), threading.Event()
    collector = collectors.Collector(pendulum(), frames_per_batch=2, total_frames=2, replay_buffer=buffer)
    collector.pre_collect_hook = lambda: (is_collecting.set(), may_go_on.wait())
    collector.start()
    try:
        is_collecting.wait()
        with pytest.warns(rlstash.InexactWarning, match="'collector' is a Collector that runs in a thread"):
            save(tmp_path, collector=collector)
    finally:
        may_go_on.set()
        collector.async_shutdown()


@pytest.mark.parametrize("name", ["ParallelEnv", "MultiSyncCollector", "MultiAsyncCollector"])
def test_envs_in_other_processes_are_named_and_training_goes_on(launcher, tmp_path, name):
    arguments = "torchrl_workers.py", tmp_path, name
    first = launcher.run(*arguments, 3, warns="new episodes")
    assert first.code == 0, first.stderr
    assert f"is a {name}, whose environments live in other processes" in first.stderr
    second = launcher.run(*arguments, 5, warns="new episodes")
    assert second.code == 0, second.stderr
    assert list(second.lines) == ["step 3", "step 4", "end"]
    assert (second.lines["step 3"], second.lines["end"]) == ("3.0", "5.0")


def test_a_save_from_a_trainers_hook_is_named(tmp_path):
    env = pendulum()
    loss = objectives.DDPGLoss(plain_actor(env.action_spec), q_function())
    collector = collectors.Collector(env, frames_per_batch=2, total_frames=2)
    options = {"total_frames": 2, "frame_skip": 1, "optim_steps_per_batch": 1, "progress_bar": False}
    trainer = trainers.Trainer(
        collector=collector, loss_module=loss, optimizer=torch.optim.Adam(loss.parameters()), **options
    )
    with rlstash.Run(tmp_path) as run:
        run.resume({"loss": loss})
        trainer.register_op("post_steps", lambda: run.save(0, {"loss": loss}))
        with pytest.warns(rlstash.InexactWarning, match=r"inside Trainer.train\(\).*run.loop\(collector\)"):
            trainer.train()


def test_checkpoints_from_before_these_adapters_still_restore(tmp_path, monkeypatch):
    def build():
        buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(8))
        buffer.extend(torch.rand(5))
        actor = modules.Actor(nn.Linear(3, 1))
        loss = objectives.DDPGLoss(actor, modules.ValueOperator(nn.Bilinear(3, 1, 1), ["observation", "action"]))
        loss(transitions())
        return {"buffer": buffer, "entries": TensorDict(a=torch.rand(2)), "env": envs.PendulumEnv(), "loss": loss}

    def earlier_rule(cls, find=registry.adapters.find):
        if not cls.__module__.startswith(("torchrl", "tensordict")):
            return find(cls)
        return Module(cls) if issubclass(cls, nn.Module) else None

    old, new = build(), build()
    with monkeypatch.context() as patch:
        patch.setattr(registry.adapters, "find", earlier_rule)
        patch.setattr(registry, "_adapters", {})
        registry.handlers.clear()
        checkpoint = save(tmp_path, **old)
    registry.handlers.clear()
    assert "_prefetch_state" in checkpoint.load("buffer")
    checkpoint.restore(new)
    assert summary([new["buffer"][:], new["entries"]]) == summary([old["buffer"][:], old["entries"]])
    assert summary(list(new["loss"].parameters())) == summary(list(old["loss"].parameters()))
    assert torch.equal(new["env"].rng.get_state(), old["env"].rng.get_state())


def test_a_collector_that_was_stored_by_its_state_dict_is_named(tmp_path, monkeypatch):
    old, new = (collectors.Collector(env, plain_actor(None), frames_per_batch=3) for env in (pendulum(), pendulum()))
    next(iter(old))
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_adapters", {collectors.Collector: STATE_DICT})
        registry.handlers.clear()
        checkpoint = save(tmp_path, collector=old)
    registry.handlers.clear()
    with pytest.warns(rlstash.InexactWarning, match="begins new episodes: an older rlstash"):
        checkpoint.restore({"collector": new})
    assert new.state_dict()["frames"] == 3

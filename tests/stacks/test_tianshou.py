"""Tianshou's algorithms, collectors, buffers, vector envs and trainers."""

import multiprocessing

import gymnasium as gym
import numpy as np
import pytest
import torch
from tianshou import data, env
from tianshou.utils.lagged_network import LaggedNetworkCollection

import rlstash
from killed_programs import Launcher
from logged_runs import points_in, runs_in

PROGRAM = "tianshou_training.py"


@pytest.fixture(scope="module")
def launcher():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_DISABLE_JIT", "1")  # each start would compile for longer than it trains
        launcher = Launcher(["torch._dynamo", "tianshou.algorithm", "tianshou.trainer", "torch.utils.tensorboard"])
    with launcher:
        yield launcher


def curves(root):
    (folder,) = runs_in(root)
    return {tag: points for tag, points in points_in(folder).items() if "returns" in tag}


def transition(value, envs=None):
    row = data.Batch(obs=np.full(3, value), act=0, rew=1.0, terminated=False, truncated=False, info={"level": "easy"})
    return row if envs is None else data.Batch.stack([row] * envs)


def cart_pole():
    return gym.make("CartPole-v1")


@pytest.mark.parametrize(("algorithm", "envs"), [("dqn", "DummyVectorEnv"), ("drqn", "SubprocVectorEnv")])
def test_a_hand_written_loop_resumes_exactly(launcher, tmp_path, algorithm, envs):
    launcher.assert_exact(tmp_path, PROGRAM, algorithm, envs, "steps", kills=[5])


@pytest.mark.parametrize(("algorithm", "envs"), [("ppo", "ShmemVectorEnv"), ("sac", "DummyVectorEnv")])
def test_a_loop_of_a_trainers_epochs_resumes_exactly(launcher, tmp_path, algorithm, envs):
    launcher.assert_exact(tmp_path, PROGRAM, algorithm, envs, "trainer", kills=[5])
    unbroken = curves(tmp_path / "unbroken-logs")
    assert len(unbroken["test/returns_stat/mean"]) == 9
    assert curves(tmp_path / "killed-logs") == unbroken


def test_a_save_from_the_trainers_hook_says_that_it_cannot_go_on(launcher, tmp_path):
    outcome = launcher.run(PROGRAM, tmp_path / "run", "dqn", "DummyVectorEnv", "hook", warns="from inside")
    assert outcome.code == 0, outcome.stderr
    assert "for epoch in run.loop(range(epochs)): trainer.execute_epoch()" in outcome.stderr


def test_a_buffer_resumes_into_an_empty_one(tmp_path):
    saved, fresh = data.ReplayBuffer(4), data.ReplayBuffer(4)
    for value in range(6):
        saved.add(transition(value))
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": saved})
        run.resume({"buffer": fresh})
    fresh.add(transition(6))
    assert fresh.obs[:, 0].tolist() == [4, 5, 6, 3]
    assert fresh.sample_indices(8).tolist() == saved.sample_indices(8).tolist()


def test_a_plain_restore_fills_an_empty_buffer_too(tmp_path):
    saved, fresh = data.ReplayBuffer(4), data.ReplayBuffer(4)
    saved.add(transition(1))
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": saved})
    rlstash.open(tmp_path).restore({"buffer": fresh})
    assert fresh[0].info.level == "easy"


def test_a_save_with_no_resume_before_it_does_not_warn_of_the_librarys_own_records(tmp_path):
    networks = LaggedNetworkCollection()
    networks.add_lagged_network(torch.nn.Linear(1, 1))
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"networks": networks})


def test_sub_buffers_are_views_again_even_of_python_objects(tmp_path):
    saved, fresh = data.VectorReplayBuffer(8, 2), data.VectorReplayBuffer(8, 2)
    saved.add(transition(1, envs=2))
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": saved})
        run.resume({"buffer": fresh})
    fresh.add(transition(2, envs=2))
    assert fresh.buffers[1].obs[:, 0].tolist() == [1, 2, 0, 0]
    assert fresh.buffers[1].info.level.tolist() == ["easy", "easy", None, None]


def test_another_number_of_envs_is_refused(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"envs": env.DummyVectorEnv([cart_pole] * 2)})
        with pytest.raises(rlstash.StateMismatch, match="stored 2 envs, but the target has 1"):
            run.resume({"envs": env.DummyVectorEnv([cart_pole])})


def test_a_worker_names_what_it_cannot_save_and_lives_on(tmp_path):
    def with_an_iterator():
        one = cart_pole()
        one.levels = iter([1, 2])
        return one

    envs = env.SubprocVectorEnv([with_an_iterator])
    with rlstash.Run(tmp_path) as run, pytest.raises(rlstash.UnsupportedState, match=r"workers/0.*'env/levels'"):
        run.save(0, {"envs": envs})
    observations, _ = envs.reset()
    assert observations.shape == (1, 4)
    envs.close()


def test_workers_in_the_middle_of_a_step_are_refused(tmp_path):
    may_go_on = multiprocessing.Event()

    class Slow(gym.Wrapper):
        def step(self, action):
            may_go_on.wait()
            return super().step(action)

    envs = env.SubprocVectorEnv([cart_pole, cart_pole, lambda: Slow(cart_pole())], wait_num=2)
    envs.reset()
    envs.step(np.zeros(3, int))
    with rlstash.Run(tmp_path) as run, pytest.raises(rlstash.UnsupportedState, match="without wait_num and timeout"):
        run.save(0, {"envs": envs})
    may_go_on.set()
    envs.close()

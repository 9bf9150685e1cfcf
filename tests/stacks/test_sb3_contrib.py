"""sb3-contrib under `Resume`, and its policies through `load_policy` and `load_weights`."""

import csv
import sys

import numpy as np
import pytest
from sb3_contrib import ARS
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

import rlstash
from rlstash.sb3 import Resume, load_policy
from sb3_family_models import MODELS, assert_loads_from_everywhere, envs, observations, saved_every_way

IMPORTS = ["torch._dynamo", "sb3_contrib", "rlstash.sb3", "sb3_family_models"]
NAMES = [name for name in MODELS if name.startswith("contrib_")]


@pytest.mark.parametrize("name", NAMES)
def test_a_killed_run_goes_on_as_the_unbroken_one(launcher, tmp_path, name):
    launcher.assert_exact(tmp_path, "sb3_family.py", name, kills=[4])


@pytest.mark.parametrize("name", NAMES)
def test_its_policy_loads_from_a_run_a_zip_and_a_pool(name, tmp_path):
    assert_loads_from_everywhere(name, tmp_path)


def test_a_recurrent_model_in_a_loop_of_ones_own_resumes_in_silence(tmp_path):
    def train(folder, turns):
        model, total = MODELS["contrib_recurrent_ppo"]()
        for _ in rlstash.Run(folder).steps({"model": model}, turns, every=1):
            model.learn(total // 8, reset_num_timesteps=False)
        return model.policy.parameters_to_vector()

    train(tmp_path / "stopped", 1)
    np.testing.assert_array_equal(train(tmp_path / "stopped", 2), train(tmp_path / "unbroken", 2))


def test_a_loaded_policy_obeys_action_masks(tmp_path):
    model, total = MODELS["contrib_maskable_ppo"]()
    raw = observations(model)
    allowed = np.arange(len(raw)) % 3
    for source in saved_every_way(model, total // 4, tmp_path):
        actions, _ = load_policy(source).predict(raw, action_masks=np.eye(3, dtype=bool)[allowed])
        assert np.array_equal(actions, allowed)


def test_a_loaded_policy_carries_its_recurrent_state(tmp_path):
    model, total = MODELS["contrib_recurrent_ppo"]()

    def play(policy, frames, starts):
        state = None
        actions = []
        for index, frame in enumerate(frames):
            action, state = policy.predict(frame, state, np.array([index in starts]), deterministic=True)
            actions.append(action.item())
        return actions

    raw = observations(model)[:6]
    for source in saved_every_way(model, total // 4, tmp_path):
        expected = play(model, model.env.normalize_obs(raw), starts=[0, 3])
        assert play(load_policy(source), raw, starts=[0, 3]) == expected
        assert play(load_policy(source), raw, starts=[0]) != expected


def test_a_policy_whose_package_is_missing_says_what_to_install(tmp_path, monkeypatch):
    model, _ = MODELS["contrib_qrdqn"]()
    model.save(tmp_path / "model.zip")
    monkeypatch.setitem(sys.modules, "sb3_contrib.qrdqn.policies", None)
    with pytest.raises(rlstash.UnsupportedState, match="pip install --upgrade sb3-contrib"):
        load_policy(tmp_path / "model.zip")


class Shorten(BaseCallback):
    """After two rollouts it halves their length, which MaskablePPO's `learn` passes on by position."""

    def _on_rollout_end(self):
        if self.num_timesteps == 32:
            self.model.n_steps = 4

    def _on_rollout_start(self):
        buffer = self.model.rollout_buffer
        buffer.buffer_size = self.model.n_steps
        buffer.reset()

    def _on_step(self):
        return True


def test_the_first_rollout_after_a_resume_has_the_length_that_a_callback_gave(tmp_path):
    for total in 40, 48:
        model, _ = MODELS["contrib_maskable_ppo"]()
        model.learn(total, [Resume(tmp_path), Shorten()])
        assert model.num_timesteps == total


def test_ars_logs_each_update_once_though_a_finished_run_is_started_again(tmp_path):
    for total in 2 * 88, 2 * 88, 4 * 88:
        model, _ = MODELS["contrib_ars"]()
        model.set_logger(configure(str(tmp_path / "logs"), ["csv"]))
        model.learn(total, Resume(tmp_path / "run"))
        model.logger.close()
    with open(tmp_path / "logs" / "progress.csv") as file:
        assert [int(row["time/total_timesteps"]) for row in csv.DictReader(file)] == [88, 176, 264, 352]


def test_ars_that_starts_from_random_weights_resumes_in_silence_with_no_seed(tmp_path):
    def train():
        model = ARS("LinearPolicy", envs("Pendulum-v1"), n_delta=2, zero_policy=False)
        return model.learn(2 * 88, Resume(tmp_path, every=1)).weights.tolist()

    unbroken = train()
    with rlstash.Run(tmp_path) as run:
        run.rewind(88)
    assert train() == unbroken


def test_ars_with_workers_is_refused(tmp_path):
    model = ARS("LinearPolicy", envs("Pendulum-v1"))
    workers = AsyncEval([lambda: make_vec_env("Pendulum-v1")], model.policy, start_method="fork")
    with pytest.raises(rlstash.UnsupportedState, match="without async_eval"):
        model.learn(100, Resume(tmp_path), async_eval=workers)
    workers.close()

"""A model as a part of a state of one's own, with no `Resume`."""

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import rlstash


def make():
    return PPO("MlpPolicy", make_vec_env("CartPole-v1", 2), n_steps=16, batch_size=32, n_epochs=1, seed=0)


def test_a_rollout_buffer_that_an_update_has_flattened_is_not_taken_for_a_resized_one(tmp_path):
    model, other = make().learn(32), make()
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"model": model})
    rlstash.open(tmp_path).restore({"model": other})
    np.testing.assert_array_equal(other.rollout_buffer.returns, model.rollout_buffer.returns)

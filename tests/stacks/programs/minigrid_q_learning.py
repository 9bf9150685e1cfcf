"""Q-learning on three MiniGrid envs. Arguments: the run's folder, an id, "sync" or "async", a method or "bare"."""

import sys

import gymnasium as gym
import numpy as np
from minigrid import wrappers

import rlstash
from killed_programs import fingerprint

folder, name, vector, method = sys.argv[1:]


def make():
    env = gym.make(name, max_steps=25)
    if method != "bare":
        env = rlstash.gym.Resumable(env, method=method)
    return wrappers.ImgObsWrapper(wrappers.ActionBonus(wrappers.PositionBonus(env)))


envs = (
    gym.vector.SyncVectorEnv([make] * 3) if vector == "sync" else gym.vector.AsyncVectorEnv([make] * 3, context="fork")
)
envs.action_space.seed(0)
rng = np.random.default_rng(0)
obs, _ = envs.reset(seed=0)
values = {}

for update in rlstash.Run(folder).loop(range(9), every=1):
    for _ in range(15):
        rows = [values.setdefault(fingerprint(view), np.zeros(7)) for view in obs]
        actions = np.where(rng.random(3) < 0.7, envs.action_space.sample(), np.argmax(rows, axis=1))
        obs, rewards, terminated, _, _ = envs.step(actions)
        for row, action, view, reward, is_over in zip(rows, actions, obs, rewards, terminated, strict=True):
            future = 0.0 if is_over else np.max(values.get(fingerprint(view), 0.0))
            row[action] += 0.5 * (reward + 0.9 * future - row[action])
    print(f"step {update}:", fingerprint(obs, *values.values()))
print("end:", len(values))
envs.close()

"""Trains one of `sb3_family_models.MODELS` under `Resume`: sb3_family.py FOLDER NAME."""

import sys

from stable_baselines3.common.callbacks import BaseCallback

import rlstash
from killed_programs import fingerprint
from sb3_family_models import MODELS, weights_of

folder, name = sys.argv[1:]
model, total = MODELS[name]()


def summary():
    returns = [episode["r"] for episode in model.ep_info_buffer]
    return f"{model.num_timesteps} {fingerprint(*weights_of(model), returns)}"


class Report(BaseCallback):
    rollouts = 0

    def _on_rollout_end(self):
        print(f"step {self.rollouts}: {summary()}")
        self.rollouts += 1

    def _on_step(self):
        return True


model.learn(total, callback=[rlstash.sb3.Resume(folder, every=1), Report()])
print(f"end: {summary()}")

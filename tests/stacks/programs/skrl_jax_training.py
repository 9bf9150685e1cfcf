"""Trains skrl's PPO for JAX: FOLDER."""

import sys

import gymnasium as gym
import jax
from flax import linen as nn
from skrl.agents.jax.ppo import PPO
from skrl.envs.wrappers.jax import wrap_env
from skrl.memories.jax import RandomMemory
from skrl.models.jax import DeterministicMixin, GaussianMixin, Model
from skrl.resources.preprocessors.jax import RunningStandardScaler
from skrl.resources.schedulers.jax import KLAdaptiveLR
from skrl.trainers.jax import StepTrainer
from skrl.utils import set_seed

import rlstash
from killed_programs import fingerprint

folder = sys.argv[1]
set_seed(0)
env = wrap_env(gym.make("Pendulum-v1", max_episode_steps=7))
spaces = {"observation_space": env.observation_space, "action_space": env.action_space}


class Policy(GaussianMixin, Model):
    def __init__(self, **settings):
        Model.__init__(self, **settings)
        GaussianMixin.__init__(self)

    @nn.compact
    def __call__(self, inputs, role):
        return nn.Dense(1)(inputs["observations"]), {"log_std": self.param("log_std", nn.initializers.zeros, (1,))}


class Critic(DeterministicMixin, Model):
    def __init__(self, **settings):
        Model.__init__(self, **settings)
        DeterministicMixin.__init__(self)

    @nn.compact
    def __call__(self, inputs, role):
        return nn.Dense(1)(inputs["observations"]), {}


models = {"policy": Policy(**spaces), "value": Critic(**spaces)}
for role, model in models.items():
    model.init_state_dict(role=role)
cfg = {
    "rollouts": 4,
    "learning_epochs": 1,
    "mini_batches": 1,
    "learning_rate_scheduler": KLAdaptiveLR,
    "observation_preprocessor": RunningStandardScaler,
    "observation_preprocessor_kwargs": {"size": env.observation_space},
    "experiment": {"directory": f"{folder}-logs", "write_interval": 3, "checkpoint_interval": 8},
}
agent = PPO(models=models, memory=RandomMemory(memory_size=4), cfg=cfg, **spaces)
trainer = StepTrainer(env=env, agents=agent, cfg={"timesteps": 20, "headless": True, "disable_progressbar": True})
for timestep in rlstash.Run(folder).loop(range(20), every=5):
    observations, *_ = trainer.train()
    print(f"step {timestep}:", fingerprint(observations, *jax.tree.leaves(models["policy"].state_dict.params)))
print("end:", fingerprint(*jax.tree.leaves(agent.checkpoint_best_modules["modules"]["policy"])))

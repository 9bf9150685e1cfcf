"""Trains one of skrl's agents: FOLDER AGENT FORM."""

import sys

import gymnasium as gym
import torch
from skrl.agents.torch import dqn, ppo, sac
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.models.torch import DeterministicMixin, GaussianMixin, Model
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.resources.schedulers.torch import KLAdaptiveLR
from skrl.trainers.torch import SequentialTrainer, StepTrainer
from skrl.utils import set_seed
from torch import nn

import rlstash
from killed_programs import fingerprint

folder, name, form = sys.argv[1:]
TIMESTEPS = 40
set_seed(0)
if name == "ppo":
    env = wrap_env(gym.make_vec("Pendulum-v1", 2, vectorization_mode="sync", max_episode_steps=7))
else:
    env = wrap_env(gym.make("CartPole-v1" if name == "dqn" else "Pendulum-v1", max_episode_steps=7))
env.action_space.seed(0)


class Policy(GaussianMixin, Model):
    def __init__(self, **spaces):
        Model.__init__(self, **spaces)
        GaussianMixin.__init__(self)
        self.net = nn.Linear(self.num_observations, self.num_actions)
        self.log_std = nn.Parameter(torch.zeros(self.num_actions))

    def compute(self, inputs, role):
        return self.net(inputs["observations"]), {"log_std": self.log_std}


class Critic(DeterministicMixin, Model):
    def __init__(self, outputs=1, **spaces):
        Model.__init__(self, **spaces)
        DeterministicMixin.__init__(self)
        self.net = nn.Linear(4 if name == "sac" else self.num_observations, outputs)

    def compute(self, inputs, role):
        parts = [inputs["observations"], inputs["taken_actions"]] if name == "sac" else [inputs["observations"]]
        return self.net(torch.cat(parts, dim=1)), {}


def make_agent():
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space, "device": "cpu"}
    cfg = {
        "observation_preprocessor": RunningStandardScaler,
        "observation_preprocessor_kwargs": {"size": env.observation_space, "device": "cpu"},
        "learning_rate_scheduler": torch.optim.lr_scheduler.ExponentialLR,
        "learning_rate_scheduler_kwargs": {"gamma": 0.9},
        "experiment": {"directory": f"{folder}-logs", "write_interval": 3, "checkpoint_interval": 8},
    }
    memory = RandomMemory(memory_size=6 if name == "ppo" else 16, num_envs=env.num_envs, device="cpu")
    if name == "ppo":
        cfg |= {"rollouts": 6, "learning_epochs": 2, "mini_batches": 2, "learning_rate_scheduler": KLAdaptiveLR}
        cfg |= {"learning_rate_scheduler_kwargs": {"kl_threshold": 0.01}}
        cfg |= {"value_preprocessor": RunningStandardScaler, "value_preprocessor_kwargs": {"size": 1, "device": "cpu"}}
        models = {"policy": Policy(**spaces), "value": Critic(**spaces)}
        return ppo.PPO(models=models, memory=memory, cfg=cfg, **spaces)
    cfg |= {"batch_size": 4, "random_timesteps": 4, "learning_starts": 12}
    if name == "sac":
        models = {role: Critic(**spaces) for role in ("critic_1", "critic_2", "target_critic_1", "target_critic_2")}
        return sac.SAC(models={"policy": Policy(**spaces), **models}, memory=memory, cfg=cfg, **spaces)
    cfg |= {"exploration_scheduler": lambda timestep, timesteps: 1 - timestep / timesteps}
    models = {role: Critic(2, **spaces) for role in ("q_network", "target_q_network")}
    return dqn.DQN(models=models, memory=memory, cfg=cfg, **spaces)


def weights():
    return [weight for model in agent.models.values() for weight in model.parameters()]


agent = make_agent()
run = rlstash.Run(folder)
trainer_cfg = {"timesteps": TIMESTEPS, "headless": True, "disable_progressbar": True}

if form == "by hand":
    agent.init()
    agent.enable_training_mode(True)
    observations, _ = env.reset()
    for timestep in run.loop(range(TIMESTEPS), every=5):
        clock = {"timestep": timestep, "timesteps": TIMESTEPS}
        agent.pre_interaction(**clock)
        with torch.no_grad():
            actions, _ = agent.act(observations, None, **clock)
            following, rewards, terminated, truncated, infos = env.step(actions)
            agent.record_transition(
                observations=observations,
                states=None,
                actions=actions,
                rewards=rewards,
                next_observations=following,
                next_states=None,
                terminated=terminated,
                truncated=truncated,
                infos=infos,
                **clock,
            )
        agent.post_interaction(**clock)
        is_over = env.num_envs == 1 and (terminated | truncated).any()
        observations = env.reset()[0] if is_over else following
        print(f"step {timestep}:", fingerprint(observations, *weights()))
elif form == "StepTrainer":
    trainer = StepTrainer(env=env, agents=agent, cfg=trainer_cfg)
    for timestep in run.steps(trainer, TIMESTEPS, every=5):
        observations, *_ = trainer.train()
        print(f"step {timestep}:", fingerprint(observations, *weights()))
elif form == "restore":
    trainer = StepTrainer(env=env, agents=agent, cfg=trainer_cfg)
    for _ in range(20):
        trainer.train()
    with run:
        run.save(0, trainer)
    print("step 0:", fingerprint(*weights()))
    agent = make_agent()
    rlstash.open(folder).restore(StepTrainer(env=env, agents=agent, cfg=trainer_cfg))
    print("step 1:", fingerprint(*weights()))
elif form == "hook":
    post_interaction = agent.post_interaction

    def and_save(timestep, timesteps):
        post_interaction(timestep=timestep, timesteps=timesteps)
        run.save(timestep, agent)

    agent.post_interaction = and_save
    trainer = SequentialTrainer(env=env, agents=agent, cfg=trainer_cfg)
    run.resume(agent)
    trainer.train()
else:
    trainer = SequentialTrainer(env=env, agents=agent, cfg=trainer_cfg | {"timesteps": 14})
    for stage in run.loop(range(8), every=2):
        trainer.train()
        print(f"step {stage}:", fingerprint(*weights()))
print("end:", fingerprint(*weights(), agent.checkpoint_best_modules["reward"]))

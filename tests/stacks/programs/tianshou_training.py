"""Trains with Tianshou: FOLDER ALGORITHM ENVS FORM."""

import sys
import time

import gymnasium as gym
import numpy as np
import torch
from tianshou import data, env
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils import TensorboardLogger
from tianshou.utils.net import continuous, discrete
from tianshou.utils.net.common import Net, Recurrent
from tianshou.utils.torch_utils import policy_within_training_step
from torch.utils.tensorboard import SummaryWriter

import rlstash
from killed_programs import fingerprint

folder, name, vector_env, form = sys.argv[1:]
EPOCHS = 8
np.random.seed(0)
torch.manual_seed(0)


class Windy(gym.ObservationWrapper):
    """It draws from the global generator of whichever process it is in."""

    def observation(self, observation):
        return observation + np.float32(np.random.normal(0, 0.01))


def make_env():
    np.random.seed(1)
    return Windy(gym.make("Pendulum-v1" if name == "sac" else "CartPole-v1", max_episode_steps=13))


def adam():
    return AdamOptimizerFactory(lr=0.01).with_lr_scheduler_factory(LRSchedulerFactoryLinear(10 * EPOCHS, 20, 10))


def make_algorithm(space):
    if name == "sac":
        body = Net(state_shape=3, hidden_sizes=[8])
        actor = continuous.ContinuousActorProbabilistic(preprocess_net=body, action_shape=1, unbounded=True)
        body = Net(state_shape=3, action_shape=1, hidden_sizes=[8], concat=True)
        return SAC(
            policy=SACPolicy(actor=actor, action_space=space),
            policy_optim=adam(),
            critic=continuous.ContinuousCritic(preprocess_net=body),
            critic_optim=adam(),
            alpha=AutoAlpha(-1.0, 0.0, AdamOptimizerFactory(lr=0.01)),
        )
    if name == "ppo":
        body = Net(state_shape=4, hidden_sizes=[8])
        policy = DiscreteActorPolicy(
            actor=discrete.DiscreteActor(preprocess_net=body, action_shape=2), action_space=space
        )
        return PPO(
            policy=policy, critic=discrete.DiscreteCritic(preprocess_net=body), optim=adam(), return_scaling=True
        )
    if name == "drqn":
        model = Recurrent(layer_num=1, state_shape=4, action_shape=2, hidden_layer_size=8)
    else:
        model = Net(state_shape=4, action_shape=2, hidden_sizes=[8])
    policy = DiscreteQLearningPolicy(model=model, action_space=space, eps_training=0.3)
    return DQN(policy=policy, optim=adam(), n_step_return_horizon=2, target_update_freq=3)


def make_buffer():
    if name == "dqn":
        return data.PrioritizedVectorReplayBuffer(50, 2, alpha=0.6, beta=0.4)
    return data.VectorReplayBuffer(50, 2, stack_num=3 if name == "drqn" else 1)


def make_trainer(**settings):
    settings |= {
        "training_collector": collector,
        "test_collector": data.Collector(algorithm, test_envs),
        "logger": TensorboardLogger(
            SummaryWriter(f"{folder}-logs/{time.time_ns()}"), training_interval=30, save_interval=1
        ),
        "epoch_num_steps": 20,
        "collection_step_num_env_steps": 10,
        "batch_size": 5,
        "show_progress": False,
    }
    if name == "ppo":
        return algorithm.create_trainer(OnPolicyTrainerParams(**settings))
    return algorithm.create_trainer(OffPolicyTrainerParams(**settings, update_step_num_gradient_steps_per_sample=0.2))


envs = env.VectorEnvNormObs(getattr(env, vector_env)([make_env, make_env]))
test_envs = env.VectorEnvNormObs(env.DummyVectorEnv([make_env]), update_obs_rms=False)
test_envs.set_obs_rms(envs.get_obs_rms())
envs.seed(0)
test_envs.seed(0)
algorithm = make_algorithm(envs.action_space[0])
buffer = make_buffer()
collector = data.Collector(algorithm, envs, buffer, exploration_noise=True)
run = rlstash.Run(folder)

if form == "trainer":
    trainer = make_trainer()
    trainer.reset()
    for epoch in run.loop(range(EPOCHS), every=2):
        stats = trainer.execute_epoch()
        scores = stats.test_collect_stat.returns, stats.info_stat.best_reward, stats.info_stat.train_step
        print(f"step {epoch}:", fingerprint(*scores, buffer.obs, *algorithm.parameters()))
elif form == "hook":
    state, _ = run.resume({"algorithm": algorithm, "buffer": buffer})
    make_trainer(max_epochs=1, save_checkpoint_fn=lambda epoch, *_: run.save(epoch, state)).run()
else:
    collector.reset()
    for step in run.steps({"algorithm": algorithm, "collector": collector}, EPOCHS, every=2):
        with policy_within_training_step(algorithm.policy):
            collector.collect(n_step=6, random=True)
            returns = collector.collect(n_step=10).returns
            if name == "ppo":
                algorithm.update(buffer=buffer, batch_size=8, repeat=2)
                collector.reset_buffer(keep_statistics=True)
            else:
                algorithm.update(buffer=buffer, sample_size=8)
        print(f"step {step}:", fingerprint(returns, buffer.obs, buffer.buffers[1].obs, *algorithm.parameters()))
print("end:", fingerprint(envs.get_obs_rms().mean, *algorithm.parameters()))

"""Small SB3 trainings, and a server that runs each in a process of its own, forked before anything has run."""

import hashlib
import inspect
import json
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import callbacks, env_util, noise, vec_env
from stable_baselines3.common.envs import BitFlippingEnv, SimpleMultiObsEnv

import rlstash
from rlstash.gym import Resumable
from rlstash.sb3 import Resume

gym.register_envs(ale_py)
HAS_N_STEP_RETURNS = "n_steps" in inspect.signature(SAC).parameters


def newest(name):
    versions = [spec.version for spec in gym.registry.values() if spec.name == name and spec.namespace is None]
    return f"{name}-v{max(versions)}"


def small(**options):
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 1} | options  # anew each time: SB3 writes into the kwargs


def off_policy(**options):
    return small(learning_starts=20, batch_size=8, buffer_size=64) | options


def envs(name, count=2, subproc=False, **options):
    workers = {"vec_env_cls": vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if subproc else {}
    return env_util.make_vec_env(name, count, seed=1, **workers, **options)


def small_ppo(env=None, **options):
    return PPO("MlpPolicy", env or envs("CartPole-v1"), **small(n_steps=8, batch_size=16) | options)


class Anneal(callbacks.BaseCallback):
    """It sets itself up when training starts, draws random numbers and changes the model."""

    def _on_training_start(self):
        self.rng, self.rollouts = np.random.default_rng(0), 0
        self.model.ent_coef = 0.1

    def _on_rollout_start(self):
        self.rollouts += 1
        self.model.ent_coef *= self.rng.uniform(0.5, 1) ** self.rollouts

    def _on_step(self):
        return True


class Gusts(gym.ObservationWrapper):
    """It draws from NumPy's global generator, which in a worker is that worker's own."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed, options=options)

    def observation(self, observation):
        return observation + np.float32(np.random.normal(scale=0.01))


def ppo(folder):
    def stack(env):
        return vec_env.VecFrameStack(vec_env.VecNormalize(env), 2)

    env = stack(envs("CartPole-v1", monitor_dir=folder / "monitor"))
    model = small_ppo(env, n_epochs=2, learning_rate=lambda left: 1e-2 * left, clip_range=lambda left: 0.3 * left)
    patience = callbacks.StopTrainingOnNoModelImprovement(100)
    judge = callbacks.EvalCallback(
        stack(envs("CartPole-v1", 1)), None, patience, 1, eval_freq=21, deterministic=False, verbose=0
    )
    return model, [judge, Anneal()], 240


def a2c(folder):
    env = vec_env.VecNormalize(envs(SimpleMultiObsEnv, env_kwargs={"channel_last": True}), norm_obs_keys=["vec"])
    kwargs = {"net_arch": [8], "features_extractor_kwargs": {"cnn_output_dim": 8}}
    return A2C("MultiInputPolicy", env, policy_kwargs=kwargs, seed=1), [], 100


def dqn(folder):
    env = vec_env.VecMonitor(vec_env.DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2))
    memory = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    return DQN("MlpPolicy", env, target_update_interval=14, exploration_fraction=0.9, **memory, **off_policy()), [], 240


def sac(folder):
    env = vec_env.VecNormalize(envs("Pendulum-v1", subproc=True, wrapper_class=Gusts))
    n_step = {"n_steps": 3} if HAS_N_STEP_RETURNS else {}
    return SAC("MlpPolicy", env, use_sde=True, train_freq=2, **n_step, **off_policy()), [], 120


def td3(folder):
    ou = noise.OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
    env = envs("Pendulum-v1", env_kwargs={"max_episode_steps": 13})
    return TD3("MlpPolicy", env, action_noise=ou, **off_policy()), [], 120


def her(folder):
    buffer = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    env = BitFlippingEnv(4, max_steps=5)
    return DQN("MultiInputPolicy", env, train_freq=(1, "episode"), **buffer, **off_policy()), [], 160


def atari(folder):
    env = env_util.make_atari_env(lambda: Resumable(gym.make("ALE/Breakout-v5", frameskip=1)), 1, seed=1)
    options = off_policy() | {"policy_kwargs": {"net_arch": [], "features_extractor_kwargs": {"features_dim": 8}}}
    return DQN("CnnPolicy", vec_env.VecFrameStack(env, 4), train_freq=8, **options), [], 120


def mujoco(folder):
    return small_ppo(vec_env.VecNormalize(envs(newest("Ant"))), use_sde=True, n_epochs=2), [], 160


def box2d_workers(folder):
    env = envs(lambda: Resumable(gym.make(newest("LunarLander"))), subproc=True)
    return small_ppo(env, n_steps=24, n_epochs=1), [], 480


SETUPS = {each.__name__: each for each in (ppo, a2c, dqn, sac, td3, her, atari, mujoco, box2d_workers)}


def digest(model):
    arrays = [tensor.numpy() for tensor in model.policy.state_dict().values()]
    arrays += rlstash.tree.arrays(model._last_obs).values()
    episodes = [(float(each["r"]), int(each["l"])) for each in model.ep_info_buffer]
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays) + repr(episodes).encode()).hexdigest()


class Strike(callbacks.BaseCallback):
    """Signals the process, or its whole group, at a share of the training."""

    def __init__(self, run, share, name, group):
        super().__init__()
        self.run, self.share, self.name, self.group = run, share, name, group

    def _on_step(self):
        global first_step
        first_step = first_step or self.num_timesteps
        if self.share and self.num_timesteps >= self.share * self.locals["total_timesteps"] and not struck:
            struck.append(True)
            self.run.flush()
            (os.killpg if self.group else os.kill)(os.getpid(), getattr(signal, self.name))
        return True


first_step, struck = None, []


def train(setup, folder, resume=True, share=None, signal="SIGKILL", group=False):
    folder = Path(folder)
    model, others, total = SETUPS[setup](folder)
    if resume:
        run = rlstash.Run(folder / "run")
        others = [*others[:1], Resume(run, every=total // 7), *others[1:], Strike(run, share, signal, group)]
    model.learn(total, callback=others)
    return {"digest": digest(model), "first": first_step, "end": model.num_timesteps}


def serve():
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # the first one imports much of torch
    warnings.filterwarnings("error", category=rlstash.StashWarning)
    for line in sys.stdin:
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            os.setpgrp()
            os.dup2(2, 1)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                answer = train(**json.loads(line))
            except BaseException:
                answer = {"error": traceback.format_exc()}
            os.write(writing, json.dumps(answer).encode())
            os._exit(0)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.killpg(pid, signal.SIGKILL)  # its workers
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.close(writing)
        with open(reading) as pipe:
            print(json.dumps({"code": code} | json.loads(pipe.read() or "{}")), flush=True)

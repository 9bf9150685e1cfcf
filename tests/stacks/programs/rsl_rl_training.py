"""Trains with one of rsl_rl's runners: FOLDER KIND FORM."""

import sys
import time

import torch
from rsl_rl import runners
from rsl_rl.env import VecEnv
from tensordict import TensorDict

import rlstash
from killed_programs import fingerprint

folder, kind, form = sys.argv[1:]
torch.manual_seed(0)


class Points(VecEnv):
    """Points that should move to the origin."""

    def __init__(self):
        self.num_envs = 4
        self.num_actions = 2
        self.max_episode_length = 7
        self.episode_length_buf = torch.arange(4)
        self.device = "cpu"
        self.cfg = {}
        self.position = torch.randn(4, 2)

    def get_observations(self):
        return TensorDict({"policy": self.position.clone()}, batch_size=[4])

    def step(self, actions):
        self.position = self.position + 0.1 * actions
        self.episode_length_buf += 1
        rewards = -self.position.norm(dim=1)
        dones = self.episode_length_buf >= self.max_episode_length
        extras = {"time_outs": dones, "final_obs": self.get_observations(), "log": {"distance": -rewards.mean()}}
        self.position[dones] = torch.randn(int(dones.sum()), 2)
        self.episode_length_buf[dones] = 0
        return self.get_observations(), rewards, dones, extras


model = {"class_name": "MLPModel", "hidden_dims": [8], "obs_normalization": True}
if kind == "recurrent":
    model |= {"class_name": "RNNModel", "rnn_hidden_dim": 8}
config = {
    "num_steps_per_env": 5,
    "save_interval": 100,
    "obs_groups": {"actor": ["policy"], "critic": ["policy"], "rnd_state": ["policy"]},
    "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": dict(model),
    "algorithm": {"class_name": "PPO", "num_learning_epochs": 2, "num_mini_batches": 2},
}
if kind == "curious":
    sizes = {"num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
    config["algorithm"]["rnd_cfg"] = sizes | {"weight": 1.0, "state_normalization": True, "reward_normalization": True}
    Points.unwrapped = property(lambda env: env)
    Points.step_dt = 0.1
if kind == "sac":
    config["actor"]["distribution_cfg"] = {"class_name": "SquashedGaussianDistribution"}
    config["critic"]["class_name"] = "QMLPModel"
    config["algorithm"] = {"class_name": "SAC", "num_updates": 1, "batch_size": 8, "num_warmup_transitions": 12}
    config["algorithm"] |= {"replay_buffer_capacity": 60, "exploration_type": "held"}

runner_class = runners.OffPolicyRunner if kind == "sac" else runners.OnPolicyRunner
runner = runner_class(Points(), config, log_dir=f"{folder}-logs/{time.time_ns()}")
run = rlstash.Run(folder)


def report(iteration):
    weights = runner.alg.get_policy().state_dict().values()
    print(f"step {iteration}:", fingerprint(runner.current_learning_iteration, runner.env.position, *weights))


def after_update(runner, iteration, *_):
    report(iteration)
    if iteration % 2:
        run.save(iteration, runner)


if form == "callback":
    runner.iteration_callbacks.append(after_update)
    runner, start = run.resume(runner)
    runner.learn(8 - start, init_at_random_ep_len=start == 0)
else:
    for iteration in run.loop(range(8), every=2) if form == "loop" else run.steps(runner, 8, every=2):
        runner.learn(1, init_at_random_ep_len=iteration == 0)
        report(iteration)
print("end:", fingerprint(runner.logger.length_buffer))

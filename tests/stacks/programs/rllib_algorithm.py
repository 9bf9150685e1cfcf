"""RLlib's quick start, in a loop that saves. The second argument names the setup, and a third the runner to show."""

import sys

import numpy as np
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

import rlstash
from killed_programs import fingerprint

setup = sys.argv[2]
config = DQNConfig() if setup == "dqn" else PPOConfig()
config.environment("CartPole-v1").debugging(seed=1)
config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[8]))
config.training(train_batch_size_per_learner=32, lr=[[0, 0.01], [500, 0.001]])
config.env_runners(num_env_runners=int(setup == "remote"))
if setup == "dqn":
    config.training(num_steps_sampled_before_learning_starts=24, target_network_update_freq=20)
    config.replay_buffer_config["capacity"] = 64
    config.env_runners(rollout_fragment_length=8)
    config.reporting(min_sample_timesteps_per_iteration=16, min_time_s_per_iteration=0)
else:
    config.training(minibatch_size=16, num_epochs=2)
    config.env_runners(
        env_to_module_connector=lambda env, spaces, device: MeanStdFilter(multi_agent=setup == "two agents")
    )
if setup == "two agents":
    config.environment(MultiAgentCartPole, env_config={"num_agents": 2})
    config.multi_agent(policies=["p0", "p1"], policy_mapping_fn=lambda agent, episode: f"p{agent}")

algo = config.build_algo()
if setup == "dqn":
    algo.local_replay_buffer.rng = np.random.default_rng(1)  # the config's seed does not reach it


def arrays(value):
    if isinstance(value, dict):
        return [array for key in sorted(value, key=str) for array in arrays(value[key])]
    return [value] if isinstance(value, np.ndarray) else []


def summary():
    """The learner's weights and optimizers, the weights and filters of a runner, and the counters."""
    learner = algo.learner_group.get_state(components=["learner/rl_module", "learner/optimizer"])
    runners = algo.env_runner_group.foreach_env_runner(lambda runner: runner.get_state())
    runner = runners[-1] if "remote runner" in sys.argv else runners[0]
    counters = algo.iteration, runner["num_env_steps_sampled_lifetime"]
    return fingerprint(*arrays(learner)), fingerprint(*arrays(runner)), counters


for step in rlstash.Run(sys.argv[1]).loop(range(5), every=2):
    print(f"step {step}:", *summary())
    algo.train()
print("end:", *summary())
algo.stop()

"""Two of OpenSpiel's agents play each other, one move in each step: FOLDER AGENT GAME."""

import importlib
import sys

import numpy as np
import open_spiel.python.games.tic_tac_toe  # noqa: F401 - it registers the game
from open_spiel.python import rl_environment, rl_tools
from open_spiel.python.algorithms import mcts, mcts_agent, tabular_qlearner

import rlstash
from killed_programs import fingerprint

folder, name, game = sys.argv[1:]
np.random.seed(0)
if name.startswith("pytorch"):
    importlib.import_module("torch").manual_seed(0)
env = rl_environment.Environment(game, include_full_state=name == "MCTS")
env.seed(0)
(inputs,) = env.observation_spec()["info_state"]
actions = env.action_spec()["num_actions"]


def make_agent(player):
    if name == "Q-learner":
        return tabular_qlearner.QLearner(player, actions, epsilon_schedule=rl_tools.LinearSchedule(0.9, 0.1, 30))
    if name == "MCTS":
        rng = np.random.RandomState(player)
        bot = mcts.MCTSBot(env.game, 2, 4, mcts.RandomRolloutEvaluator(1, rng), random_state=rng)
        return mcts_agent.MCTSAgent(player, actions, bot)
    module = importlib.import_module(f"open_spiel.python.{name}")
    if name.endswith("policy_gradient"):
        small = {"batch_size": 2} if name.startswith("pytorch") else {}
        return module.PolicyGradient(player, inputs, actions, "rpg", None, [8], num_critic_before_pi=2, **small)
    small = {"batch_size": 2, "min_buffer_size_to_learn": 2, "learn_every": 4, "optimizer_str": "adam"}
    small |= {"replay_buffer_capacity": 8, "update_target_network_every": 4, "epsilon_decay_duration": 20}
    if name.endswith("dqn"):
        return module.DQN(player, inputs, actions, [8], **small)
    return module.NFSP(player, inputs, actions, [8], 4, 0.6, **small)


agents = [make_agent(0), make_agent(1)]
time_step = env.reset()
for step in rlstash.Run(folder).loop(range(60), every=7):
    if time_step.last():
        for agent in agents:
            agent.step(time_step)
        time_step = env.reset()
    output = agents[time_step.current_player()].step(time_step)
    time_step = env.step([output.action])
    print(f"step {step}:", env.get_state.history(), fingerprint(output.probs, time_step.observations["info_state"]))
print("end:", env.get_state.history())

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("pettingzoo")

from pettingzoo import ParallelEnv
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.go import go
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import parallel_to_aec

import rlstash
from rlstash.gym import Resumable


class Race(ParallelEnv):
    """Written as PettingZoo's tutorial does it, with spaces in a method's cache."""

    def __init__(self):
        self.possible_agents, self.metadata, self.render_mode = ["a", "b"], {"name": "race"}, None

    @functools.cache  # noqa: B019
    def action_space(self, agent):
        return gym.spaces.Discrete(3)

    def observation_space(self, agent):
        return gym.spaces.Box(0, 99, (2,), float)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.places = self.possible_agents[:], self.rng.random(2)
        return {agent: self.places.copy() for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.places += self.rng.random(2) * [actions[agent] for agent in self.agents]
        over = bool(self.places.max() > 8)
        result = [{agent: copy.copy(x) for agent in self.agents} for x in (self.places, 1.0, over, False, {})]
        self.agents = [] if over else self.agents
        return tuple(result)


def start(env, seed):
    env.reset(seed=seed)
    for index, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(seed + index)


def step(env):
    if not env.agents:
        env.reset()
    if isinstance(env, ParallelEnv):
        return copy.deepcopy(env.step({agent: env.action_space(agent).sample() for agent in env.agents}))
    obs, _, terminated, truncated, _ = seen = copy.deepcopy(env.last())
    mask = obs["action_mask"] if isinstance(obs, dict) else None
    env.step(None if terminated or truncated else env.action_space(env.agent_selection).sample(mask))
    return seen


@pytest.mark.parametrize(
    "make",
    [
        tictactoe.env,
        connect_four.env,
        rps.env,
        rps.parallel_env,
        lambda: go.env(board_size=5),
        Race,
        lambda: parallel_to_aec(Race()),
        lambda: Resumable(tictactoe.env()),
    ],
)
def test_the_next_200_steps_are_the_same(make, tmp_path):
    env, trace, points = make(), [], [0, 3]
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"env": env})
        start(env, 0)
        while len(points) == 2 or len(trace) < points[-1] + 200:
            if len(points) == 2 and not env.agents:
                points += [len(trace), len(trace) + 2]
            if trace and len(trace) in points:
                run.save(len(trace), {"env": env})
            trace.append(step(env))
    for point in points:
        other = make()
        if point == points[-1]:
            start(other, 9)
        rlstash.open(tmp_path, point).restore({"env": other})
        if not point:
            start(other, 0)
        np.testing.assert_equal([step(other) for _ in range(200)], trace[point : point + 200])

"""DDP with Gymnasium envs on each rank goes from 1 rank to 2, to 3, and back to 1."""

import copy

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist

import rlstash
from jobs import torch_job
from regrouped_jobs import named, told_by

TURNS = 4  # of each job


class Agent:
    def __init__(self, rank, num_envs):
        torch.manual_seed(rank)
        layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=100)
        self.envs = gym.vector.SyncVectorEnv([make_env] * num_envs)
        self.obs, _ = self.envs.reset(seed=100 * rank)
        self.replay = []
        self.updates = 0

    def train(self):
        logits = self.model(torch.as_tensor(self.obs, dtype=torch.float32))
        actions = torch.distributions.Categorical(logits=logits).sample().numpy()
        self.obs = self.envs.step(actions)[0]
        self.replay.append((self.obs[0], actions[0]))
        loss = logits.square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step(loss.item())
        self.updates += 1

    def summary(self):
        return copy.deepcopy(
            {
                "weights": [each.detach().numpy() for each in self.model.parameters()],
                "moments": [each["exp_avg"].numpy() for each in self.optimizer.state.values()],
                "counts": (self.updates, self.scheduler.last_epoch, int(self.model.module[1].num_batches_tracked)),
                "own": (self.obs, self.envs.envs[0].unwrapped.state, self.replay, torch.get_rng_state().numpy()),
                "seen": self.envs.envs[0].obs_rms.count,
            }
        )


def make_env():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))


def script(location, rank, num_envs, stop):
    agent = Agent(rank, num_envs)
    summaries = [agent.summary()]
    for _ in rlstash.Run(location, ranks=True).loop(range(stop), skip=["summaries"]):
        summaries.append(agent.summary())
        agent.train()
    return [*summaries[:2], agent.summary()]


def work(rank, folder, stop):
    fixed = told_by(lambda: script(f"{folder}/fixed", rank, 2, stop))
    divided = told_by(lambda: script(f"{folder}/divided", rank, 6 // dist.get_world_size(), stop))
    _, by_default = told_by(lambda: rlstash.Run(f"{folder}/rank{rank}").save(stop, {}) if stop == 2 * TURNS else None)
    return fixed, divided, by_default


def test_from_1_to_2_to_3_to_1(tmp_path):
    earlier = torch_job(work, 1, tmp_path, TURNS)
    for number, size in enumerate([2, 3, 1], 2):
        results = torch_job(work, size, tmp_path, number * TURNS)
        for rank, (fixed, divided, by_default) in enumerate(results):
            for kind, ((fresh, resumed, last), (message,)) in enumerate([fixed, divided]):
                saved = earlier[rank if rank < len(earlier) else 0][kind][0][2]
                for name in "weights", "moments", "counts":
                    np.testing.assert_equal(resumed[name], saved[name])
                    np.testing.assert_equal(last[name], results[0][kind][0][2][name])
                if kind == 0:
                    np.testing.assert_equal(resumed["own"], (saved if rank < len(earlier) else fresh)["own"])
                    sentence = "dropped" if size == 1 else "afresh"
                    assert named(message, sentence) >= {"agent/envs", "agent/obs", "agent/replay"}
                else:
                    np.testing.assert_equal(resumed["own"][:2], fresh["own"][:2])
                    assert named(message, "have shapes") == {"agent/envs", "agent/obs"}
            assert len(by_default) == (size == 2)
        if size == 2:  # the one normalizer that there was
            assert results[1][0][0][1]["seen"] == earlier[0][0][0][2]["seen"]
        if size == 3:
            assert named(results[0][0][1][0], "got a copy") == {"agent/model", "agent/scheduler"}
        earlier = results

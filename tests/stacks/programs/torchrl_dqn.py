"""DQN with prioritized replay, in a function, with a collector that the loop asks for each batch."""

import sys

import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs import CatFrames, Compose, GymEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

import rlstash
from killed_programs import fingerprint


def make_env():
    env = TransformedEnv(GymEnv("CartPole-v1"), Compose(CatFrames(2, dim=-1, in_keys=["observation"]), StepCounter()))
    env.set_seed(0)
    return env


def main():
    torch.manual_seed(0)
    np.random.seed(0)  # which the prioritized sampler draws from
    env, eval_env = make_env(), make_env()
    actor = QValueActor(MLP(8, 2, num_cells=[8]), in_keys=["observation"], spec=env.action_spec)
    exploration = EGreedyModule(env.action_spec, annealing_num_steps=60)
    collector = Collector(env, TensorDictSequential(actor, exploration), frames_per_batch=8)
    buffer = TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=LazyTensorStorage(30), batch_size=8)
    loss = DQNLoss(actor, action_space=env.action_spec, delay_value=True)
    updater = HardUpdate(loss, value_network_update_interval=3)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)

    for step in rlstash.Run(sys.argv[1]).loop(range(8), every=1):
        buffer.extend(collector.next())
        sample = buffer.sample()
        loss(sample)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
        exploration.step(8)
        buffer.update_tensordict_priority(sample)
        buffer.sampler.beta += 0.05
        seen = eval_env.rollout(3, actor)["observation"] if step % 4 == 3 else 0
        print(f"step {step}:", fingerprint(sample["priority_weight"], seen, *loss.state_dict().values()))
    print("end:", fingerprint(buffer[:]["observation"], exploration.eps))


main()

"""Prioritised fictitious self-play on PettingZoo's tic-tac-toe. Kill it at any instant, and run it again.

    python examples/selfplay_pfsp.py --out runs/selfplay

A REINFORCE learner plays frozen copies of itself, and most often those that it fails to beat. The run holds the
learner; the pool holds the copies and the results, and is not rolled back when the run resumes.
"""

import argparse
import copy
from dataclasses import dataclass, fields
from types import SimpleNamespace

import numpy as np
import torch
from pettingzoo.classic.tictactoe.tictactoe import raw_env
from torch import nn

import rlstash


@dataclass
class Args:
    out: str = "runs/selfplay"
    """a folder, or a bucket's URL, for the learner's run and the pool"""
    updates: int = 1000
    """gradient steps"""
    episodes: int = 16
    """episodes per gradient step"""
    freeze_every: int = 50
    """gradient steps between new members, and between checkpoints"""
    learning_rate: float = 1e-2
    """Adam's step size"""
    entropy: float = 0.05
    """the weight of the entropy bonus"""
    seed: int = 1
    """the seed of all generators"""


def log_chances(model: nn.Module, boards: np.ndarray, masks: np.ndarray) -> torch.Tensor:
    logits = model(torch.as_tensor(boards, dtype=torch.float32).flatten(-3))
    return logits.masked_fill(torch.as_tensor(masks) == 0, -1e9).log_softmax(-1)


@torch.no_grad()
def episode(env, learner: nn.Module, opponent: nn.Module, seat: int) -> tuple[list, float]:
    """Return the learner's moves and its payoff."""
    env.reset()
    me, moves = env.possible_agents[seat], []
    while not any(env.terminations.values()):
        agent = env.agent_selection
        seen = env.observe(agent)
        chances = log_chances(learner if agent == me else opponent, seen["observation"], seen["action_mask"]).exp()
        action = torch.multinomial(chances, 1).item()
        if agent == me:
            moves.append((seen["observation"], seen["action_mask"], action))
        env.step(action)
    return moves, float(env.rewards[me])


def main(args: Args) -> None:
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    env = raw_env()
    model = nn.Sequential(nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 9))
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)

    with (
        rlstash.Pool(f"{args.out}/pool") as pool,
        rlstash.Run(f"{args.out}/learner", keep=rlstash.Keep(last=2), config=args) as run,
    ):
        slot = pool.slot(copy.deepcopy(model))
        state = SimpleNamespace(model=model, optimizer=optimizer, pool=pool)
        for update in run.steps(state, args.updates, every=args.freeze_every):
            if update % args.freeze_every == 0:
                # After a kill this step may come again, with a learner that has played other games: keep the first.
                parent = f"update-{update - args.freeze_every}"
                pool.add(model, name=f"update-{update}", parent=parent if parent in pool else None, if_exists="keep")
                print(f"update={update} members={len(pool.members())}", flush=True)

            batch = []
            for index in range(args.episodes):
                opponent = pool.sample("pfsp", against="learner", window=200)
                moves, payoff = episode(env, model, slot.load(opponent), seat=index % 2)
                pool.record(("learner", opponent), (payoff, -payoff), symmetric=True)
                run.record({"payoff": payoff})
                batch += [(*move, payoff) for move in moves]

            boards, masks, actions, payoffs = map(np.array, zip(*batch, strict=True))
            logs = log_chances(model, boards, masks)
            advantages = torch.as_tensor(payoffs - payoffs.mean(), dtype=torch.float32)
            gain = logs[np.arange(len(actions)), actions] * advantages - args.entropy * (logs.exp() * logs).sum(-1)
            optimizer.zero_grad()
            (-gain.mean()).backward()
            optimizer.step()

        # "learner" has changed all along, so a fair ranking needs games between the frozen members.
        pool.add(model, name=f"update-{args.updates}", if_exists="keep")
        other = pool.slot(copy.deepcopy(model))

        def play(members, games):
            first, second = slot.load(members[0]), other.load(members[1])
            mean = np.mean([episode(env, first, second, seat=index % 2)[1] for index in range(games)])
            return mean, -mean

        pool.fill(play, games=20, symmetric=True)
        for name, rating in pool.ratings().items():
            print(f"{name:>12} {rating:6.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in fields(Args):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    main(Args(**vars(parser.parse_args())))

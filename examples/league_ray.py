"""A league for Colonel Blotto on a Ray cluster, with everything that lasts in a bucket.

Each generation trains challengers in parallel against the league's Nash mixture, adds them to the pool, and plays the
new match-ups. Lose a node, or kill this script and start it again: the work goes on from what was saved.

    python examples/league_ray.py --location s3://bucket/league
"""

import argparse
import itertools
import os
import zlib
from dataclasses import dataclass, fields
from functools import partial
from types import SimpleNamespace

import numpy as np

import rlstash
import rlstash.ray


@dataclass
class Args:
    location: str = "runs/league"  # a bucket's URL, or a folder that every node has
    generations: int = 12
    challengers: int = 2  # trained at once in each generation
    updates: int = 200  # policy-gradient steps of one challenger
    save_every: int = 100
    batch_size: int = 256
    learning_rate: float = 2.0
    games: int = 2_000  # for each cell of the payoff table
    seed: int = 1


# Each player splits 6 soldiers over 3 fields. Whoever has more soldiers on more fields wins.
PLANS = np.array([plan for plan in itertools.product(range(7), repeat=3) if sum(plan) == 6])
OUTCOME = np.sign(np.sign(PLANS[:, None] - PLANS[None]).sum(-1))


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def strategy(member):
    """A worker fetches each member once, and then has it in its cache."""
    return softmax(rlstash.open(member).load()["logits"])


def blend(pool, mixture):
    return sum(share * strategy(pool[name]) for name, share in mixture.items() if share)


def generator(args: Args, *names):
    """Seeded by the task, so that a task which runs again gives the same result."""
    return np.random.default_rng([args.seed, *(zlib.crc32(name.encode()) for name in names)])


def train(args: Args, pool, mixture, name):
    """Runs on a worker. If Ray has to start it again on another node, it resumes."""
    opponent, rng = blend(pool, mixture), generator(args, name)
    state = SimpleNamespace(policy={"logits": rng.normal(size=len(PLANS))}, rng=rng)
    with rlstash.Run(f"{args.location}/challengers/{name}", keep=rlstash.Keep(last=1), global_rng=False) as run:
        for _ in run.steps(state, args.updates, every=args.save_every):
            mine = state.rng.choice(len(PLANS), args.batch_size, p=softmax(state.policy["logits"]))
            rewards = OUTCOME[mine, state.rng.choice(len(PLANS), args.batch_size, p=opponent)]
            gradient = np.bincount(mine, rewards - rewards.mean(), len(PLANS)) / args.batch_size
            state.policy["logits"] += args.learning_rate * gradient
        return rlstash.open(run)  # a small handle: the weights stay in the bucket


def play(args: Args, members, games):
    """Runs on a worker."""
    rng = generator(args, *(member.name for member in members))
    first, second = (rng.choice(len(PLANS), games, p=strategy(member)) for member in members)
    mean = OUTCOME[first, second].mean()
    return mean, -mean


def main(args: Args):
    if "://" not in args.location:
        args.location = os.path.abspath(args.location)  # workers have another working folder
    league = rlstash.Run(f"{args.location}/league", keep=rlstash.Keep(last=1), config=args)
    with rlstash.Pool(f"{args.location}/pool") as pool, rlstash.ray.Executor() as executor:
        pool.add({"logits": np.zeros(len(PLANS))}, name="uniform")
        state = SimpleNamespace(mixture={"uniform": 1.0})
        for generation in league.steps(state, args.generations, every=1):
            names = [f"gen{generation}-{index}" for index in range(args.challengers)]
            trained = executor.map(partial(train, args, pool, state.mixture), names)
            for name, checkpoint in zip(names, trained, strict=True):
                pool.add(checkpoint, part="policy", name=name)
            pool.fill(partial(play, args), games=args.games, symmetric=True, executor=executor)
            state.mixture = pool.nash()[0]
            exploitability = (OUTCOME @ blend(pool, state.mixture)).max()  # what the best reply wins per game
            print(f"generation {generation} exploitability {exploitability:.3f}", flush=True)
        for name, share in state.mixture.items():
            if share > 0.01:
                print(f"{name} {share:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in fields(Args):
        parser.add_argument("--" + field.name.replace("_", "-"), type=field.type, default=field.default)
    main(Args(**vars(parser.parse_args())))

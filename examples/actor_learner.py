"""A learner, two actors and an evaluator, as separate processes. The run is how the policy reaches the others.

The learner improves a linear CartPole policy by the cross-entropy method. Actors try variations of its newest
checkpoint and report through a queue. The evaluator scores every checkpoint, and so decides which one stays.
"""

import argparse
import multiprocessing
import queue
from dataclasses import dataclass, fields

import gymnasium as gym
import numpy as np

import rlstash


@dataclass
class Args:
    location: str = "runs/actor-learner"
    generations: int = 15
    population: int = 40  # episodes in a generation
    elite: int = 8  # the best of them, which make the next policy
    actors: int = 2
    eval_episodes: int = 5


def play(env, weights, seed):
    obs, _ = env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(int(obs @ weights > 0))
        total, done = total + reward, terminated or truncated
    return total


def actor(args: Args, results, seed: int):
    env, rng, learner = gym.make("CartPole-v1"), np.random.default_rng(seed), multiprocessing.parent_process()
    results.cancel_join_thread()
    follower, policy = rlstash.follow(args.location), None
    while learner.is_alive():
        if checkpoint := follower.poll():  # the newest, held until we take another
            policy = checkpoint.load("policy")
        mean, spread = (policy["mean"], policy["spread"]) if policy else (np.zeros(4), np.ones(4))
        weights = rng.normal(mean, spread)
        try:
            results.put((play(env, weights, int(rng.integers(2**31))), weights), timeout=1)
        except queue.Full:
            continue


def evaluator(args: Args):
    env = gym.make("CartPole-v1")

    def score(checkpoint):
        weights = checkpoint.load("policy/mean")
        value = np.mean([play(env, weights, seed) for seed in range(args.eval_episodes)])
        print(f"evaluated {checkpoint.step} return {value:.0f}", flush=True)
        return {"eval": value}

    rlstash.evaluate(args.location, score, timeout=60)  # returns once the run is finished and scored


def main(args: Args):
    # `unscored` keeps checkpoints for an evaluator that is slow to start. After that, its backlog is held for it.
    run = rlstash.Run(args.location, keep=rlstash.Keep(best=1, by="eval", unscored=args.generations), config=args)
    state = {"policy": {"mean": np.zeros(4), "spread": np.ones(4)}}
    steps = run.steps(state, args.generations, every=1)

    context = multiprocessing.get_context("spawn")
    results = context.Queue(args.actors)
    scorer = context.Process(target=evaluator, args=(args,))
    actors = [context.Process(target=actor, args=(args, results, seed), daemon=True) for seed in range(args.actors)]
    for process in (scorer, *actors):
        process.start()

    for _ in steps:
        episodes = sorted((results.get() for _ in range(args.population)), key=lambda episode: episode[0])
        elite = np.array([weights for _, weights in episodes[-args.elite :]])
        state["policy"] = {"mean": elite.mean(0), "spread": elite.std(0) + 0.05}
        run.record({"return": np.mean([total for total, _ in episodes])})

    scorer.join()
    best = rlstash.open(run, "best")
    print(f"best {best.step} return {best.metrics['eval']:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Args):
        parser.add_argument("--" + field.name.replace("_", "-"), type=field.type, default=field.default)
    main(Args(**vars(parser.parse_args())))

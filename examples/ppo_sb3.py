"""Stable-Baselines3's PPO. Kill it at any instant and run it again: it ends with the same weights.

    python examples/ppo_sb3.py --out runs/ppo

The run keeps its two newest checkpoints and its best one, which plays a few episodes at the end.
"""

import argparse
import hashlib
from dataclasses import dataclass, fields

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import rlstash


@dataclass
class Args:
    out: str = "runs/ppo"
    """a folder, or a bucket's URL, for the run"""
    env_id: str = "CartPole-v1"
    """a Gymnasium environment"""
    total_timesteps: int = 50_000
    """timesteps over all envs; a larger number takes a finished run further"""
    every: int = 5_000
    """timesteps between checkpoints"""
    num_envs: int = 4
    """envs that step side by side"""
    num_steps: int = 128
    """steps of each env per rollout"""
    learning_rate: float = 1e-3
    """Adam's first step size, which falls to zero"""
    seed: int = 1
    """the seed of all generators"""


def main(args: Args) -> None:
    env = VecNormalize(make_vec_env(args.env_id, args.num_envs, seed=args.seed))
    model = PPO("MlpPolicy", env, lambda left: args.learning_rate * max(left, 0), args.num_steps, seed=args.seed)

    with rlstash.Run(args.out, keep=rlstash.Keep(last=2, best=1, by="return"), config=args) as run:
        model.learn(args.total_timesteps, callback=rlstash.sb3.Resume(run, every=args.every))

    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.policy.state_dict().values())
    print(f"step {model.num_timesteps}, digest {hashlib.sha256(weights).hexdigest()[:16]}")

    # The policy carries its own checkpoint's normaliser, so it plays on a bare env.
    best = rlstash.open(args.out, "best")
    mean, _ = evaluate_policy(rlstash.sb3.load_policy(best), make_vec_env(args.env_id, seed=args.seed), 5)
    print(f"best step {best.step}, return {mean:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in fields(Args):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    main(Args(**vars(parser.parse_args())))

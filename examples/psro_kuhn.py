"""PSRO on Kuhn poker, with OpenSpiel's exact best responses. Kill it at any instant, and run it again.

    python examples/psro_kuhn.py --pool pools/kuhn

The pool is the whole state of the algorithm. Each step has a fixed name, so one that was done is not done again.
"""

import argparse
from dataclasses import dataclass, fields

import pyspiel
from open_spiel.python import policy
from open_spiel.python.algorithms import best_response, expected_game_score, exploitability, policy_aggregator

import rlstash


@dataclass
class Args:
    pool: str = "pools/kuhn"
    """a folder, or a bucket's URL"""
    iterations: int = 30
    """the most best responses per player"""
    tolerance: float = 1e-3
    """stop once the Nash mixture's exploitability is below this"""


GAME = pyspiel.load_game("kuhn_poker")


def to_table(source: policy.Policy, player: int) -> dict[str, list[float]]:
    """Return a player's probabilities of each action, by information state."""
    tabular = policy.tabular_policy_from_callable(GAME, source.action_probabilities, [player])
    return {state: tabular.policy_for_key(state).tolist() for state in tabular.states_per_player[player]}


def to_policy(member) -> policy.TabularPolicy:
    tabular = policy.TabularPolicy(GAME)
    for state, probabilities in rlstash.open(member).load().items():
        tabular.policy_for_key(state)[:] = probabilities
    return tabular


def play(members, games):
    """The game is small enough for exact values, so one 'game' settles a cell."""
    return expected_game_score.policy_value(GAME.new_initial_state(), [to_policy(member) for member in members])


def mix(pool: rlstash.Pool) -> policy.Policy:
    """Return the single policy that plays as the pool's Nash mixture does."""
    mixtures = pool.nash()
    policies = [[to_policy(pool[name]) for name in mixture] for mixture in mixtures]
    weights = [list(mixture.values()) for mixture in mixtures]
    return policy_aggregator.PolicyAggregator(GAME).aggregate([0, 1], policies, weights)


def main(args: Args) -> None:
    with rlstash.Pool(args.pool) as pool:
        for player in (0, 1):
            pool.add(to_table(policy.UniformRandomPolicy(GAME), player), name=f"p{player}-0", player=player)

        while True:
            pool.fill(play, games=1)
            mixture = mix(pool)
            gap = exploitability.exploitability(GAME, mixture)
            iteration = len(pool.members(player=1))  # player 1 is added last, so a half-done iteration is finished
            print(f"iteration={iteration - 1} exploitability={gap:.6f}", flush=True)
            if gap < args.tolerance or iteration > args.iterations:
                break
            for player in (0, 1):
                response = best_response.BestResponsePolicy(GAME, player, mixture)
                pool.add(
                    to_table(response, player),
                    name=f"p{player}-{iteration}",
                    player=player,
                    parent=f"p{player}-{iteration - 1}",
                    meta={"exploitability": gap},
                    if_exists="keep",
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in fields(Args):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    main(Args(**vars(parser.parse_args())))

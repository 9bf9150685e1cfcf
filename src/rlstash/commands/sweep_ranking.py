"""Which metric the runs of a sweep are ranked by, and the best of each."""

import re
from collections import Counter

from rlstash.commands.sweep_runs import Best, Ranking, RunSummary

# For runs whose Keep names no metric. A return comes first, and "reward_loss" is a loss.
_LOWER_IS_BETTER = re.compile(r"(?<![a-z])(loss|error|regret|exploitability)(?![a-z])", re.IGNORECASE)
_HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(returns?|rewards?|rew|score|success|win|accuracy|elo)(?![a-z])", re.I)
_A_SPREAD = re.compile(r"(?<![a-z])(std|var|min|max|len|length)(?![a-z])", re.IGNORECASE)


def usual_rankings(runs: list[RunSummary]) -> list[Ranking]:
    """Return the metrics to rank by: those that the runs' Keep rules name, then those whose names say which way."""
    named = Counter(run.ranking for run in runs if run.ranking)
    names = [name for name in metric_names(runs) if not _A_SPREAD.search(name)]
    lower = [name for name in names if _LOWER_IS_BETTER.search(name)]
    higher = [name for name in names if _HIGHER_IS_BETTER.search(name) and name not in lower]
    higher.sort(key=lambda name: "eval" not in name.lower())
    guessed = [Ranking(name, "max") for name in higher] + [Ranking(name, "min") for name in lower]
    return [ranking for ranking, _ in named.most_common()] + guessed


def metric_names(runs: list[RunSummary]) -> list[str]:
    """Return them with those that most runs have first."""
    counts: Counter[str] = Counter()
    for run in runs:
        counts.update(list(dict.fromkeys(name for metrics in run.curves.values() for name in metrics)))
    return [name for name, _ in counts.most_common()]


def best_of(run: RunSummary, rankings: list[Ranking]) -> Best | None:
    """Rank by the first that the run has a number for. A tie goes to a kept checkpoint, and then to the earlier."""
    kept = set(run.steps)
    for ranking in rankings:
        if curve := run.curve(ranking.metric):
            value = max(curve.values()) if ranking.mode == "max" else min(curve.values())
            steps = [step for step in curve if curve[step] == value]
            step = next((step for step in steps if step in kept), steps[0])
            return Best(ranking, value, step, step in kept)
    return None

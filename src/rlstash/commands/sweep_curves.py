"""One metric over the seeds of a setting: its mean and spread at each step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstash.commands.sweep_runs import RunSummary

LARGEST = 1e150  # the square of more overflows
_MOST_STEPS = 200


class MeanCurve(NamedTuple):
    steps: NDArray[np.float64]
    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]  # the standard deviation of the sample; 0 where there is one seed
    is_of_all: NDArray[np.bool_]  # where every seed that has the metric reaches


def mean_curve(runs: list[RunSummary], metric: str) -> MeanCurve | None:
    """Seeds may save at different steps, so each is interpolated between its own, and never beyond them."""
    curves = [{step: value for step, value in run.curve(metric).items() if abs(value) < LARGEST} for run in runs]
    curves = [curve for curve in curves if curve]
    if not curves:
        return None
    steps = np.array(sorted(set().union(*curves)), float)
    if len(steps) > _MOST_STEPS:
        ends = [end for curve in curves for end in (min(curve), max(curve))]
        steps = np.union1d(steps[np.linspace(0, len(steps) - 1, _MOST_STEPS).astype(int)], np.array(ends, float))
    rows = [np.interp(steps, np.array(list(curve), float), list(curve.values()), np.nan, np.nan) for curve in curves]
    values = np.array(rows)
    counts = np.isfinite(values).sum(axis=0)
    mean = np.nanmean(values, axis=0)
    variance = np.nansum((values - mean) ** 2, axis=0) / np.maximum(1, counts - 1)
    return MeanCurve(steps, mean, np.sqrt(variance), counts == len(curves))

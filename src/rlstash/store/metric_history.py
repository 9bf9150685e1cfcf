"""The metrics of a run's earlier checkpoints. Each manifest carries them on, so that curves outlive them."""

MetricHistory = dict[int, dict[str, float]]  # by step

# These bound a manifest's size.
_MAX_METRICS = 100
_MAX_POINTS = 200  # of one metric
_MAX_VALUES = 1000  # of all


def before(history: MetricHistory, step: int) -> MetricHistory:
    """Return the points before `step`. Each metric is thinned out on its own, so that a rare one keeps its points."""
    curves = _steps_by_metric(history, step)
    longest = sorted(curves, key=lambda name: (-len(curves[name]), -curves[name][-1]))[:_MAX_METRICS]
    room = _MAX_VALUES
    kept: dict[int, set[str]] = {}
    for done, name in enumerate(reversed(longest)):  # what the short ones leave is shared among the long ones
        share = room // (len(longest) - done)
        for each in _thinned(curves[name], min(_MAX_POINTS, share)):
            kept.setdefault(each, set()).add(name)
            room -= 1
    return {each: {name: value for name, value in history[each].items() if name in kept[each]} for each in sorted(kept)}


def _steps_by_metric(history: MetricHistory, stop: int) -> dict[str, list[int]]:
    curves: dict[str, list[int]] = {}
    for step in sorted(history):
        if step < stop:
            for name in history[step]:
                curves.setdefault(name, []).append(step)
    return curves


def _thinned(steps: list[int], count: int) -> list[int]:
    """Keep `count` steps, the first and the last among them, by dropping those whose neighbours are closest."""
    if len(steps) > 2 * count:  # the loop below is quadratic, and one collection can free a whole run
        span = steps[-1] - steps[0]
        first_in_each_stretch = {(step - steps[0]) * 2 * count // span: step for step in reversed(steps)}
        every_nth = steps[:: len(steps) // count]  # so that there are enough where they bunch
        steps = sorted({*first_in_each_stretch.values(), *every_nth})
    while len(steps) > count:
        gaps = [after - earlier for earlier, after in zip(steps, steps[2:], strict=False)]
        del steps[gaps.index(min(gaps)) + 1]
    return steps

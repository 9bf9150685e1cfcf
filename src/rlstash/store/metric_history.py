"""The metrics of a run's earlier checkpoints. Each manifest carries them on, so that curves outlive collection."""

MetricHistory = dict[int, dict[str, float]]  # by step

_METRICS, _POINTS, _VALUES = 100, 200, 1000  # these bound a manifest's size


def before(history: MetricHistory, step: int) -> MetricHistory:
    """Return the points before `step`. Each metric is thinned out on its own, so that a rare one keeps its points."""
    curves: dict[str, list[int]] = {}
    for earlier in sorted(each for each in history if each < step):
        for name in history[earlier]:
            curves.setdefault(name, []).append(earlier)
    longest = sorted(curves, key=lambda name: (-len(curves[name]), -curves[name][-1]))[:_METRICS]
    room, kept = _VALUES, set()
    for done, name in enumerate(reversed(longest)):  # what the short ones leave is shared among the long ones
        steps = _thinned(curves[name], min(_POINTS, room // (len(longest) - done)))
        room -= len(steps)
        kept |= {(each, name) for each in steps}
    return {
        each: {name: value for name, value in history[each].items() if (each, name) in kept}
        for each in sorted({each for each, _ in kept})
    }


def _thinned(steps: list[int], count: int) -> list[int]:
    if len(steps) > 2 * count:  # the loop below is quadratic, and one collection can free a whole run
        first, span = steps[0], steps[-1] - steps[0]
        spread = {(each - first) * 2 * count // span: each for each in reversed(steps)}
        steps = sorted({*spread.values(), *steps[:: len(steps) // count]})  # even by step, and enough where they bunch
    while len(steps) > count:
        gaps = [after - earlier for earlier, after in zip(steps, steps[2:], strict=False)]
        del steps[gaps.index(min(gaps)) + 1]
    return steps

"""The metrics of a run's earlier checkpoints. Each manifest carries them on, so that curves outlive collection."""

Trail = dict[int, dict[str, float]]  # by step

_POINTS, _VALUES = 200, 1000  # these bound a manifest's size


def before(trail: Trail, step: int) -> Trail:
    """Return the points before `step`, thinned out where they are densest."""
    steps = sorted(each for each, metrics in trail.items() if each < step and metrics)
    values = sum(len(trail[each]) for each in steps)
    while len(steps) > _POINTS or values > _VALUES:
        crowded = min(range(1, len(steps) - 1), key=lambda at: steps[at + 1] - steps[at - 1], default=0)
        values -= len(trail[steps.pop(crowded)])
    return {each: trail[each] for each in steps}

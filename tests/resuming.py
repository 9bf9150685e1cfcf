"""Training twice, unbroken and with a restart, where each start builds all anew."""

import itertools

import rlstash

_runs = itertools.count()


def train(location, script, stop, **options):
    """`script()` returns the state, the function for one step, and the function that gives the result."""
    state, step, result = script()
    with rlstash.Run(location, **options) as run:
        for number in run.steps(state, stop):
            step(number)
    return result()


def resumed(folder, script, stops=(3, 5, 8)):
    location = folder / f"run {next(_runs)}"
    return [train(location, script, stop) for stop in stops][-1]


def assert_exact(folder, script, stops=(3, 5, 8)):
    """A warning fails the test too."""
    assert resumed(folder, script, stops) == resumed(folder, script, stops[-1:])


def saved(location, state, **options):
    """Save as a hand-written script does that never shows its fresh state."""
    with rlstash.Run(location, **options) as run:
        run.save(0, state)


def resume(location, state, **options):
    with rlstash.Run(location, **options) as run:
        return run.resume(state)[0]


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)

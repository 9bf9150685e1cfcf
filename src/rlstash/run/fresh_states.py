"""Which fresh state a resume goes by. A state that is resumed again in one process is no longer as it was built."""

from rlstash.run import variables
from rlstash.tree import FreshState, Snapshot, checked_capture

_latest: dict[str, FreshState] = {}  # one entry, by its run's location, for a notebook cell that makes a new Run


def of(state: object, url: str, own: FreshState, settings: object) -> FreshState:
    """`own` is what the `Run` has gone by so far."""
    earlier = own if own.known else _latest.get(url, own)
    if earlier.is_of(state):
        return earlier
    fresh = FreshState(settings)
    fresh.names_edits = own.names_edits
    fresh.look_at(state, variables.on_the_stack)
    fresh.baseline.inherit(earlier.baseline, but=fresh.is_settings)
    _latest.clear()
    _latest[url] = fresh
    return fresh


def capture_against(state: object, fresh: FreshState) -> Snapshot:
    if not fresh.tracker.variables:
        return checked_capture(state, fresh)
    functions = {code for names in fresh.tracker.variables.values() for code, _ in names}
    with fresh.tracker.following(variables.on_the_stack(only=functions)):
        return checked_capture(state, fresh)

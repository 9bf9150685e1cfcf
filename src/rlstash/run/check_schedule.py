"""Which turns the first start of `rlstash check` saves, and where it ends. The later starts repeat its choice.

A turn is a chance to save: one pass of a loop, one rollout, or a call of `save` in a hand-written loop. Nobody knows
beforehand how many there will be, so the gaps between saves double, and 40,000 turns cost about 35 saves. They come in
pairs, since a kill after the first of a pair shows in the second even if its effect soon fades.
"""

import math
import time

from rlstash.ranks.team import Team

_DEFAULT_SECONDS = 5.0
_DEFAULT_TURNS = 40_000  # past where the usual off-policy scripts begin to learn
_LEAST_TURNS = 4
_FIRST_TURNS = 8  # all of these are saved
_FIRST_PAIR = 11  # each further one is at twice the last plus one, which keeps clear of a script's round periods
LAST_PAIR = 0.9  # of the way to the end
_TURNS_PER_AGREEMENT = 0.03  # of those so far, since ranks may take far longer to agree than to train a turn


class Span:
    """How far the first start goes: `steps` in one run, or else as many turns as the time allows.

    The runs of a process share one, so that those that go side by side save the same turns.
    """

    def __init__(self, steps: int | None) -> None:
        self.steps = steps
        self._last_turn = _DEFAULT_TURNS
        self._began: float | None = None  # after the first turn, which may have had to compile

    def leave_out(self, seconds: float) -> None:
        """Do not count this time as training."""
        if self._began is not None:
            self._began += seconds

    def last_turn(self, turns: int) -> int:
        """Return where the clock puts the end, for a run that has come this far."""
        if self._began is None:
            self._began = time.monotonic()
        if time.monotonic() - self._began >= LAST_PAIR * _DEFAULT_SECONDS:
            self._last_turn = min(self._last_turn, math.ceil((turns + 1) / LAST_PAIR))
        return self._last_turn


class FirstSchedule:
    """Chooses for one run. `late_turn` begins one more pair, for a run that is known to end before the span does.

    Attributes:
        done: the share of the span that is behind it.
        is_at_end: whether the latest turn may be the last.
    """

    def __init__(self, span: Span, late_turn: int | None = None) -> None:
        self.done = 0.0
        self.is_at_end = False
        self._span = span
        self._last_turn = _DEFAULT_TURNS
        self._next_agreement = 0.0  # a turn
        self._late_turn = late_turn
        self._first_step: int | None = None
        self._next_pair = _FIRST_PAIR
        self._has_last_pair = False
        self._is_within_pair = False

    def is_due(self, turn: int, step: int, ranks: Team) -> bool:
        """Call this once for each turn, on all of `ranks`. They count from 1."""
        if self._first_step is None:
            self._first_step = step
        self.done = self._share_done(turn, step - self._first_step + 1, ranks)
        self.is_at_end = self.done >= 1 and turn >= _LEAST_TURNS
        ends_pair = self._is_within_pair
        self._is_within_pair = self._begins_pair(turn)
        return turn <= _FIRST_TURNS or self._is_within_pair or ends_pair or self.is_at_end

    def _share_done(self, turn: int, steps: int, ranks: Team) -> float:
        """All ranks go by the clock of the first."""
        if self._span.steps is not None:
            return steps / self._span.steps
        if ranks.size == 1 or turn >= self._next_agreement:
            self._last_turn = ranks.gather("plan the check's saves", self._span.last_turn(turn))[0]
            self._next_agreement = turn + _TURNS_PER_AGREEMENT * turn
        return turn / self._last_turn

    def _begins_pair(self, turn: int) -> bool:
        if self.done >= LAST_PAIR and not self._has_last_pair:
            self._has_last_pair = True
            return True
        if turn >= self._next_pair:
            self._next_pair = 2 * turn + 1
            return True
        return turn == self._late_turn

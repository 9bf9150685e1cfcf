"""The stop signals of a job: each takes effect on all ranks at one turn of the training loop."""

from contextlib import suppress

from rlstash.errors import RankError
from rlstash.ranks.joint_team import JointTeam
from rlstash.run.signals import Signals


class JointStops:
    """What the ranks have agreed on so far. A signal counts only from the agreed turn, and then on every rank.

    Attributes:
        signals: those that have come to any rank, and are not delivered yet.
        is_save_due: whether an agreed turn has come since the last save of a loop.
    """

    def __init__(self, team: JointTeam, own_signals: Signals) -> None:
        self.signals: set[int] = set()
        self.is_save_due = False
        self.turns = team.turns
        self._own_signals = own_signals

    def listen(self) -> None:
        own_signals = self._own_signals
        self.turns.listen(lambda: own_signals.pending)

    def take_turn(self) -> None:
        own_signals = self._own_signals
        self.forget_delivered()
        self.listen()
        signals = self.turns.take()
        if signals is not None:
            self.is_save_due = True
            self.signals |= signals
            own_signals.adopt(signals)

    def forget_delivered(self) -> None:
        """The process may outlive the signals, and get them again."""
        if not self._own_signals.have_come() and self.signals:  # asking keeps their handlers in place
            self.turns.forget(self.signals)
            self.signals = set()

    def are_requested(self) -> bool:
        """`Run.stop_requested`. If a rank is lost, the next save raises, and until then own signals count."""
        with suppress(RankError):
            self.take_turn()
            return bool(self.signals)
        return self._own_signals.have_come()

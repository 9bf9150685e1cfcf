"""`Keep`: the rules that a user gives. retention.py applies them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlstash.arguments import whole_number


@dataclass(frozen=True)
class Keep:
    """Which checkpoints a run keeps: the union of these rules. The newest, tagged and held ones always stay.

    Args:
        last: the newest this many.
        every: those whose step is a multiple of this.
        best: this many with the best value of the metric `by`. NaN never wins, and a tie goes to the earlier one.
        by: the metric's name.
        mode: whether the best is the "max" or the "min".
        unscored: the newest this many that still lack `by`, for an evaluator that has not started.
        drop: parts, such as ["replay"], that a checkpoint loses once it is not among the `last`. Training cannot go on
            from it then. Tagged and held ones stay whole.

    Example:
        rlstash.Keep(last=2, best=1, by="return")
        rlstash.Keep(last=2, every=100_000, drop=["replay"])
    """

    last: int = 1
    every: int | None = None
    best: int = 0
    by: str | None = None
    mode: str = "max"
    unscored: int = 0
    drop: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("last", "best", "unscored"):
            object.__setattr__(self, name, whole_number(f"Keep's {name}", getattr(self, name)))
        if self.every is not None:
            object.__setattr__(self, "every", whole_number("Keep's every", self.every, least=1))
        if self.mode not in ("max", "min"):
            raise ValueError(f"Keep's mode must be 'max' or 'min', not {self.mode!r}.")
        if self.by is not None and not isinstance(self.by, str):
            raise TypeError(f"Keep's by must be a metric's name, not {self.by!r}.")
        if self.by is None and (self.best or self.unscored):
            raise ValueError("Keep's best and unscored need a metric, as in Keep(best=1, by='return').")
        object.__setattr__(self, "drop", _part_names(self.drop))


def _part_names(drop: object) -> tuple[str, ...]:
    given = [drop] if isinstance(drop, str) or not isinstance(drop, Iterable) else drop
    names = []
    for name in () if drop is None else given:
        if not isinstance(name, str):
            raise TypeError(
                f"Keep's drop takes the names of parts, as in drop=['replay'], not a {type(name).__name__}."
            )
        if not name.strip("/"):
            raise ValueError(f"Keep's drop takes the names of parts, but {name!r} is the whole state.")
        names.append(name.strip("/"))
    return tuple(dict.fromkeys(names))

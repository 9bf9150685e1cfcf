"""What `Run.steps` needs beyond saving: when to save, a root that can be refilled, and a watch on its entries."""

import math
import reprlib
import time
from argparse import Namespace
from collections.abc import Mapping, MutableMapping
from numbers import Real
from types import FrameType, SimpleNamespace
from typing import Any

from rlstash.arguments import whole_number
from rlstash.errors import InexactWarning, warn
from rlstash.tree.adapter import attributes


class Schedule:
    """The rules for periodic saves."""

    def __init__(self, every: int | None, every_seconds: float | None) -> None:
        self.every = None if every is None else whole_number("every", every, least=1)
        if every_seconds is not None:
            if isinstance(every_seconds, bool) or not isinstance(every_seconds, Real):
                raise TypeError(f"every_seconds must be a number, not {every_seconds!r}.")
            if not every_seconds > 0:
                raise ValueError(f"every_seconds must be above 0, not {every_seconds!r}.")
        self._seconds = every_seconds
        self.restart()

    def restart(self) -> None:
        self._deadline = time.monotonic() + (self._seconds or math.inf)

    def time_is_up(self) -> bool:
        return self._seconds is not None and time.monotonic() >= self._deadline


def entries(state: Any) -> dict[Any, Any]:
    if isinstance(state, Mapping):
        return dict(state)
    return dict(enumerate(state)) if isinstance(state, list) else attributes(state)


def check_mutable(state: Any) -> None:
    frozen = getattr(getattr(state, "__dataclass_params__", None), "frozen", False)
    holder = isinstance(state, MutableMapping | list) or hasattr(state, "__dict__") or attributes(state)
    if frozen or not holder or isinstance(state, tuple | type):
        raise TypeError(
            f"steps() rebinds the entries of `state` when it resumes, which a {type(state).__name__} does not allow. "
            "Put it in a dict, a SimpleNamespace or a dataclass: state = SimpleNamespace(train=...)."
        )


def check_started(state: Any, started: Any) -> None:
    """A warm start's function easily returns what `load_weights` gave, or the one part that it filled."""
    own = entries(state).keys()
    lost = own - entries(started).keys()
    if started is None or (lost and (lost == own or type(started) is not type(state))):
        raise TypeError(
            f"The warm_start function returned {reprlib.repr(started)}. It must return the whole state to start from."
        )


def adopt(state: Any, new: Any) -> None:
    """Give the caller's root the entries of the one that a restore or a warm start returned."""
    if new is not state:
        for name, value in entries(new).items():
            if isinstance(state, MutableMapping | list):
                state[name] = value
            else:
                setattr(state, name, value)


class ForgottenEntries:
    """Spots a loop that says `obs = ...` where it means `state.obs = ...`.

    The sign is an array entry that stays as it is from save to save, while the loop's variable of the same name and
    shape is bound to one new array after another. It also spots an entry that the loop adds, which no resume will fit.
    """

    _STRIKES = 2
    _MAX_SIZE = 1 << 16

    def __init__(self, state: Any) -> None:
        self._state = state
        named = isinstance(state, dict | SimpleNamespace | Namespace)  # other roots may grow
        self._known = set(entries(state)) if named else None
        self._suspects: dict[str, tuple[Any, bytes, list[Any]]] = {
            name: (value, self._bytes(value), [value])
            for name, value in entries(state).items()
            if isinstance(name, str) and hasattr(value, "shape") and self._bytes(value)
        }

    def check(self, frame: FrameType | None) -> None:
        if self._known is not None and (new := [name for name in entries(self._state) if name not in self._known]):
            self._known = None
            warn(
                f"The loop added {new[0]!r} to the state, so a resume will refuse a fresh state, which lacks it. Put "
                "it in the state before the loop; None will do.",
                InexactWarning,
            )
        if not self._suspects or frame is None:
            return
        now, variables = entries(self._state), frame.f_locals
        for name, (value, content, seen) in list(self._suspects.items()):
            local = variables.get(name)
            rebound = type(local) is type(value) and local.shape == value.shape and all(local is not x for x in seen)  # type: ignore[union-attr]
            if now.get(name) is not value or self._bytes(value) != content or not rebound:
                del self._suspects[name]
            elif self._bytes(local) != content:
                seen.append(local)
                if len(seen) > self._STRIKES:
                    del self._suspects[name]
                    warn(
                        f"The loop changes a variable {name!r}, but the state's entry {name!r} never changes. Only "
                        f"the state is saved: assign to its entry, or a resume starts from a stale {name!r}.",
                        InexactWarning,
                    )

    def _bytes(self, value: Any) -> bytes:
        """The content of a small array of any framework; empty for anything else."""
        try:
            return repr(value.tolist()).encode() if 0 < math.prod(value.shape) <= self._MAX_SIZE else b""
        except (AttributeError, TypeError, RuntimeError, ValueError):  # not an array, a donated one, or a JAX key
            return b""

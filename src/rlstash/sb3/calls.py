"""The calls of `learn` that a script makes on one model and one run. A checkpoint knows a call by its total."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Call(NamedTuple):
    total: int
    end: int  # `num_timesteps` when it was over


@dataclass
class Calls:
    """What this process has done with one model and one run."""

    done: list[Call] = field(default_factory=list)  # those that returned, skipped ones too
    stored: list[Call] = field(default_factory=list)  # those that the resumed checkpoint came after
    unfinished: int | None = None  # the total of the last call, while it runs or if it raised
    holds_state: bool = False  # the last call was not skipped, so the model has the run's whole state
    trained: set[str] = field(default_factory=set)  # the paths of the values that they changed

    def completed_before(self, total: int, stored: list[Call]) -> Call | None:
        """Return the stored call that the script is now making again, if it is one."""
        matching = [call for call in stored if call.total == total]
        repeats = sum(call.total == total for call in self.done)
        return matching[repeats] if repeats < len(matching) else None

    def earlier(self, total: int) -> list[Call]:
        """Return the calls that a checkpoint of the present one comes after."""
        known = {total, *(call.total for call in self.done)}
        return self.done + [call for call in self.stored if call.total not in known]


_calls: weakref.WeakKeyDictionary[Any, tuple[str, Calls]] = weakref.WeakKeyDictionary()  # by model, with the run's URL


def calls_of(model: Any, url: str) -> Calls:
    """A model that moves to another run starts a new list, though it stays trained."""
    last_url, calls = _calls.get(model, (url, Calls()))
    if last_url != url:
        calls = Calls(trained=calls.trained)
    _calls[model] = url, calls
    return calls


def stored_calls(notes: dict[str, Any]) -> list[Call]:
    """Read them from a checkpoint's part `learn`. Older ones have only the dict."""
    return [Call(*pair) for pair in notes.get("calls", notes.get("earlier", {}).items())]

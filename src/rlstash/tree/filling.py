"""The step of a restore that puts a planned state into one live object."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlstash.errors import Error, StateMismatch, UnsupportedState
from rlstash.tree.adapter import Adapter, Saved, set_attributes
from rlstash.tree.nodes import LeftOutNode, show
from rlstash.tree.plan import Entries, Later, as_dict, now
from rlstash.tree.targets import ABSENT


class Filling:
    def __init__(self, adapter: Adapter, obj: Any, saved: Saved, is_new: bool) -> None:
        self.adapter = adapter
        self.obj = obj
        self.saved = saved
        self.is_new = is_new  # it is a blank instance, and not the target's
        self.takes_state = True  # if not, all that it needs is among its left-out parts
        self.fields: Entries | None = None  # the state, if it goes by name
        self.state: Any = None  # or else
        self.extra: Entries | None = None
        self.successor = Later(None, obj)

    def result(self, step: Later) -> Any:
        """Return what takes the object's place in the tree. A cycle may ask for it before the step has run."""
        if self.adapter.immutable:
            return step
        return self.successor if self.adapter.has_successor else self.obj

    def make_hashable(self) -> None:
        """Give a blank instance the attributes that are ready. In a cycle, a set may take it before its step runs."""
        if not (self.is_new and self.fields and type(self.adapter) is Adapter):
            return
        hashes_by_value = any(vars(cls).get("__hash__") for cls in type(self.obj).__mro__[:-1])
        if hashes_by_value:
            ready = {name: value for name, value in self.fields if type(value) is not Later and value is not ABSENT}
            set_attributes(self.obj, ready)

    def run(self) -> Any:
        made = None
        if self.takes_state:
            state = now(self.state) if self.fields is None else as_dict(self.fields)
            made = self.adapter.set(self.obj, state)
        if not self.adapter.immutable:
            if not isinstance(made, type(self.obj)):
                made = self.obj
            self.successor.value = made
        if self.extra is not None:
            self.adapter.set_extra(made, as_dict(self.extra))
        self.adapter.done(made)
        return made


class LeftOut(NamedTuple):
    """An object whose left-out parts wait for a later round."""

    filling: Filling
    node: LeftOutNode
    path: str
    unchanged: dict[str, Any]  # the parts that were not stored, as they were before its loading method ran


def guarded(path: str, function: Callable[..., Any], *args: object) -> Any:
    """Call into an adapter, and so perhaps into the user's code. A failure names the path."""
    try:
        return function(*args)
    except (StateMismatch, UnsupportedState) as error:
        raise type(error)(f"cannot restore {show(path)}: {error}") from error
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        raise StateMismatch(f"cannot restore {show(path)}: the target refused its state with {error!r}") from error

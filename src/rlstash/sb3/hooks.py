"""Hooks around the methods of single objects, which last for one `learn`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rlstash.errors import UnsupportedState
from rlstash.tree import releases
from rlstash.tree.adapters.stable_baselines3 import Hook, hook, without_hooks


class Hooks:
    """The hooks of one `learn`, and whatever else has to be undone with them."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def add(self, obj: Any, name: str, around: Callable[..., Any]) -> None:
        """Make `obj.name(...)` call `around(method, ...)`. Pickles and copies of `obj` get none of the hooks."""
        if not hasattr(obj, name):
            raise UnsupportedState(releases.lacks("stable_baselines3", f"{type(obj).__name__}.{name}"))
        self._add_once(obj, name, around)
        self._add_once(obj, "__getstate__", _getstate_without_hooks)

    def keep_out_of_saves(self, model: Any) -> None:
        """Hide the hooks from SB3's own `model.save`, which reads `__dict__` and not `__getstate__`."""

        def also_the_hooks(excluded_save_params: Callable[[], list[str]]) -> list[str]:
            hooked = [name for name, value in vars(model).items() if isinstance(value, Hook)]
            return [*excluded_save_params(), *hooked]

        self.add(model, "_excluded_save_params", also_the_hooks)

    def on_removal(self, function: Callable[[], None]) -> None:
        self._undo.callback(function)

    def remove(self) -> None:
        """Undo everything, newest first."""
        self._undo.close()

    def remove_on_error(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function`. An error ends `learn` without a word to its callbacks, so the hooks are removed here."""
        try:
            return function(*args, **kwargs)
        except BaseException:
            self.remove()
            raise

    def _add_once(self, obj: Any, name: str, around: Callable[..., Any]) -> None:
        if around_of(obj, name) is not None:
            return
        own_attribute = hook(obj, name, around).hidden
        if own_attribute:
            self._undo.callback(setattr, obj, name, own_attribute)
        else:
            self._undo.callback(delattr, obj, name)


def around_of(obj: Any, name: str) -> Callable[..., Any] | None:
    """Return the function that is hooked around a method, if there is one."""
    attribute = vars(obj).get(name)
    return attribute.func if isinstance(attribute, Hook) else None


def _getstate_without_hooks(getstate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return without_hooks(getstate())

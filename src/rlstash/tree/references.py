"""References to the fresh state's objects, which keep as little alive as they can."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

Reference = Callable[[], Any]  # gives None once the object is gone


class Strong:
    """Like a weak reference, for what cannot have one."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __call__(self) -> object:
        return self.value


_ONLY_OURS = sys.getrefcount(Strong(object())()) + 1  # with the reference that a living `Strong` holds


def reference(value: object) -> Reference:
    return weakref.ref(value) if type(value).__weakrefoffset__ else Strong(value)


def has_other_holders(get: Reference) -> bool:
    return sys.getrefcount(get()) > _ONLY_OURS if type(get) is Strong else get() is not None

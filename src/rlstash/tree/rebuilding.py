"""Which live object a stored one goes into, where that is not simply the target's at the same place."""

import copy
import functools
from typing import Any

from rlstash.tree import adapters, functions
from rlstash.tree.adapter import Adapter, attributes, set_attributes
from rlstash.tree.classes import ClassFinder
from rlstash.tree.filling import guarded
from rlstash.tree.general import Subclass
from rlstash.tree.nodes import LeftOutNode, ObjectNode, Structure, short_name
from rlstash.tree.ownership import Ownership
from rlstash.tree.plan import Mode
from rlstash.tree.planner import describe
from rlstash.tree.registry import adapter_for, is_registered
from rlstash.tree.targets import ABSENT, is_blank, live_adapter


class Rebuilder:
    """It serves one plan.

    Args:
        own_run: whether the script's and its libraries' classes may be made without `register`.
        claimed: the planner's, of the target's objects that have a node so far.
    """

    def __init__(
        self, structure: Structure, ownership: Ownership, own_run: bool, claimed: dict[int, tuple[Any, str]]
    ) -> None:
        self._structure = structure
        self._ownership = ownership
        self._own_run = own_run
        self._claimed = claimed
        self._classes = ClassFinder()
        self._find_own_class = functools.cache(ownership.fresh.own_classes.find)
        self._spares: dict[str, list[Any]] | None = None

    def object_to_fill(self, node: ObjectNode, target: Any, path: str, mode: Mode) -> tuple[Any, Mode]:
        """Return the target's object, or another one if that is not this node's to fill. `ABSENT` means a new one."""
        adapter = live_adapter(target)
        writable = mode._replace(keep_off=False) if mode.keep_off else mode
        if adapter is None:
            return (self._copy_of_another(node, target, path) if is_blank(target) else target), writable
        if self._training_changed_class(node, adapter, target):
            spare = self._spare(node)
            return (ABSENT if spare is None else spare), writable
        if adapter.immutable:
            return target, mode
        ownership = self._ownership
        is_anothers = id(target) in ownership.reserved and ownership.origins.get(node) is not target
        is_taken = id(target) in self._claimed and ownership.edited is False
        if is_taken or (is_anothers and mode.keep_off):
            if (spare := self._spare(node)) is not None:
                return spare, writable
            return _stand_in(target, adapter, path, writable, may_be_itself=False)
        if mode.keep_off:
            return _stand_in(target, adapter, path, writable, may_be_itself=True)
        return target, mode

    def _training_changed_class(self, node: ObjectNode, adapter: Adapter, target: object) -> bool:
        if self._ownership.edited is not False or adapter.accepts == "any class":
            return False
        if type(target).__name__ == short_name(node.header.class_name):
            return False
        return self.class_to_make(node) is not None or self._spare(node) is not None

    def _spare(self, node: ObjectNode) -> Any:
        """Return an object of the fresh state that training dropped, to stand in for one that training made."""
        if self._spares is None:
            self._spares = {}
            for obj in reversed(self._ownership.dropped_objects()):
                self._spares.setdefault(type(obj).__name__, []).append(obj)
        spares = self._spares.get(short_name(node.header.class_name), [])
        while spares and id(spares[-1]) in self._claimed:
            spares.pop()
        return spares[-1] if spares else None

    def class_to_make(self, node: ObjectNode) -> type | None:
        adapters.load_kind(node.header.kind)
        cls = self._classes.find(node.header.class_name)
        if cls is None or not adapter_for(cls).rebuilds:
            cls = self._own_class(node, "new")
        return cls if cls is not None and adapter_for(cls).kind == node.header.kind else None

    def _own_class(self, node: ObjectNode, how: str) -> type | None:
        """Return the node's class, if it is one that a resume may make in this way without `register`."""
        cls = self._find_own_class(node.header.class_name) if self._own_run else None
        if cls is None or adapter_for(cls).when_registered != how:
            return None
        if how == "new" and adapter_for(cls).has_own_methods:
            left_out = self._structure.read(node.left_out)
            has_all_attributes = isinstance(left_out, LeftOutNode) and not left_out.unchanged
            return cls if has_all_attributes else None
        return cls

    def _copy_of_another(self, node: ObjectNode, target: Any, path: str) -> Any:
        """Only its constructor knows a model's layers, so one is rebuilt from another of its class."""
        if adapters.for_kind(node.header.kind).when_registered != "copy":
            return target
        cls = self._classes.find(node.header.class_name)
        if cls is None or not is_registered(cls):
            cls = self._own_class(node, "copy")
        for obj, _ in self._claimed.values():
            if type(obj) is cls:
                return guarded(path, copy.deepcopy, obj)
        return target


def _stand_in(obj: Any, adapter: Adapter, path: str, mode: Mode, may_be_itself: bool) -> tuple[Any, Mode]:
    """Return an object to fill in the place of one that is somebody else's."""
    if adapter.rebuilds:
        return ABSENT, mode
    if (shell := _shell_of(obj, adapter)) is not None:
        return shell, mode._replace(keep_off=True)
    if may_be_itself and not adapter.is_model:  # to copy an env, say, is less safe than to fill it
        return obj, mode
    return guarded(path, copy.deepcopy, obj), mode


def _shell_of(obj: object, adapter: Adapter) -> Any:
    """Return another instance with the same attributes, or None if that would not be a working copy."""
    own = attributes(obj)
    if any(functions.carried_by(value) for value in own.values()):  # a closure may refer to `obj` itself
        return None
    if isinstance(adapter, Subclass):
        return copy.copy(obj)
    if type(adapter) is not Adapter:
        return None
    shell = object.__new__(type(obj))
    set_attributes(shell, own)
    return shell


def why_not_rebuilt(node: ObjectNode, target: object) -> str:
    if target is ABSENT:
        found = "nothing"
    elif target is None:
        found = "None"
    else:
        found = f"a {type(target).__name__}"
    text = f"stored {describe(node)}, but the target has {found} there. Create it before the restore"
    register = f"rlstash.register({short_name(node.header.class_name)})"
    match adapters.for_kind(node.header.kind).when_registered:
        case "new":
            return f"{text}, or allow it to be rebuilt with {register}"
        case "copy":
            return f"{text}, or call {register} to have another one in the target copied"
    return text

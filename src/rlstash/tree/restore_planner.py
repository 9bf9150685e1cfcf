"""The walk that plans a restore. To planner.py it adds the target's own arrays, code and live objects."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from rlstash.errors import Error, StateMismatch, UnsupportedState
from rlstash.tree import adapters, paths, rings
from rlstash.tree.adapter import Adapter, Extra, Saved
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.general import DictSubclass, Refuse
from rlstash.tree.nodes import (
    MAPS,
    ArrayNode,
    CodeNode,
    Encoded,
    Fill,
    MapNode,
    NamedTupleNode,
    Node,
    ObjectHeader,
    ObjectNode,
    ReferenceNode,
    SequenceNode,
    Structure,
    class_name,
    has_tag,
    join,
    short_name,
    show,
)
from rlstash.tree.placement import Offer, Place
from rlstash.tree.plan import DEFAULT_MODE, Entries, Later, Mode, as_dict, now
from rlstash.tree.planner import Method, Planner, describe, load_node
from rlstash.tree.registry import adapter_for, data_tag, is_registered
from rlstash.tree.targets import ABSENT, adapter_of, is_blank, is_code, live_adapter


class RestorePlanner(Planner):
    loading = False

    def __init__(self, structure: Structure, fill: Fill, foreign: bool, prepared: bool) -> None:
        super().__init__(structure, fill)
        self.foreign = foreign  # the data came from another tool
        self.prepared = prepared  # an earlier plan's preparations have run
        self.cannot_rebuild = False  # one of the problems is an object that the target lacks
        self.rings: list[Any] = []  # the target's ring buffers
        self.classes_met: set[type] = set()
        self.constants: set[int] = set()  # the ids of arrays that belong to a class, which instances may start from
        self.postponed: list[tuple[Node, str, Mode]] = []
        self.postponed_steps: dict[Node, slice] = {}

    def method_for(self, encoded: Encoded, node: Node, target: Any) -> Method:
        if is_blank(target) and has_tag(encoded, "shared"):
            return self.postpone
        if node in self.postponed_steps:
            return self.take_up
        return self.method_for_target(node, target)

    def method_for_target(self, node: Node, target: Any) -> Method:
        if type(node) is MapNode:
            adapter = live_adapter(target)
            if adapter and (self.foreign or adapter.accepts_dict):
                return self.dict_into_object
        if self.foreign and isinstance(node, MapNode | SequenceNode):
            return self.foreign_container
        return Planner.method_for(self, node, node, target)

    # Nodes that wait, since the target may hold what they need at another place.

    def postpone(self, node: Node, target: Any, path: str, mode: Mode) -> Later:
        self.postponed.append((node, path, mode))
        self.postponed_steps.setdefault(node, slice(0))
        self.plan.add_step(lambda: self.plan.run(self.postponed_steps[node]))  # its parent must find it filled
        return Later(lambda: now(self.results[node]))

    def take_up(self, node: Node, target: Any, path: str, mode: Mode) -> Any:
        first = len(self.plan.steps)
        result = self.method_for_target(node, target)(node, target, path, mode)
        self.postponed_steps[node] = slice(first, len(self.plan.steps))
        return result

    def visit_postponed(self) -> None:
        for node, path, mode in self.postponed:  # grows as it goes
            self.visit(node, ABSENT, path, mode)

    # Other tools' data, which takes the types of the target's containers.

    def foreign_container(self, node: MapNode | SequenceNode, target: Any, path: str, mode: Mode) -> Any:
        if recast := self.as_targets_sequence(node, target):
            result = self.results[node] = self.sequence(recast, target, path, mode)
            return result
        if isinstance(node, SequenceNode):
            return self.sequence(node, target, path, mode)
        own_class = type(target) if data_tag(type(target)) in MAPS else None
        return self.mapping(node, target, path, mode, own_class)

    def as_targets_sequence(self, node: MapNode | SequenceNode, target: Any) -> SequenceNode | NamedTupleNode | None:
        """Return the node as a sequence of the target's type, if it fits: others store tuples as lists or dicts."""
        tag = data_tag(type(target))
        if tag is None or tag not in ("list", "tuple", "namedtuple"):
            return None
        names = list(getattr(target, "_fields", map(str, range(len(target)))))
        items = self.items_named(node, names)
        if items is None:
            return None
        if tag == "namedtuple":
            return NamedTupleNode(tag, class_name(type(target)), items, names)
        return SequenceNode(tag, None, items)

    def items_named(self, node: MapNode | SequenceNode, names: list[str]) -> list[Encoded] | None:
        if isinstance(node, SequenceNode):
            return node.items if node.tag in ("list", "tuple") and len(node.items) == len(names) else None
        children = paths.named_children(self.structure, node)
        return [children[name] for name in names] if children.keys() == set(names) else None

    # Code and references.

    def keep_own(self, node: object, target: Any, path: str) -> Any:
        """There is code or a reference on one side at least, and the target keeps its own."""
        if target is ABSENT or target is None:
            self.note_missing_code(node, path)
        elif _cannot_stand_for(node, target):
            stored = f"a reference to {node.location!r}" if isinstance(node, ReferenceNode) else describe(node)
            self.plan.problem(path, f"stored {stored}, but the target has a {type(target).__name__}")
        elif not self.foreign and not _is_counterpart(node, target):
            self.plan.notes.append(f"{show(path)} was {describe(node)}, but the target's {type(target).__name__} stays")
        self.claimed[id(target)] = target, path
        return target

    def note_missing_code(self, node: object, path: str) -> None:
        if isinstance(node, ReferenceNode):
            what = f"reference: {node.location}"
        elif isinstance(node, CodeNode) and not _is_optional_code(node.type_name):
            what = f"code: {node.type_name}"
        else:
            return
        self.plan.notes.append(f"{show(path)} was not stored ({what}), and the target has none of its own")

    # Arrays.

    def array(self, node: ArrayNode, target: Any, path: str, mode: Mode) -> Any:
        found = adapter_of(target)
        adapter = found if isinstance(found, ArrayAdapter) else None
        place = self.plan.places.get(node) or self.new_place(node, target, adapter, path)
        if adapter is None:
            self.drop(target, path, node)
        elif adapter.prepare and not self.prepared:  # a lazy parameter, which has no shape yet
            saved = Saved("", (place.shape, place.dtype), lambda: None, lambda _: None, [])
            self.plan.preparations.append(functools.partial(adapter.prepare, target, saved))
        else:
            pinned = adapter.is_parameter(target) or (mode.strict and not mode.opaque and adapter.held_by_models)
            self.offer(place, Offer(target, adapter, path, pinned, mode.opaque, mode.rebinds), mode.strict)
        return self.results.get(node)

    def new_place(self, node: ArrayNode, target: Any, own: ArrayAdapter | None, path: str) -> Place:
        stored = adapters.array_adapter_for_kind(node.flags["kind"]) if "kind" in node.flags else NUMPY
        place = self.add_place(node, stored, path)
        if "grad" in node.flags:
            own_grad = own.grad(target) if own else None
            grad = self.visit(node.flags["grad"], own_grad, join(path, "~grad"), DEFAULT_MODE)
            self.results[node] = self.plan.add_step(lambda: place.finish(now(grad)))
        else:
            self.results[node] = self.plan.add_step(place.finish)
        return place

    def offer(self, place: Place, offer: Offer, strict: bool) -> None:
        if offer.pinned or strict or self.foreign:
            place.adapter = offer.adapter
        if offer.pinned or (strict and not _may_change_dtype(place, offer)):
            self.plan.problems += place.compare(offer)
        if offer.pinned:
            self.claimed[id(offer.array)] = offer.array, offer.path
        if offer.pinned or id(offer.array) not in self.constants:
            place.offers.append(offer)

    # Live objects.

    def live_object(self, node: ObjectNode, target: Any, path: str, mode: Mode) -> Any:
        if is_blank(target) and adapters.for_kind(node.header.kind).when_registered == "copy":
            if node not in self.postponed_steps:
                return self.postpone(node, target, path, mode)
            target = self.copy_of_another(node.header.class_name, target, path)
        saved = self.saved(node.header, node.state, node.extra)
        adapter = live_adapter(target)
        reasons = self.misfit(adapter, node.header.kind, saved, target, path) if adapter else []
        if adapter and not reasons:
            filling = _Filling(adapter, target, saved, is_new=False)
        elif (rebuilt := self.rebuild(node, saved, target, path)) is not None:
            filling = rebuilt
        else:
            if not reasons and not mode.preparing:
                self.cannot_rebuild = True
                reasons = [_why_not_rebuilt(node, target)]
            return self.leave_unfilled(node, target, path, reasons)
        return self.fill_object(node, filling, node.state, node.extra, path, mode)

    def dict_into_object(self, node: Node, target: Any, path: str, mode: Mode) -> Any:
        """Plan a stored dict as the state of the target's object, whatever that dict was saved from."""
        state = self.structure.content(node)
        saved = self.saved(None, state, None)
        adapter = adapter_for(type(target))
        if reasons := self.misfit(adapter, None, saved, target, path):
            return self.leave_unfilled(node, target, path, reasons)
        return self.fill_object(node, _Filling(adapter, target, saved, is_new=False), state, None, path, mode)

    def saved(self, header: ObjectHeader | None, state: Encoded, extra: Encoded) -> Saved:
        structure = self.structure
        state = structure.read(state)
        return Saved(
            name=short_name(header.class_name) if header else "",
            info=header.info if header else None,
            state=lambda: load_node(structure, self.fill, state),
            extra=lambda key: load_node(structure, self.fill, paths.named_children(structure, extra).get(key)),
            keys=[paths.label(structure, key) for key in state.keys] if isinstance(state, MapNode) else [],
        )

    def misfit(self, adapter: Adapter, kind: str | None, saved: Saved, target: Any, path: str) -> list[str]:
        """Return why the target's object cannot take the stored one. A bare dict has no `kind`."""
        if isinstance(adapter, Refuse):
            return [adapter.why]
        name = type(target).__name__
        if kind is not None:
            if kind != adapter.kind:
                return [f"stored a {saved.name} (as {kind}), but the target has a {name} (as {adapter.kind})"]
            if saved.name != name and not self.takes_other_class(adapter, saved, target, path):
                return [f"stored a {saved.name}, but the target has a {name}"]
        if id(target) in self.claimed and not adapter.immutable:
            _, other_path = self.claimed[id(target)]
            return [f"the target has the same object at {show(other_path)}, but two were stored"]
        return list(_guarded(path, lambda: list(adapter.check(target, saved))))

    def takes_other_class(self, adapter: Adapter, saved: Saved, target: Any, path: str) -> bool:
        if adapter.accepts == "any class":
            return True
        own, _ = self.own_state(adapter, target, path)
        same_fields = isinstance(own, Mapping) and set(own) == set(saved.keys)
        if not same_fields or adapter.rebuilds or adapter.accepts == "same class":
            return False
        name = type(target).__name__
        self.plan.notes.append(
            f"{show(path)} was saved from a {saved.name}, and goes into a {name} with the same fields"
        )
        return True

    def rebuild(self, node: ObjectNode, saved: Saved, target: Any, path: str) -> "_Filling | None":
        """Make a blank instance for a stored object that the target's value cannot take, if that is allowed."""
        own_adapter = live_adapter(target)
        if not saved.name or (own_adapter and not own_adapter.rebuilds):
            return None
        adapters.load_kind(node.header.kind)
        cls = self.classes.find(node.header.class_name)
        if cls is None:
            return None
        adapter = adapter_for(cls)
        if not adapter.rebuilds or adapter.kind != node.header.kind:
            return None
        if type(target) is not cls:
            self.drop(target, path, node)
        return _Filling(adapter, _guarded(path, adapter.new, cls, saved.info), saved, is_new=True)

    def copy_of_another(self, name: str, target: Any, path: str) -> Any:
        """Only its constructor knows a model's layers, so a registered one is rebuilt from another of its class."""
        cls = self.classes.find(name)
        if cls is None or not is_registered(cls):
            return target
        for obj, _ in self.claimed.values():
            if type(obj) is cls:
                return _guarded(path, copy.deepcopy, obj)
        return target

    def leave_unfilled(self, node: Node, target: Any, path: str, reasons: list[str]) -> Any:
        for reason in reasons:
            self.plan.problem(path, reason)
        self.results[node] = target
        self.claimed.setdefault(id(target), (target, path))
        return target

    def fill_object(
        self, node: Node, filling: "_Filling", state: Encoded, extra: Encoded, path: str, mode: Mode
    ) -> Any:
        adapter = filling.adapter
        self.claimed[id(filling.obj)] = filling.obj, path
        own, own_extra = (ABSENT, None) if filling.is_new else self.own_state(adapter, filling.obj, path)
        mode = self.enter(filling, path, mode)
        step = Later(functools.partial(_guarded, path, filling.run))
        self.results[node] = filling.result(step)
        self.depth += 1
        state = self.structure.read(state)
        if isinstance(state, MapNode) and not adapter.opaque and (filling.is_new or isinstance(own, dict)):
            filling.fields = self.fields(filling, state, {} if filling.is_new else own, path, mode)
        else:
            filling.state = self.visit(state, own, path, mode)
        if extra is not None:
            side_mode = mode._replace(strict=False, opaque=False)
            filling.extra, _ = self.entries(self.structure.read_map(extra), own_extra or {}, join(path, "~"), side_mode)
        self.depth -= 1
        self.plan.steps.append(step)
        return self.results[node]

    def enter(self, filling: "_Filling", path: str, mode: Mode) -> Mode:
        """Plan the object's preparation, and return the mode for its state."""
        adapter = filling.adapter
        preparing = mode.preparing
        if adapter.prepare and not self.prepared:
            self.plan.preparations.append(
                functools.partial(_guarded, path, adapter.prepare, filling.obj, filling.saved)
            )
            preparing = True
        strict = not filling.is_new and (adapter.strict or (mode.strict and adapter.immutable))
        return Mode(strict, adapter.opaque, adapter.rebinds, preparing)

    def own_state(self, adapter: Adapter, obj: object, path: str) -> tuple[Any, Extra | None]:
        """Return the target's own state and extra state, which the stored ones are restored into."""
        state = ABSENT if adapter.opaque else {}
        extra = None
        try:
            for value, _ in adapter.rings(obj):
                self.rings += rings.leaves(value)
            extra = adapter.extra(obj)
            state = adapter.get(obj)
        except Exception as error:
            if not adapter.opaque:  # a `state_dict` may well fail on an object that has not been used yet
                self.plan.problem(path, f"reading the target's {type(obj).__name__} failed: {error}")
        return state, extra

    def fields(self, filling: "_Filling", node: MapNode, own: dict[Any, Any], path: str, mode: Mode) -> Entries:
        """Plan an object's attributes. Those that the checkpoint lacks stay as they are."""
        adapter = filling.adapter
        cls = type(filling.obj)
        if adapter.skip:
            node = _without_skipped(node, adapter)
        self.note_constants(cls)
        if mode.strict:
            own = adapter.expected(filling.obj, own, node.keys)
        entries, unstored = self.entries(node, own, path, mode)
        if mode.strict and not own:
            self.plan.compare_keys([key for key, _ in entries], (), path)
        if not isinstance(adapter, DictSubclass):
            self.note_kept_attributes(cls, unstored, path)
        if _has_only_slots(adapter, cls):
            self.check_slots(cls, entries, path)
        return entries

    def note_constants(self, cls: type) -> None:
        if cls not in self.classes_met:
            self.classes_met.add(cls)
            self.constants.update(id(value) for base in cls.__mro__ for value in vars(base).values())

    def note_kept_attributes(self, cls: type, unstored: dict[Any, Any], path: str) -> None:
        for key, value in unstored.items():
            if not hasattr(cls, str(key)) and not is_code(value):
                self.plan.notes.append(f"{show(join(path, key))} is not in the checkpoint, so it keeps its value")

    def check_slots(self, cls: type, entries: Entries, path: str) -> None:
        self.plan.compare_keys([key for key, _ in entries if not hasattr(cls, key)], (), path)


class _Filling:
    """The step that puts a planned state into one live object."""

    def __init__(self, adapter: Adapter, obj: Any, saved: Saved, is_new: bool) -> None:
        self.adapter = adapter
        self.obj = obj
        self.saved = saved
        self.is_new = is_new  # it is a blank instance, and not the target's
        self.fields: Entries | None = None  # the state, if it goes by name
        self.state: Any = None  # or else
        self.extra: Entries | None = None
        self.successor = Later(None, obj)

    def result(self, step: Later) -> Any:
        """Return what takes the object's place in the tree. A cycle may ask for it before the step has run."""
        if self.adapter.immutable:
            return step
        return self.successor if self.adapter.has_successor else self.obj

    def run(self) -> Any:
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


def _guarded(path: str, function: Callable[..., Any], *args: object) -> Any:
    """Call into an adapter, and so perhaps into the user's code. A failure names the path."""
    try:
        return function(*args)
    except (StateMismatch, UnsupportedState) as error:
        raise type(error)(f"cannot restore {show(path)}: {error}") from error
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        raise StateMismatch(f"cannot restore {show(path)}: the target refused its state with {error!r}") from error


def _cannot_stand_for(node: object, target: object) -> bool:
    if isinstance(node, ReferenceNode):
        return not hasattr(target, "__rlstash_reference__")
    if isinstance(node, CodeNode):
        return live_adapter(target) is not None and not callable(target)
    return isinstance(node, ObjectNode)


def _is_counterpart(node: object, target: object) -> bool:
    if isinstance(node, CodeNode):
        return callable(target) or is_code(target)
    return isinstance(node, ReferenceNode)


def _is_optional_code(type_name: str) -> bool:
    is_weak_reference = type_name == "ReferenceType"
    return is_weak_reference or any(type_name in framework.optional_code for framework in adapters.frameworks())


def _may_change_dtype(place: Place, offer: Offer) -> bool:
    return offer.adapter.scalars_change_dtype and not place.shape and not offer.adapter.shape(offer.array)


def _why_not_rebuilt(node: ObjectNode, target: object) -> str:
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


def _without_skipped(node: MapNode, adapter: Adapter) -> MapNode:
    kept = MapNode(node.tag, node.factory, [], [])
    for key, value in zip(node.keys, node.values, strict=True):
        if type(key) is not str or not adapter.skips(key):
            kept.keys.append(key)
            kept.values.append(value)
    return kept


def _has_only_slots(adapter: Adapter, cls: type) -> bool:
    """Say whether the state is the object's attributes, and it cannot gain any."""
    return not cls.__dictoffset__ and adapter.is_ordinary and type(adapter).get is Adapter.get

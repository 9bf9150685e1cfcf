"""The walk that plans a restore. To planner.py it adds the target's own arrays, code and live objects."""

import functools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlstash.tree import adapters, losses, paths, pretrained, rebinding, rings, settings
from rlstash.tree.adapter import Adapter, Extra, Saved
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.digests import NO_STATE
from rlstash.tree.elsewhere import Elsewhere
from rlstash.tree.filling import Filling, LeftOut, guarded
from rlstash.tree.general import DictSubclass, Refuse
from rlstash.tree.nodes import (
    MAPS,
    ArrayNode,
    CodeNode,
    Encoded,
    KeptNode,
    LeftOutNode,
    MapNode,
    NamedTupleNode,
    Node,
    ObjectHeader,
    ObjectNode,
    SequenceNode,
    Structure,
    UnsavedNode,
    class_name,
    has_tag,
    join,
    short_name,
    show,
)
from rlstash.tree.ownership import Ownership
from rlstash.tree.placement import Offer, Place
from rlstash.tree.plan import Entries, Later, Mode, as_dict, now
from rlstash.tree.planner import Method, Planner, is_own_code, load_node
from rlstash.tree.rebuilding import Rebuilder, why_not_rebuilt
from rlstash.tree.registry import adapter_for, data_tag, is_record_class
from rlstash.tree.targets import ABSENT, adapter_of, have_one_core, is_blank, is_code, is_parameter, live_adapter


@dataclass
class Terms:
    """What holds for all the plans of one restore."""

    structure: Structure
    ownership: Ownership
    foreign: bool = False  # the data came from another tool
    file_config: Mapping[str, Any] = field(default_factory=dict)  # the settings that came with such data
    own_run: bool = False  # it is a resume of the run's own checkpoint, whose names may choose classes and functions
    # A shared node and the id of an object that it must leave to another: this place only points at the object.
    pointers: set[tuple[Node, int]] = field(default_factory=set)


class RestorePlanner(Planner):
    """`prepared` says that an earlier plan's preparations have run. `earlier` planned the round before this one."""

    loading = False

    def __init__(self, terms: Terms, prepared: bool, earlier: "RestorePlanner | None" = None) -> None:
        super().__init__(terms.structure)
        self.terms = terms
        self.ownership = terms.ownership
        self.checked = terms.ownership.checked
        self.foreign = terms.foreign
        self.prepared = prepared
        self.cannot_rebuild = False  # one of the problems is an object that the target lacks
        self.rings: list[Any] = []  # the target's ring buffers
        self.aliased: list[tuple[object, str]] = []  # live objects at places whose nodes were planned elsewhere
        self.left_out: list[LeftOut] = []
        self.episodes = [""] if terms.ownership.fresh.is_episode else []  # the paths that those in an env start with
        self.shared_nodes: set[Node] = set()
        self.filled_from: dict[int, Node] = {}  # by the id of each live object
        self.lent: set[Node] = set()  # those that have only gone, as copies, to an object's own methods
        self.earlier_places: list[Place] = []
        self.rebuilder = Rebuilder(self.structure, self.ownership, terms.own_run, self.claimed)
        self.rebinding = rebinding.Rebinding(self.plan, self.ownership, terms.own_run, self.results)
        self.is_later_round = earlier is not None
        if earlier is not None:
            self.carry_on_from(earlier)

    def carry_on_from(self, earlier: "RestorePlanner") -> None:
        """What was only lent is planned again, since the methods that got it may have used it in any way."""
        places = earlier.plan.places
        in_place = {node for node, place in places.items() if place.kept}
        again = earlier.lent - in_place
        self.results.update({node: result for node, result in earlier.results.items() if node not in again})
        self.claimed.update(earlier.claimed)
        self.records.carry_on_from(earlier.records)
        self.earlier_places = earlier.earlier_places + [place for node, place in places.items() if node not in again]

    def method_for(self, node: Node, target: Any) -> Method:
        if self.checked and self.ownership.changed_settings(node, target) is not None:
            return self.script_settings
        if type(node) is MapNode:
            adapter = live_adapter(target)
            if adapter and (self.foreign or adapter.accepts_dict):
                return self.dict_into_object
        if self.foreign and isinstance(node, MapNode | SequenceNode):
            return self.foreign_container
        return Planner.method_for(self, node, target)

    # Which of the target's values a node goes into.

    def choose_target(self, node: object, target: Any, path: str, mode: Mode) -> tuple[Any, Mode]:
        ownership = self.ownership
        if type(node) is ArrayNode and not mode.opaque and ownership.is_plainly_free(node, target):
            self.lent.discard(node)
            return target, mode
        if ownership.edited is False and type(node) not in (CodeNode, KeptNode) and is_own_code(target):
            return (target if type(target) is Elsewhere else ABSENT), mode  # else training put data in its place
        if not isinstance(node, Node) or type(node) is KeptNode or type(target) is Elsewhere:
            return target, mode
        if not mode.opaque:
            self.lent.discard(node)
        elif node not in self.results and type(node) is not ObjectNode:
            self.lent.add(node)
        if ownership.origins and not (mode.opaque or mode.strict):
            if node in ownership.origins and not self.was_made_by_a_loader(target):
                target = ownership.origin_of(node, target)
                mode = mode._replace(keep_off=False, rebinds=False)
            elif id(target) in ownership.reserved:
                return target, mode._replace(keep_off=True)
        if not mode.keep_off and ownership.must_keep_off(node, target, path, mode, self.plan.notes):
            mode = mode._replace(keep_off=True)
        return target, mode

    def was_made_by_a_loader(self, target: object) -> bool:
        """An object that `load_state_dict` put in the place of the first may hold what cannot be stored."""
        is_new = self.is_later_round and id(target) not in self.ownership.fresh.tracker.by_id
        return is_new and id(target) not in self.claimed and live_adapter(target) is not None

    def must_wait(self, encoded: Encoded, node: Node, target: Any) -> bool:
        """The target may hold what a shared node needs at another place."""
        if node is self.overdue:
            return False
        if has_tag(encoded, "shared"):
            self.shared_nodes.add(node)
            is_taken = id(target) in self.filled_from or (node, id(target)) in self.terms.pointers
            if is_blank(target) or is_taken:
                return True
        if type(node) is ObjectNode and is_blank(target) and adapters.for_kind(node.header.kind).is_model:
            return True  # it may be copied from a model that comes later
        return Planner.must_wait(self, encoded, node, target)

    def alias(self, node: Node, target: object, path: str) -> Any:
        result = self.results[node]
        adapter = live_adapter(target)
        if self.ownership.edited is False or not adapter or adapter.immutable:
            return result
        if adapter.is_model and have_one_core(target, result):  # the script wraps it now, and did not before
            self.claimed.setdefault(id(target), (target, path))
            return target
        if id(target) not in self.claimed and not adapter.rebuilds:
            self.aliased.append((target, path))
        return result

    def note_aliases(self) -> None:
        """Call it last: an object that gave way at one place may have got its own node at another."""
        for target, path in self.aliased:
            if id(target) not in self.claimed:
                self.claimed[id(target)] = target, path
                self.plan.notes.append(f"{show(path)} was saved as another name for one object, and becomes so again")

    def note_losses(self, find: Callable[[], list[str]], mode: Mode) -> None:
        """If the script is as it was, they are training's doing."""
        edited = self.ownership.edited
        if edited is None and mode.rebinds:  # an env's entries come and go with its episodes
            return
        if (
            self.checked
            and edited is not False
            and self.ownership.fresh.names_edits
            and not (mode.opaque or mode.strict)
        ):
            self.plan.notes += find()

    def kept_code(self, unstored: dict[Any, Any]) -> Entries:
        return [] if self.ownership.edited is False else Planner.kept_code(self, unstored)

    def script_settings(self, node: Node, target: Any, path: str, mode: Mode) -> Any:
        """Plan the entries that training changed. The others keep the script's values."""
        keys = self.ownership.changed_settings(node, target) or []
        self.results[node] = target
        self.claimed[id(target)] = target, path
        stored = paths.named_children(self.structure, node)
        changed = MapNode.of({key: stored[key] for key in keys if key in stored})
        own = {key: value for key, value in settings.entries(target).items() if key in changed.keys}
        entries, _ = self.entries(changed, own, path, mode._replace(opaque=False, strict=False))
        removed = [key for key in keys if key not in stored]
        self.plan.add_step(lambda: settings.update(target, as_dict(entries), removed, list(stored)))
        self.plan.add_step(lambda: self.ownership.note_changed_settings(target, keys))
        return target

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
        if target is not ABSENT:
            self.claimed[id(target)] = target, path
        if type(node) is UnsavedNode:
            if not (self.ownership.fresh.has_variables and node.digest == NO_STATE):
                rebinding.compare_unsaved(self.plan, node, target, path)
        elif type(node) is CodeNode and node.name is not None and rebinding.fits_code(target):
            owner = self.structure.read(node.owner)
            return self.plan.add_step(functools.partial(self.rebinding.choose, node, owner, target, path))
        elif type(node) is not KeptNode and type(target) is not Elsewhere:
            rebinding.compare_kinds(self.plan, node, target, path, self.foreign)
        return target

    # Arrays.

    def array(self, node: ArrayNode, target: Any, path: str, mode: Mode) -> Any:
        place = self.plan.places.get(node)
        if place is None and node in self.results:  # an earlier round has restored it
            return self.results[node]
        found = adapter_of(target)
        adapter = found if isinstance(found, ArrayAdapter) else None
        if place is None:
            if not mode.opaque and (view := self.ownership.view_of_unstored(node, _stored_adapter(node))) is not None:
                self.results[node] = view
                return view
            place = self.new_place(node, target, adapter, path, mode)
        if "base" in node.flags and not mode.opaque:  # which would otherwise wait for a later round
            self.visit(node.flags["base"], ABSENT, path, Mode())
        place.is_lent &= mode.opaque
        if adapter is None:
            self.drop(target, path, node)
        elif adapter.prepare and not self.prepared:  # a lazy parameter, which has no shape yet
            saved = Saved("", (place.shape, place.dtype), lambda: None, lambda _: None, [])
            self.plan.preparations.append(functools.partial(adapter.prepare, target, saved))
        elif mode.keep_off:
            self.claimed.setdefault(id(target), (target, path))
            place.take_after(Offer(target, adapter, path, False, False, False))
        else:
            pinned = adapter.is_parameter(target) or (mode.strict and not mode.opaque and adapter.held_by_models)
            self.offer(place, Offer(target, adapter, path, pinned, mode.opaque, mode.rebinds), mode)
        return self.results.get(node)

    def new_place(self, node: ArrayNode, target: Any, own: ArrayAdapter | None, path: str, mode: Mode) -> Place:
        place = self.add_place(node, _stored_adapter(node), path)
        if "grad" in node.flags:
            own_grad = own.grad(target) if own else None
            grad = self.visit(node.flags["grad"], own_grad, join(path, "~grad"), Mode(keep_off=mode.keep_off))
            self.results[node] = self.plan.add_step(lambda: place.finish(now(grad)))
        else:
            self.results[node] = self.plan.add_step(place.finish)
        return place

    def check_size(self, blob: int, size: int) -> None:
        if not self.structure.is_sharded(blob):  # the target may need only a part of that
            Planner.check_size(self, blob, size)

    def offer(self, place: Place, offer: Offer, mode: Mode) -> None:
        strict = mode.strict
        if offer.pinned or strict or self.foreign or offer.adapter.is_sharded:
            place.adapter = offer.adapter
        if offer.pinned or (strict and not _may_change_dtype(place, offer)):
            self.plan.problems += place.compare(offer)
        elif getattr(offer.array, "shape", None) != place.shape:
            self.note_losses(lambda: losses.of_array(place, offer), mode)
        if offer.pinned:
            self.claimed[id(offer.array)] = offer.array, offer.path
        if offer.pinned or not self.ownership.is_class_constant(offer.array):
            place.offers.append(offer)

    # Live objects.

    def live_object(self, node: ObjectNode, target: Any, path: str, mode: Mode) -> Any:
        if id(target) in self.filled_from and self.are_one_model(node, self.filled_from[id(target)]):
            self.results[node] = target  # the script wrapped it before, and does not now
            return target
        target, mode = self.rebuilder.object_to_fill(node, target, path, mode)
        if (other := self.filled_from.get(id(target))) in self.shared_nodes and other not in self.ownership.origins:
            self.terms.pointers.add((other, id(target)))
        saved = self.saved(node.header, node.state, node.extra)
        adapter = live_adapter(target)
        if adapter and adapter.former and adapter.former.kind == node.header.kind:
            adapter = adapter.former
        reasons = self.misfit(adapter, node.header.kind, saved, target, path) if adapter else []
        if adapter and not reasons:
            filling = Filling(adapter, target, saved, is_new=False)
        elif (rebuilt := self.rebuild(node, saved, target, path)) is not None:
            filling = rebuilt
        else:
            if not reasons and not mode.preparing:
                self.cannot_rebuild = True
                reasons = [why_not_rebuilt(node, target)]
            return self.leave_unfilled(node, target, path, reasons)
        if isinstance(left_out := self.structure.read(node.left_out), LeftOutNode):
            self.left_out.append(LeftOut(filling, left_out, path, _unchanged_parts(filling, left_out)))
        return self.fill_object(node, filling, node.state, node.extra, path, mode)

    def are_one_model(self, node: ObjectNode, other: Node) -> bool:
        """Say whether two stored models have the very same arrays, as one and its wrapper do."""
        if self.ownership.edited is False or not adapters.for_kind(node.header.kind).is_model:
            return False
        if not isinstance(other, ObjectNode) or other.header.class_name == node.header.class_name:
            return False
        arrays = self.arrays_in(node)
        return bool(arrays) and arrays == self.arrays_in(other)

    def arrays_in(self, node: ObjectNode) -> set[ArrayNode]:
        children = map(self.structure.read, paths.named_children(self.structure, node).values())
        return {child for child in children if isinstance(child, ArrayNode)}

    def record_class(self, node: ObjectNode) -> type | None:
        cls = self.rebuilder.class_to_make(node)
        return cls if cls is not None and is_record_class(cls) else None

    def dict_into_object(self, node: Node, target: Any, path: str, mode: Mode) -> Any:
        """Plan a stored dict as the state of the target's object, whatever that dict was saved from."""
        state = self.structure.content(node)
        saved = self.saved(None, state, None)
        adapter = adapter_for(type(target))
        if adapter.former and adapter.former.accepts_dict:
            adapter = adapter.former
        if reasons := self.misfit(adapter, None, saved, target, path):
            return self.leave_unfilled(node, target, path, reasons)
        return self.fill_object(node, Filling(adapter, target, saved, is_new=False), state, None, path, mode)

    def saved(self, header: ObjectHeader | None, state: Encoded, extra: Encoded) -> Saved:
        structure = self.structure
        state = structure.read(state)
        return Saved(
            name=short_name(header.class_name) if header else "",
            info=header.info if header else None,
            state=lambda: load_node(structure, state),
            extra=lambda key: load_node(structure, paths.named_children(structure, extra).get(key)),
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
            names = [name]
            if adapter.holder:
                names.append(guarded(path, adapter.holder, target).whole_class.__name__)
                name = " of ".join(names)
            if saved.name not in names and not self.takes_other_class(adapter, saved, target, path):
                return [f"stored a {saved.name}, but the target has a {name}"]
        if id(target) in self.claimed and not adapter.immutable:
            _, other_path = self.claimed[id(target)]
            return [f"the target has the same object at {show(other_path)}, but two were stored"]
        return list(guarded(path, lambda: list(adapter.check(target, saved))))

    def takes_other_class(self, adapter: Adapter, saved: Saved, target: Any, path: str) -> bool:
        if adapter.accepts == "any class":
            return True
        own, _ = self.own_state(adapter, target, path)
        same_fields = isinstance(own, Mapping) and set(own) == set(saved.keys)
        if not same_fields or adapter.rebuilds or adapter.accepts == "same class" or self.comes_and_goes(target, path):
            return False
        name = type(target).__name__
        self.plan.notes.append(
            f"{show(path)} was saved from a {saved.name}, and goes into a {name} with the same fields"
        )
        return True

    def rebuild(self, node: ObjectNode, saved: Saved, target: Any, path: str) -> Filling | None:
        """Make a blank instance for a stored object that the target's value cannot take, if that is allowed."""
        own_adapter = live_adapter(target)
        in_a_list = self.terms.own_run and path.rpartition("/")[2].isdigit() and self.ownership.edited is None
        gives_way = not own_adapter or own_adapter.rebuilds or in_a_list or self.comes_and_goes(target, path)
        if not (saved.name and gives_way):
            return None
        cls = self.rebuilder.class_to_make(node)
        if cls is None:
            return None
        adapter = adapter_for(cls)
        if type(target) is not cls:
            self.drop(target, path, node)
        obj = guarded(path, adapter.new, cls, saved.info) if adapter.rebuilds else _blank(adapter, cls, saved.info)
        filling = Filling(adapter, obj, saved, is_new=True)
        filling.takes_state = adapter.rebuilds or not adapter.has_own_methods  # those count on `__init__` having run
        return filling

    def comes_and_goes(self, obj: object, path: str) -> bool:
        """Say whether it is an object of the target's episode, such as a door, which the stored episode may lack."""
        if not (self.terms.own_run and path.startswith(tuple(self.episodes))):
            return False
        if self.ownership.edited and not path.rpartition("/")[2].isdigit():  # it may be a part that the script chose
            return False
        return type(live_adapter(obj)) is Adapter and self.ownership.fresh.own_classes.may_make(type(obj))

    def leave_unfilled(self, node: Node, target: Any, path: str, reasons: list[str]) -> Any:
        for reason in reasons:
            self.plan.problem(path, reason)
        self.results[node] = target
        self.claimed.setdefault(id(target), (target, path))
        return target

    def fill_object(self, node: Node, filling: Filling, state: Encoded, extra: Encoded, path: str, mode: Mode) -> Any:
        adapter = filling.adapter
        self.claimed[id(filling.obj)] = filling.obj, path
        if not adapter.immutable:
            self.filled_from[id(filling.obj)] = node
        self.ownership.note_class(type(filling.obj))
        if isinstance(filling.obj, deque) and filling.obj.maxlen != filling.saved.info and not adapter.opaque:
            self.plan.notes.append(f"{show(path)} keeps its maxlen, {filling.obj.maxlen}; it was {filling.saved.info}")
        own, own_extra = (ABSENT, None) if filling.is_new else self.own_state(adapter, filling.obj, path)
        mode = self.enter(filling, path, mode)
        step = Later(functools.partial(guarded, path, filling.run))
        self.results[node] = filling.result(step)
        self.depth += 1
        state = self.structure.read(state)
        if isinstance(state, MapNode) and not adapter.opaque and (filling.is_new or isinstance(own, dict)):
            filling.fields = self.fields(filling, state, {} if filling.is_new else own, path, mode)
            filling.make_hashable()
        elif filling.takes_state:
            filling.state = self.visit(state, own, path, mode)
        if extra is not None:
            side_mode = mode._replace(strict=False, opaque=False)
            stored_extra = _in_own_names(self.structure.read_map(extra), filling, own_extra or {})
            if not filling.is_new and (skipped := adapter.skipped_extra(filling.obj)):
                stored_extra = _without_skipped(stored_extra, skipped.__contains__)
            if own_extra:
                own_extra = self.implied_methods(filling, stored_extra, own_extra) | own_extra
                own_extra = adapter.expected_extra(filling.obj, own_extra, stored_extra.keys)
            filling.extra, _ = self.entries(stored_extra, own_extra or {}, join(path, "~"), side_mode)
        self.depth -= 1
        self.plan.steps.append(step)
        return self.results[node]

    def implied_methods(self, filling: Filling, stored: MapNode, own: Extra) -> Extra:
        """Code that swaps a method for one call, and then puts it back, leaves it behind as an attribute."""
        found = {}
        for key, value in zip(stored.keys, stored.values, strict=True):
            if type(key) is str and has_tag(value, "code") and key not in own:
                method = filling.adapter.implied_extra(filling.obj, key)
                if rebinding.is_same_method(self.structure.read(value), method):
                    found[key] = method
        return found

    def enter(self, filling: Filling, path: str, mode: Mode) -> Mode:
        """Plan the object's preparation, and return the mode for its state."""
        adapter = filling.adapter
        preparing = mode.preparing
        if adapter.has_episodes:
            self.episodes.append(f"{path}/" if path else "")
        is_ready = self.prepared or filling.is_new
        if adapter.prepare and not is_ready and guarded(path, adapter.needs_preparing, filling.obj, filling.saved):
            self.plan.preparations.append(functools.partial(guarded, path, adapter.prepare, filling.obj, filling.saved))
            preparing = True
        strict = not filling.is_new and (adapter.strict or (mode.strict and adapter.immutable))
        return Mode(strict, adapter.opaque, adapter.rebinds, preparing, mode.inside or bool(path), mode.keep_off)

    def own_state(self, adapter: Adapter, obj: object, path: str) -> tuple[Any, Extra | None]:
        """Return the target's own state and extra state, which the stored ones are restored into."""
        state = ABSENT if adapter.opaque else {}
        extra = None
        try:
            for ring in adapter.rings(obj):
                self.rings += rings.leaves(ring.arrays)
            extra = adapter.extra(obj)
            state = adapter.get(obj)
        except Exception as error:
            if not adapter.opaque:  # a `state_dict` may well fail on an object that has not been used yet
                self.plan.problem(path, f"reading the target's {type(obj).__name__} failed: {error}")
        return state, extra

    def fields(self, filling: Filling, node: MapNode, own: dict[Any, Any], path: str, mode: Mode) -> Entries:
        """Plan an object's attributes. Those that the checkpoint lacks stay as they are."""
        adapter = filling.adapter
        cls = type(filling.obj)
        if self.foreign and adapter.is_model and own:
            node, own = self.as_in_a_models_file(node, filling, own, path)
        else:
            node = _in_own_names(node, filling, own)
        if adapter.skip:
            node = _without_skipped(node, adapter.skips)
        if mode.strict:
            own = adapter.expected(filling.obj, own, node.keys)
        entries, unstored = self.entries(node, own, path, mode)
        if mode.strict and not own:
            self.plan.compare_keys([key for key, _ in entries], (), path)
        if isinstance(adapter, DictSubclass):
            self.note_losses(lambda: losses.of_names(unstored, path), mode)
        else:
            self.note_kept_attributes(cls, unstored, path)
        if _has_only_slots(adapter, cls):
            self.check_slots(cls, entries, path)
        return entries

    def as_in_a_models_file(
        self, node: MapNode, filling: Filling, own: dict[Any, Any], path: str
    ) -> tuple[MapNode, dict[Any, Any]]:
        """Return the node in the target's names, and the target's entries less those that such a file leaves out.

        Those are the other names of a tied weight, and in an adapter's file the frozen base.
        """
        names: dict[Any, str] = filling.adapter.adapter_names(filling.obj, own)
        is_of_adapter = any(type(key) is str and key in names for key in node.keys)
        if is_of_adapter:
            self.check_applies_adapter_alike(filling, path)
            node = MapNode(node.tag, node.factory, node.values, [names.get(key, key) for key in node.keys])
        node = _in_own_names(node, filling, own)
        stored = {key for key in node.keys if type(key) is str}
        needed = stored.union(names.values() if is_of_adapter else own)
        filled = {id(own[key]) for key in stored if key in own and is_parameter(own[key])}
        return node, {
            key: value for key, value in own.items() if key in stored or (key in needed and id(value) not in filled)
        }

    def check_applies_adapter_alike(self, filling: Filling, path: str) -> None:
        """The file of a peft adapter has bare weights, which leave the target merged and scaled as it is."""
        if pretrained.is_merged(filling.adapter.extra(filling.obj) or {}):
            self.plan.problem(path, f"the target's peft adapters are merged into its base. {pretrained.UNMERGE_FIRST}")
        own = pretrained.notes_in(filling.adapter.info(filling.obj))
        stored = pretrained.as_notes(self.terms.file_config.get(pretrained.IN_A_CONFIG, {}))
        for difference in pretrained.other_scales(own.values(), stored.values()):
            self.plan.notes.append(f"the adapter has {difference}, which it keeps")

    def note_kept_attributes(self, cls: type, unstored: dict[Any, Any], path: str) -> None:
        for key, value in unstored.items():
            if not hasattr(cls, str(key)) and not is_code(value):
                self.plan.notes.append(f"{show(join(path, key))} is not in the checkpoint, so it keeps its value")

    def check_slots(self, cls: type, entries: Entries, path: str) -> None:
        self.plan.compare_keys([key for key, _ in entries if not hasattr(cls, key)], (), path)


def _unchanged_parts(filling: Filling, node: LeftOutNode) -> dict[str, Any]:
    parts = filling.adapter.left_out(filling.obj) if node.unchanged and not filling.is_new else None
    return {name: part for name, part in (parts or {}).items() if name in node.unchanged}


def _stored_adapter(node: ArrayNode) -> ArrayAdapter:
    return adapters.array_adapter_for_kind(node.flags["kind"]) if "kind" in node.flags else NUMPY


def _blank(adapter: Adapter, cls: type, info: Any) -> Any:
    """Make an instance without running any code of its class."""
    return object.__new__(cls) if adapter.has_own_methods else adapter.new(cls, info)


def _may_change_dtype(place: Place, offer: Offer) -> bool:
    return offer.adapter.scalars_change_dtype and not place.shape and not offer.adapter.shape(offer.array)


def _in_own_names(node: MapNode, filling: Filling, own: dict[Any, Any]) -> MapNode:
    if all(type(key) is str for key in node.keys) and set(node.keys) == own.keys():
        return node
    names = filling.adapter.own_names(filling.obj, node.keys)
    if names == node.keys:
        return node
    return MapNode.of({name: value for name, value in zip(names, node.values, strict=True) if name is not None})


def _without_skipped(node: MapNode, skips: Callable[[str], bool]) -> MapNode:
    kept = MapNode(node.tag, node.factory, [], [])
    for key, value in zip(node.keys, node.values, strict=True):
        if type(key) is not str or not skips(key):
            kept.keys.append(key)
            kept.values.append(value)
    return kept


def _has_only_slots(adapter: Adapter, cls: type) -> bool:
    """Say whether the state is the object's attributes, and it cannot gain any."""
    return not cls.__dictoffset__ and adapter.is_ordinary and type(adapter).get is Adapter.get

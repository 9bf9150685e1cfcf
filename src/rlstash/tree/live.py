"""The plan of a restore, for the root and for live objects."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from rlstash.errors import Error, StateMismatch, UnsupportedState
from rlstash.tree import adapters, paths, placement, rings
from rlstash.tree.adapter import Adapter, Methods, Refuse, Saved
from rlstash.tree.nodes import MAPS, SCALARS, Fill, Reader, join, short_name, show
from rlstash.tree.plan import DataPlan, Entries, Later, Mode, as_dict, load_node, now
from rlstash.tree.registry import adapter_for, data_tag, is_registered
from rlstash.tree.targets import ABSENT, entries_of, is_blank, is_code, is_live, live_parts


class CannotRebuild(StateMismatch, UnsupportedState):
    """The target lacks an object that cannot be made."""


class Plan(DataPlan):
    plain = False

    def __init__(self, reader: Reader, fill: Fill, foreign: bool, prepared: bool) -> None:
        super().__init__(reader, fill)
        self.foreign, self.prepared = foreign, prepared
        self.rings: list[Any] = []
        self.classes: set[type] = set()
        self.error: type[Error] = StateMismatch

    def make(self, node: Any, target: Any, path: str, copy_budget: float) -> Any:
        """Plan the whole restore, or raise with every difference."""
        result = self.root(node, target, path)
        for node, path, mode in self.postponed:  # grows as it goes
            self.visit(node, ABSENT, path, mode)
        for value, path, stored in self.dropped:
            for where, obj in live_parts(value, path, self.claimed):
                there = "there" if where == path else f"at {show(path)}"
                text = f"the target has a {type(obj).__name__}, but the checkpoint has {stored} {there}"
                if not is_live(obj) or not (adapter_for(type(obj)).rebuilds or is_registered(type(obj))):
                    self.problem(where, text)
                elif is_registered(type(obj)) and not path.rpartition("/")[2].isdigit():  # lists of records vary
                    self.notes.append(f"{show(where)}: {text}")
        self.rings += [array for array, _, _ in rings.marked(lambda key: self.claimed.get(key, (None,))[0])]
        places = list(self.places.values())
        self.problems += placement.choose(places, set(map(id, self.rings)), copy_budget)
        if self.problems:
            first = {line.partition(": ")[0]: line for line in reversed(self.problems)}  # one for each path
            problems = list(dict.fromkeys(first[line.partition(": ")[0]] for line in self.problems))
            lines = problems[:30] + [f"and {len(problems) - 30} more"] * (len(problems) > 30)
            raise self.error(
                "the stored state does not fit the target:\n  " + "\n  ".join(lines) + "\nBuild the target as it was "
                "built when saved, restore one part with part=, or take only weights with rlstash.load_weights."
            )
        if not self.preparations:
            placement.allocate(places)
        return result

    def root(self, stored: Any, target: Any, path: str) -> Any:
        """Dicts, namespaces and dataclasses stand in for each other here, and their keys must match."""
        tag, node = self.reader.resolve(stored)
        inner_tag, inner = paths.content(self.reader, node)
        by_name = inner_tag in MAPS and (tag in MAPS or node[1]["kind"] in ("object", "dict subclass", "pytree"))
        adapter = adapter_for(type(target)) if is_live(target) else None
        if data_tag(type(target)) in MAPS:
            have = entries_of(target)
        elif adapter and adapter.kind == "object" and (tag in MAPS or dataclasses.is_dataclass(target)):
            have = self.current(adapter, target, path)[0]
        elif adapter and adapter.kind == "dict subclass":
            have = entries_of(target)
        elif adapter and tag in MAPS:
            return self.object(node, target, path, Mode(), node)
        else:
            if adapter and adapter.kind == "object" and by_name and not path:  # it may gain attributes, but lose none
                own = self.current(adapter, target, path)[0] or ()
                self.compare_keys(
                    (), [key for key in own if key not in inner[3] and not hasattr(type(target), key)], ""
                )
            return self.visit(node, target, path, Mode())
        if not by_name:
            self.problem(path, f"stored {self.describe(node)}, but the target is a {type(target).__name__}")
            return target
        if SCALARS.issuperset(map(type, inner[3])) and (have or not path):  # an empty dict takes any part
            skip = adapter.skip if adapter else ()
            self.compare_keys(dict.fromkeys(key for key in inner[3] if key not in skip), have or (), path)
        if adapter:
            return self.object(node, target, path, Mode(), inner)
        self.results[id(node)] = target
        return self.mapping(inner, target, path, Mode(), type(target).__name__)

    def object(self, node: Any, target: Any, path: str, mode: Mode, bare: Any = None) -> Any:
        """Plan a live object. `bare` is a stored dict that serves as its state, whatever that was saved from."""
        info: Any
        info, state, extra = ({}, bare, None) if bare else node[1:]
        if info.get("kind") == "torch.Module" and is_blank(target):
            if id(node) not in self.ranges:
                return self.postpone(node, path, mode)
            target = self.clone(info["class"], target, path)
        tag, inner = self.reader.resolve(state)
        saved = Saved(
            short_name(info.get("class", "")),
            info.get("info"),
            lambda: load_node(self.reader, self.fill, state),
            lambda key: load_node(self.reader, self.fill, dict(paths.node_children(self.reader, extra) or ()).get(key)),
            [paths.label(self.reader, key) for key in inner[3]] if tag in MAPS else [],
        )
        reasons = self.misfit(info, saved, target, path) if is_live(target) else None
        fresh = reasons != []
        adapter, obj = (
            self.rebuild(node, saved, target, path, mode, reasons) if fresh else (adapter_for(type(target)), target)
        )
        if adapter is None:
            self.results[id(node)] = target
            self.claimed.setdefault(id(target), (target, path))
            return target
        self.claimed[id(obj)] = obj, path
        have, have_extra = (ABSENT, None) if fresh else self.current(adapter, obj, path)
        preparing = adapter.prepare is not None and not self.prepared
        if adapter.prepare and preparing:
            self.preparations.append(_guard(path, adapter.prepare, obj, saved))
        strict = not fresh and (adapter.strict or (mode.strict and adapter.immutable))
        mode = Mode(strict, adapter.opaque, adapter.rebinds, mode.preparing or preparing)
        by_name = tag in MAPS and not adapter.opaque and (fresh or isinstance(have, dict))

        def put() -> Any:
            made = adapter.set(obj, as_dict(value) if by_name else now(value))
            if not adapter.immutable:
                made = outcome.value = made if isinstance(made, type(obj)) else obj
            if extra is not None:
                adapter.set_extra(made, as_dict(more))
            adapter.done(made)
            return made

        later, outcome = Later(_guard(path, put)), Later(None, obj)  # a user's method may give a successor
        self.results[id(node)] = later if adapter.immutable else outcome if isinstance(adapter, Methods) else obj
        self.depth += 1
        if by_name:
            value: Any = self.fields(adapter, obj, inner, {} if fresh else have, path, mode)
        else:
            value = self.visit(inner, have, path, mode)
        if extra is not None:
            side = mode._replace(strict=False, opaque=False)
            more = self.entries(self.reader.resolve(extra)[1], have_extra or {}, join(path, "~"), side)[0]
        self.depth -= 1
        self.steps.append(later)
        return self.results[id(node)]

    def fields(self, adapter: Adapter, obj: Any, node: Any, have: Any, path: str, mode: Mode) -> Entries:
        """Plan an object's attributes. Those that the checkpoint lacks stay as they are."""
        if adapter.skip:
            kept = [index for index, key in enumerate(node[3]) if type(key) is not str or not adapter.skips(key)]
            node = [*node[:2], [node[2][index] for index in kept], [node[3][index] for index in kept]]
        if type(obj) not in self.classes:
            self.classes.add(type(obj))
            self.constants.update(id(value) for base in type(obj).__mro__ for value in vars(base).values())
        if mode.strict:
            have = adapter.expected(obj, have, node[3])
        entries, others = self.entries(node, have, path, mode)
        if mode.strict and not have:
            self.compare_keys([key for key, _ in entries], (), path)
        if adapter.kind != "dict subclass":
            stay = (key for key, value in others.items() if not (hasattr(type(obj), str(key)) or is_code(value)))
            self.notes += [f"{show(join(path, key))} is not in the checkpoint, so it keeps its value" for key in stay]
        if adapter.kind == "object" and not type(obj).__dictoffset__ and type(adapter).get is Adapter.get:
            self.compare_keys([key for key, _ in entries if not hasattr(type(obj), key)], (), path)
        return entries

    def current(self, adapter: Adapter, obj: Any, path: str) -> tuple[Any, Any]:
        """The target's own state and extra state, which the stored ones are restored into."""
        state, extra = ABSENT if adapter.opaque else {}, None
        try:
            self.rings += [array for value, _ in adapter.rings(obj) for array in rings.leaves(value)]
            extra = adapter.extra(obj)
            state = adapter.get(obj)
        except Exception as error:
            if not adapter.opaque:  # a `state_dict` may well fail on an object that has not been used yet
                self.problem(path, f"reading the target's {type(obj).__name__} failed: {error}")
        return state, extra

    def misfit(self, info: Any, saved: Saved, target: Any, path: str) -> list[str]:
        """Why the target's object cannot take the stored one."""
        adapter, name = adapter_for(type(target)), type(target).__name__
        if isinstance(adapter, Refuse):
            return [adapter.why]
        if info and info["kind"] != adapter.kind:
            return [f"stored a {saved.name} (as {info['kind']}), but the target has a {name} (as {adapter.kind})"]
        if info and saved.name != name and adapter.kind != "torch.Module":
            have = self.current(adapter, target, path)[0]
            alike = isinstance(have, Mapping) and set(have) == set(saved.keys)
            if not alike or adapter.rebuilds or adapter.kind == "torch.Optimizer":
                return [f"stored a {saved.name}, but the target has a {name}"]
            self.notes.append(
                f"{show(path)} was saved from a {saved.name}, and goes into a {name} with the same fields"
            )
        if id(target) in self.claimed and not adapter.immutable:
            return [f"the target has the same object at {show(self.claimed[id(target)][1])}, but two were stored"]
        return list(_guard(path, lambda: list(adapter.check(target, saved)))())

    def rebuild(self, node: Any, saved: Saved, target: Any, path: str, mode: Mode, reasons: list[str] | None) -> Any:
        """The adapter and a blank instance for a stored object that the target's cannot take, if that is allowed."""
        if node[0] == "object" and saved.name and (not reasons or adapter_for(type(target)).rebuilds):
            adapters.load_kind(node[1]["kind"])
            cls = self.find_class(node[1]["class"])
            if cls and (adapter := adapter_for(cls)).rebuilds and adapter.kind == node[1]["kind"]:
                if type(target) is not cls:
                    self.drop(target, path, node)
                return adapter, _guard(path, adapter.new, cls, saved.info)()
        if not reasons and not mode.preparing:
            self.error = CannotRebuild
            found = "nothing" if target is ABSENT else "None" if target is None else f"a {type(target).__name__}"
            text = f"stored {self.describe(node)}, but the target has {found} there. Create it before the restore"
            if node[1]["kind"] == "torch.Module":
                text += f", or call rlstash.register({saved.name}) to have another one in the target copied"
            elif node[1]["kind"] != "torch.Optimizer":
                text += f", or allow it to be rebuilt with rlstash.register({saved.name})"
            reasons = [text]
        for reason in reasons or ():
            self.problem(path, reason)
        return None, None

    def clone(self, name: str, target: Any, path: str) -> Any:
        """Only its constructor knows a module's layers, so a registered one is rebuilt from another of its class."""
        cls = self.find_class(name)
        twin = next((obj for obj, _ in self.claimed.values() if type(obj) is cls), None)
        return target if cls is None or twin is None or not is_registered(cls) else _guard(path, copy.deepcopy, twin)()


def _guard(path: str, function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """A call into an adapter, and so perhaps into the user's code, whose failure names the path."""

    def call() -> Any:
        try:
            return function(*args)
        except (StateMismatch, UnsupportedState) as error:
            raise type(error)(f"cannot restore {show(path)}: {error}") from error
        except (Error, MemoryError, Warning):
            raise
        except Exception as error:
            raise StateMismatch(f"cannot restore {show(path)}: the target refused its state with {error!r}") from error

    return call

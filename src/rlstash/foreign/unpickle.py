"""The inert unpickler: it rebuilds data by a short list of rules, and puts placeholders for everything else.

A name in a file only ever selects a rule. It is never imported or called.
"""

import io
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from rlstash.foreign import opcodes
from rlstash.foreign.files import File, Stream
from rlstash.foreign.limits import OverLimit, check_depth
from rlstash.foreign.opcodes import Call, Name, Pairs
from rlstash.foreign.values import TYPE, Lazy, Placeholder, type_name

Rule = Callable[["Unpickler", Call], Any]
RULES: dict[str, Rule] = {}
INLINE: dict[str, Callable[["Unpickler", Call, Stream], Any]] = {}  # for objects whose bytes follow their state

_T = TypeVar("_T")
_TEXTS = (str, bytes, bytearray)
_SCALARS = {type(None), bool, int, float, *_TEXTS}
_LONG = 100
_BY_VALUE = re.compile(r"(?:.*\.)?(?:cloudpickle|cloudpickle_fast|_dill)\.(\w+)")
_FUNCTIONS = {"_make_function", "_fill_function", "_make_skel_func", "_create_function"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


def loads(file: File, data: bytes | str | None = None) -> Any:
    """Unpickle a file, or `data` that was found in it."""
    if data is not None:
        file = file.holding(as_bytes(data))
    return Unpickler(file).load_file()


def as_bytes(value: Any) -> bytes:
    if not isinstance(value, str | bytes | bytearray):
        raise ValueError(f"{type(value).__name__} is where bytes should be")
    return value.encode("latin1") if isinstance(value, str) else bytes(value)


def name_of(node: Any, depth: int = 0) -> str:
    """Name the class or function that a node stands for, even if cloudpickle or dill stored its code."""
    if type(node) is not Call or depth > 3:
        return node.text if type(node) is Name else ""
    maker = name_of(node.maker, depth + 1)
    tool = _BY_VALUE.fullmatch(maker)
    match tool[1] if tool else maker, node.args:
        case (("_builtin_type" | "_load_type"), (str(name),)):
            return f"builtins.{name[:200].removesuffix('Type').lower()}"
        case (("subimport" | "_import_module"), (str(name), *_)):
            return name[:200].replace("numpy._core", "numpy.core").replace("_multiarray_umath", "multiarray")
        case (("_get_attr" | "builtins.getattr"), (owner, str(name), *_)) if type(owner) is Name or tool:
            return f"{name_of(owner, depth + 1)}.{name[:200]}"
        case (("_make_skeleton_class" | "_create_type" | "_make_skeleton_enum"), (_, str(name), *_)):
            return f"__main__.{name[:200]}"
        case (("_create_namedtuple" | "builtins.type" | "builtins.class"), (str(name), _, _, *_)):
            return f"__main__.{name[:200]}"
        case (("_rehydrate_skeleton_class" | "_class_setstate"), (cls, *_)):
            return name_of(cls, depth + 1)
        case "persistent id", (("module", cls, *_),):  # torch's legacy format keeps a class with its source
            return name_of(cls, depth + 1)
        case name, _ if name in _FUNCTIONS:
            return "builtins.function"
    return ""


class Unpickler:
    """The second half: from the graph that `opcodes.parse` gives, to data."""

    def __init__(self, file: File) -> None:
        self.file, self.budget = file, file.budget
        self.unknown: set[str] = set()  # the names that became placeholders
        self.has_inline_arrays = False
        self.persistent: Callable[[Any], Any] = lambda key: self.stand_in("persistent id", {0: key})
        self._built: dict[int, tuple[Any, Any, int]] = {}  # the node (which keeps its id taken), its value, its size

    def load_file(self) -> Any:
        return self.load_all(1)[0]

    def load_all(self, most: int | None = None) -> list[Any]:
        """Return the values of several `dump` calls on one file. Those of protocols 0 and 1 have no mark to go by."""
        with self.file.open() as raw, io.BufferedReader(raw) as stream:  # type: ignore[type-var]
            values = [self.load(stream)]
            while stream.peek(1)[:1] == b"\x80" and len(values) != most:  # at a stream's end, this runs its checksum
                values.append(self.load(stream))
            return values

    def load(self, stream: Stream) -> Any:
        def built(call: Call) -> None:
            if type(call.maker) is Name and call.maker.text in INLINE:
                self.has_inline_arrays = True
                self.keep(call, INLINE[call.maker.text](self, call, stream))

        return self.build(opcodes.parse(self.file, stream, built))

    def build(self, node: Any) -> Any:
        kind, budget = type(node), self.budget
        if kind in _SCALARS:
            budget.count(1 + (node.bit_length() >> 9 if kind is int else 0))  # hashing a long one takes long
            if kind in _TEXTS and len(node) > _LONG:
                budget.spend(len(node) * (id(node) in self._built))  # whoever stores the data copies it each time
                self.keep(node, node)
            return node
        if known := self._built.get(id(node)):
            budget.count(known[2])  # whoever walks the data meets all of it again
            return known[1]
        before = budget.nodes
        budget.count(1)
        budget.depth += 1
        check_depth(budget.depth)
        value: Any
        if kind is tuple:
            value = tuple(map(self.build, node))
        elif kind is list:
            value = self.keep(node, [])
            value.extend(map(self.build, node))
        elif kind is Pairs:
            value = self.fill(self.keep(node, {}), node)
        elif name := name_of(node):
            value = self.named(name)
        else:
            value = self.call(node)
        budget.depth -= 1
        self._built[id(node)] = (node, value, budget.nodes - before)
        return value

    def keep(self, node: Any, value: _T) -> _T:
        """Note a container before it is filled, so that its contents may refer back to it."""
        self._built[id(node)] = (node, value, 1)
        return value

    def args(self, call: Call) -> Any:
        return [self.build(arg) for arg in call.args]

    def fill(self, target: Any, pairs: list[Any]) -> Any:
        keys = [self.key(self.build(key), index) for index, key in enumerate(pairs[::2])]
        check_hashes(keys)
        for key, value in zip(keys, pairs[1::2], strict=True):
            before = self.budget.nodes
            target[key] = self.build(value)
            if (length := _length(key)) > _LONG:  # it is part of every path below it
                self.budget.spend(length * (self.budget.nodes - before))
        return target

    def key(self, value: Any, index: int) -> Any:
        """Put text for a key that is no longer hashable, such as an enum's member or an optimizer's parameter."""
        if type(value) is tuple:
            return tuple(self.key(item, index) for item in value)
        if isinstance(value, Placeholder) and type(member := value.get(0)) in (int, str) and len(value) == 2:
            return f"{type_name(value).rpartition('.')[2]}({member!r:.200})"
        return value if is_key(value) else f"#{index}"

    def named(self, name: str) -> Any:
        """Return what stands for a class or function itself."""
        return self.stand_in(name)

    def stand_in(self, name: str, fields: Any = ()) -> Placeholder:
        self.unknown.add(name)
        return Placeholder({TYPE: name, **dict(fields)})

    def call(self, call: Call) -> Any:
        if call.maker is opcodes.PERSISTENT:
            return self.persistent(self.build(call.args[0]))
        made, name = call, name_of(call.maker)
        if name == "copyreg.__newobj__":
            made = replace(call, maker=call.args[0], args=call.args[1:], bare=True)
        elif name == "copyreg._reconstructor":  # protocols 0 and 1 give a class, its built-in base and that one's value
            cls, _, value = call.args
            made = replace(call, maker=cls, args=(), bare=True)
            if type(value) is Pairs:
                made.pairs = [*value, *call.pairs]
            elif type(value) is list:
                made.items = [*value, *call.items]
            elif value is not None:
                made.args = value if type(value) is tuple else (value,)
        return self.instance(name if made is call else name_of(made.maker), made, call)

    def instance(self, name: str, made: Call, node: Call) -> Any:
        if name in RULES and (value := RULES[name](self, made)) is not NotImplemented:
            return value
        result = self.keep(node, self.stand_in(name or "builtins.object"))
        fields: dict[Any, Any] = dict(enumerate(map(self.build, [*made.args, *made.items])))
        for part in (self.build(made.kwargs), *state_parts(self.build(made.state))):
            fields.update(part if isinstance(part, dict) else {} if part is None else {"state": part})
        fields.pop(TYPE, None)
        if made.pairs:
            result._attributes = {**fields, TYPE: result.pop(TYPE)}
            return self.fill(result, made.pairs)
        result.update(fields)
        if isinstance(result.get("_modules"), dict) and isinstance(result.get("_parameters"), dict):
            self._as_state_dict(result)
        elif name.startswith("__torch__."):
            self._as_state_dict(result, scripted=True)
        elif name.endswith(".RunningMeanStd"):  # its arrays of no axes decay to scalars at the first update
            result.update(
                {key: np.asarray(v) for key in ("mean", "var") if isinstance(v := result.get(key), np.generic)}
            )
        return result

    def _as_state_dict(self, module: Placeholder, scripted: bool = False) -> None:
        """Leave a torch module with the entries of its `state_dict`. Its children have been through this already."""
        fields = module._attributes = dict(module)
        hidden = fields.get("_non_persistent_buffers_set") or ()
        groups = [fields] if scripted else [fields["_parameters"], fields.get("_buffers", {}), fields["_modules"]]
        module.clear()
        for name, value in [entry for group in groups for entry in group.items()]:
            fields.setdefault(name, value)
            if isinstance(value, Placeholder) and TYPE not in value and value is not module:
                self.budget.count(len(value))
                self.budget.spend(len(value) * len(name) + sum(map(len, value)))
                module.update({f"{name}.{key}": item for key, item in value.items()})
            elif isinstance(value, Lazy) and name not in hidden:
                module[name] = value


def state_parts(state: Any) -> tuple[Any, ...]:
    """Split the state of an object with slots, which is a pair of dicts."""
    if type(state) is tuple and len(state) == 2 and isinstance(state[0], dict | None) and isinstance(state[1], dict):
        return state
    return (state,)


def _length(key: Any) -> int:
    """Say roughly how long a key is as text."""
    return sum(map(_length, key)) if type(key) in (tuple, frozenset) else len(key) if type(key) in _TEXTS else 1


def is_key(value: Any) -> bool:
    return type(value).__hash__ is not None and not isinstance(value, Lazy | np.void)


def check_hashes(keys: list[Any]) -> None:
    if len(keys) > 1000 and max(Counter(map(hash, keys)).values()) > 1000:
        raise OverLimit("more keys of one dict or set share a hash than the limit of 1,000")

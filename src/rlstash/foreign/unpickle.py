"""The inert unpickler: it rebuilds data by a short list of rules, and puts placeholders for everything else.

A name in a file only ever selects a rule or one of the caller's classes. It is never imported or called.
"""

import os
import pathlib
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from rlstash.foreign import opcodes
from rlstash.foreign.files import File, Stream
from rlstash.foreign.limits import OverLimit, check_depth
from rlstash.foreign.opcodes import Call, Name, Pairs
from rlstash.foreign.values import TYPE, Lazy, Placeholder, owned, type_name

Rule = Callable[["Unpickler", Call], Any]
RULES: dict[str, Rule] = {}
INLINE: dict[str, Callable[["Unpickler", Call, Stream], Any]] = {}  # for objects whose bytes follow their state

_T = TypeVar("_T")
_SCALARS = {type(None), bool, int, float, str, bytes, bytearray}
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float)}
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
    check_depth(depth)
    if type(node) is not Call:
        return node.text if type(node) is Name else ""
    maker = name_of(node.maker, depth + 1)
    tool = _BY_VALUE.fullmatch(maker)
    match tool[1] if tool else maker, node.args:
        case (("_builtin_type" | "_load_type"), (str(name),)):
            return f"builtins.{name[:200]}"
        case (("subimport" | "_import_module"), (str(name), *_)):
            return name[:200].replace("numpy._core", "numpy.core").replace("_multiarray_umath", "multiarray")
        case (("_get_attr" | "builtins.getattr"), (owner, str(name), *_)) if type(owner) is Name or tool:
            return f"{_argument_name(node, owner, depth)}.{name[:200]}"
        case (("_make_skeleton_class" | "_create_type" | "_make_skeleton_enum"), (_, str(name), *_)):
            return f"__main__.{name[:200]}"
        case (("_create_namedtuple" | "collections.namedtuple"), (str(name), *_)):
            return f"__main__.{name[:200]}"
        case (("_rehydrate_skeleton_class" | "_class_setstate"), (skeleton, *_)):
            return _argument_name(node, skeleton, depth)
        case "persistent id", (("module", cls, *_),):  # torch's legacy format keeps a class with its source
            return _argument_name(node, cls, depth)
        case name, _ if name in _FUNCTIONS:
            return "builtins.function"
    return ""


def _argument_name(call: Call, argument: Any, depth: int) -> str:
    # Only a plain name may lead here, so that naming follows one branch of the graph and never two.
    return name_of(argument, depth + 1) if type(call.maker) is Name else ""


class Unpickler:
    """`classes` maps names to the classes that may be made for real. `unknown` collects the names of the rest."""

    def __init__(self, file: File, classes: Mapping[str, type] | None = None) -> None:
        self.file, self.budget, self.classes = file, file.budget, classes or {}
        self.unknown: set[str] = set()
        self.used: set[str] = set()
        self.persistent: Callable[[Any], Any] = lambda key: self.stand_in("persistent id", {0: key})
        self._built: dict[int, tuple[Any, Any, int]] = {}  # the node (which keeps its id taken), its value, its size

    def load_file(self) -> Any:
        with self.file.open() as stream:
            value = self.load(stream)
            stream.read(1)  # at the end of a compressed stream, this runs its checksum
            return value

    def load(self, stream: Stream) -> Any:
        def built(call: Call) -> None:
            if type(call.maker) is Name and call.maker.text in INLINE:
                self.used.add(call.maker.text)
                self.keep(call, INLINE[call.maker.text](self, call, stream))

        return self.build(opcodes.parse(self.file, stream, built))

    def build(self, node: Any) -> Any:
        kind, budget = type(node), self.budget
        if kind in _SCALARS:
            budget.nodes += 1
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
            value = self.classes.get(name) or self.stand_in(name)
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
        _check_hashes(keys)
        for key, value in zip(keys, pairs[1::2], strict=True):
            target[key] = self.build(value)
        return target

    def key(self, value: Any, index: int) -> Any:
        """Put text for a key that is no longer hashable, such as an enum's member or an optimizer's parameter."""
        if type(value) is tuple:
            return tuple(self.key(item, index) for item in value)
        if isinstance(value, Placeholder) and type(member := value.get(0)) in (int, str) and len(value) == 2:
            return f"{type_name(value).rpartition('.')[2]}({member!r:.200})"
        return f"#{index}" if isinstance(value, Lazy | np.void) or type(value).__hash__ is None else value

    def stand_in(self, name: str, fields: Any = ()) -> Placeholder:
        self.unknown.add(name)
        return Placeholder({TYPE: name, **dict(fields)})

    def call(self, call: Call) -> Any:
        name = name_of(call.maker)
        made = call
        if name in ("copyreg._reconstructor", "copyreg.__newobj__"):  # as protocols 0 and 1 spell an instance
            args = call.args[1:] if name == "copyreg.__newobj__" else call.args[2:] * (call.args[2] is not None)
            made = replace(call, maker=call.args[0], args=args, bare=True)
            if name_of(call.args[1] if name == "copyreg._reconstructor" else None) == "builtins.dict":
                made = replace(made, args=(), pairs=[*args[0], *call.pairs])
            name = name_of(made.maker)
        if call.maker is opcodes.PERSISTENT:
            return self.persistent(self.build(call.args[0]))
        if name in self.classes:
            return self._instance(call, made, self.classes[name])
        if name in RULES:
            self.used.add(name)
            return RULES[name](self, made)
        result = self.keep(call, self.stand_in(name or "builtins.object"))
        fields = dict(enumerate(map(self.build, [*made.args, *made.items])))
        for part in (self.build(made.kwargs), *_state_parts(self.build(made.state))):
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

    def _instance(self, node: Call, call: Call, cls: Any) -> Any:
        args, kwargs = owned(self.args(call)), self.build(call.kwargs) or {}
        result = self.keep(node, cls.__new__(cls, *args, **kwargs) if call.bare else cls(*args))
        for item in call.items:
            result.append(self.build(item))
        self.fill(result, call.pairs)
        state = self.build(call.state)
        if state is not None and hasattr(result, "__setstate__"):
            result.__setstate__(state)
        else:
            for fields in _state_parts(state):
                for name, value in (fields or {}).items():
                    object.__setattr__(result, name, value)
        return result


def _state_parts(state: Any) -> tuple[Any, ...]:
    """Split the state of an object with slots, which is a pair of dicts."""
    if type(state) is tuple and len(state) == 2 and isinstance(state[0], dict | None) and isinstance(state[1], dict):
        return state
    return (state,)


def _check_hashes(keys: list[Any]) -> None:
    if len(keys) > 1000 and max(Counter(map(hash, keys)).values()) > 1000:
        raise OverLimit("more keys of one dict or set share a hash than the limit of 1,000")


@rule("collections.OrderedDict", "collections.Counter", "collections.defaultdict", "builtins.dict")
@rule("flax.core.frozen_dict.FrozenDict")
def _mapping(reader: Unpickler, call: Call) -> Any:
    name, first = name_of(call.maker), call.args[0] if call.args else Pairs()
    result: Any = {"collections.OrderedDict": OrderedDict, "collections.Counter": Counter}.get(name, dict)()
    if name == "collections.defaultdict":
        factory, first = _FACTORIES.get(name_of(first)), first if name_of(first) else None
        result = defaultdict(factory) if factory else {}
        if not factory:
            reader.unknown.update([name_of(first)] if first else [])
    elif type(first) is Pairs:
        reader.fill(reader.keep(call, result), first)
    elif type(first) is list:  # Python 2 lists an OrderedDict's pairs
        reader.fill(reader.keep(call, result), [node for key, value in first for node in (key, value)])
    else:
        result.update(dict.items(reader.build(first)))
    if name.endswith("FrozenDict") and call.state:
        result.update(dict.items(_state_parts(reader.build(call.state))[-1]["_dict"]))
    return reader.fill(reader.keep(call, result), call.pairs)


@rule("builtins.set", "builtins.frozenset", "builtins.list", "builtins.tuple", "collections.deque", "torch.Size")
def _collection(reader: Unpickler, call: Call) -> Any:
    name = name_of(call.maker)
    first, maxlen = [*reader.args(call), (), None][:2] if call.args else ((), None)
    if not isinstance(first, list | tuple | set | frozenset):
        raise ValueError(f"a {name} is made of {type(first).__name__}")
    if name == "collections.deque":
        result = reader.keep(call, deque(first, None if maxlen == () else maxlen))
        result.extend(map(reader.build, call.items))
        return result
    items = [*first, *map(reader.build, call.items)]
    if name.endswith("set") and all(reader.key(item, 0) is item or _plain_key(item) for item in items):
        _check_hashes(items)
        return set(items) if name == "builtins.set" else frozenset(items)
    return tuple(items) if name in ("builtins.tuple", "torch.Size") else items


def _plain_key(value: Any) -> bool:
    return all(map(_plain_key, value)) if type(value) is tuple else type(value).__hash__ is not None


@rule("_codecs.encode", "builtins.bytes", "builtins.bytearray")
def _bytes(reader: Unpickler, call: Call) -> Any:
    text, *encoding = reader.args(call) or [b""]
    if encoding not in ([], ["latin1"], ["latin-1"]):
        raise ValueError("its pickle spells bytes in an encoding other than latin1")
    reader.budget.spend(len(text))
    return bytearray(as_bytes(text)) if name_of(call.maker) == "builtins.bytearray" else as_bytes(text)


@rule("builtins.complex")
def _complex(reader: Unpickler, call: Call) -> Any:
    return complex(*map(float, reader.args(call)))


@rule("argparse.Namespace", "types.SimpleNamespace")
def _namespace(reader: Unpickler, call: Call) -> Any:
    result = reader.keep(call, Namespace() if name_of(call.maker) == "argparse.Namespace" else SimpleNamespace())
    vars(result).update({str(key): value for key, value in (reader.build(call.state) or {}).items()})
    return result


_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")


@rule(*(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in _PATHS))
def _path(reader: Unpickler, call: Call) -> Any:
    name, parts = name_of(call.maker), reader.args(call)
    reader.budget.spend(100 * sum(map(len, parts)))
    if "Pure" not in name and ("Windows" in name) == (os.name == "nt"):
        return pathlib.Path(*parts)
    return pathlib.PureWindowsPath(*parts) if "Windows" in name else pathlib.PurePosixPath(*parts)

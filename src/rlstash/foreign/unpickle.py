"""The inert unpickler: it rebuilds data by a short list of rules, and puts placeholders for everything else.

A name in a file only ever selects a rule. It is never imported or called.
"""

import io
import pickle
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from rlstash.foreign import opcodes
from rlstash.foreign.files import InputFile, Stream
from rlstash.foreign.limits import OverLimit, check_depth
from rlstash.foreign.opcodes import Call, Name, Pairs
from rlstash.foreign.values import TYPE, Lazy, Placeholder, attributes_of, is_state_dict, short_name, type_name

Rule = Callable[["Unpickler", Call], Any]
RULES: dict[str, Rule] = {}
INLINE: dict[str, Callable[["Unpickler", Call, Stream], Any]] = {}  # for objects whose bytes follow their state

_T = TypeVar("_T")
_TEXTS = (str, bytes, bytearray)
_SCALARS = {type(None), bool, int, float, *_TEXTS}
_LONG_TEXT = 100  # a longer text is charged each time that it is used
_INT_BITS_PER_VALUE = 512  # hashing a long int takes long, so it counts as several values
_MAX_EQUAL_HASHES = 1000
_LEVELS_OF_AN_ARRAY = 10  # a pickle spells one as calls within calls, which are no nesting of the data
_MAX_NAME_LENGTH = 200
_MAX_NAME_DEPTH = 3  # calls within calls that spell one name
# The helpers with which cloudpickle and dill store a class or function by value.
_BY_VALUE = re.compile(r"(?:.*\.)?(?:cloudpickle|cloudpickle_fast|_dill)\.(\w+)")
_FUNCTIONS = {"_make_function", "_fill_function", "_make_skel_func", "_create_function"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Have a function rebuild the calls of these names. It may return `NotImplemented`, for a placeholder."""

    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


def loads(file: InputFile, data: bytes | str | None = None) -> Any:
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
    if type(node) is Name:
        return node.text
    if type(node) is not Call or depth > _MAX_NAME_DEPTH:
        return ""
    maker = name_of(node.maker, depth + 1)
    if helper := _BY_VALUE.fullmatch(maker):
        maker = helper[1]
    match maker, node.args:
        case (("_get_attr" | "builtins.getattr"), (owner, str(name), *_)) if helper or type(owner) is Name:
            return f"{name_of(owner, depth + 1)}.{name[:_MAX_NAME_LENGTH]}"
        case (("_rehydrate_skeleton_class" | "_class_setstate"), (cls, *_)):
            return name_of(cls, depth + 1)
        case "persistent id", (("module", cls, *_),):  # torch's legacy format keeps a class with its source
            return name_of(cls, depth + 1)
    return _name_in_arguments(maker, node.args)


def _name_in_arguments(maker: str, args: tuple[Any, ...]) -> str:
    match maker, args:
        case (("_builtin_type" | "_load_type"), (str(name),)):
            return "builtins." + name[:_MAX_NAME_LENGTH].removesuffix("Type").lower()
        case (("subimport" | "_import_module"), (str(name), *_)):
            module = name[:_MAX_NAME_LENGTH]
            return module.replace("numpy._core", "numpy.core").replace("_multiarray_umath", "multiarray")
        case (("_make_skeleton_class" | "_create_type" | "_make_skeleton_enum"), (_, str(name), *_)):
            return "__main__." + name[:_MAX_NAME_LENGTH]
        case (("_create_namedtuple" | "builtins.type" | "builtins.class"), (str(name), _, _, *_)):
            return "__main__." + name[:_MAX_NAME_LENGTH]
    return "builtins.function" if maker in _FUNCTIONS else ""


class Unpickler:
    """The second half: from the graph that `opcodes.parse` gives, to data.

    A node is an element of that graph: a scalar, a tuple, a list, `Pairs`, a `Name` or a `Call`.
    """

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.budget = file.budget
        self.unknown: set[str] = set()  # the names that became placeholders
        self.has_inline_arrays = False
        self.persistent: Callable[[Any], Any] = lambda key: self.stand_in("persistent id", {0: key})
        # By a node's id: the node (which keeps its id taken), its value, and how many values that holds.
        self._built: dict[int, tuple[Any, Any, int]] = {}

    def load_file(self) -> Any:
        return self.load_all(most=1)[0]

    def load_all(self, most: int | None = None) -> list[Any]:
        """Return the values of several `dump` calls on one file. Those of protocols 0 and 1 have no mark to go by."""
        with self.file.open() as raw, io.BufferedReader(raw) as stream:  # type: ignore[type-var]
            values = [self.load(stream)]
            # At the end of a compressed stream, the peek runs its checksum.
            while stream.peek(1).startswith(pickle.PROTO) and len(values) != most:
                values.append(self.load(stream))
            if most is None:
                self.file.warn_of_rest(stream)
            return values

    def load(self, stream: Stream) -> Any:
        def read_inline(call: Call) -> None:
            if type(call.maker) is Name and call.maker.text in INLINE:
                self.has_inline_arrays = True
                self.keep(call, INLINE[call.maker.text](self, call, stream))

        return self.build(opcodes.parse(self.file, stream, on_state=read_inline))

    def build(self, node: Any) -> Any:
        """Return the value of a node."""
        kind = type(node)
        budget = self.budget
        if kind in _SCALARS:
            extra = node.bit_length() // _INT_BITS_PER_VALUE if kind is int else 0
            budget.count(1 + extra)
            if kind in _TEXTS and len(node) > _LONG_TEXT:
                self._note_long_text(node)
            return node
        value: Any
        if known := self._built.get(id(node)):
            _, value, size = known
            budget.count(size)  # whoever walks the data meets all of it again
            return value
        before = budget.nodes
        budget.count(1)
        budget.depth += 1
        check_depth(budget.depth - _LEVELS_OF_AN_ARRAY)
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

    def _note_long_text(self, text: str | bytes | bytearray) -> None:
        if id(text) in self._built:  # whoever stores the data copies it each time
            self.budget.spend(len(text))
        self.keep(text, text)

    def keep(self, node: Any, value: _T) -> _T:
        """Note a container before it is filled, so that its contents may refer back to it."""
        self._built[id(node)] = (node, value, 1)
        return value

    def args(self, call: Call) -> Any:
        return [self.build(arg) for arg in call.args]

    def fill(self, target: Any, pairs: list[Any]) -> Any:
        """Put the values of the nodes key, value, key, value... into `target`, and return it."""
        keys = [self.key(self.build(key), index) for index, key in enumerate(pairs[::2])]
        check_hashes(keys)
        for key, value in zip(keys, pairs[1::2], strict=True):
            before = self.budget.nodes
            target[key] = self.build(value)
            length = _length(key)
            if length > _LONG_TEXT:  # it is part of every path below it
                self.budget.spend(length * (self.budget.nodes - before))
        return target

    def key(self, value: Any, index: int) -> Any:
        """Put text for a key that is no longer hashable, such as an enum's member or an optimizer's parameter."""
        if type(value) is tuple:
            return tuple(self.key(item, index) for item in value)
        if isinstance(value, Placeholder) and len(value) == 2 and type(value.get(0)) in (int, str):
            member = repr(value[0])[:_MAX_NAME_LENGTH]  # an enum's member has its type and this one argument
            return f"{short_name(type_name(value))}({member})"
        return value if is_key(value) else f"#{index}"

    def named(self, name: str) -> Any:
        """Return what stands for a class or function itself."""
        return self.stand_in(name)

    def stand_in(self, name: str, fields: Any = ()) -> Placeholder:
        self.unknown.add(name)
        return Placeholder({TYPE: name, **dict(fields)})

    def call(self, node: Call) -> Any:
        if node.maker is opcodes.PERSISTENT:
            return self.persistent(self.build(node.args[0]))
        name = name_of(node.maker)
        if name in _COPYREG:
            call = _COPYREG[name](node)
            return self.instance(name_of(call.maker), call, node)
        return self.instance(name, node, node)

    def instance(self, name: str, call: Call, node: Call) -> Any:
        """Return the object that `call` makes. The graph refers to it as `node`, which may be copyreg's spelling."""
        if name in RULES:
            value = RULES[name](self, call)
            if value is not NotImplemented:
                return value
        result = self.keep(node, self.stand_in(name or "builtins.object"))
        fields: dict[Any, Any] = dict(enumerate(map(self.build, [*call.args, *call.items])))
        kwargs = self.build(call.kwargs)
        state, slots = state_parts(self.build(call.state))
        for part in (kwargs, state, slots):
            if isinstance(part, dict):
                fields.update(part)
            elif part is not None:
                fields["state"] = part
        fields.pop(TYPE, None)
        if call.pairs:  # a subclass of dict
            fields[TYPE] = result.pop(TYPE)
            attributes_of(result).update(fields)
            return self.fill(result, call.pairs)
        result.update(fields)
        self._tidy(name, result)
        return result

    def _tidy(self, name: str, placeholder: Placeholder) -> None:
        """Give the placeholders of a few well-known classes the form that their users expect."""
        parameters = placeholder.get("_parameters")
        children = placeholder.get("_modules")
        if isinstance(parameters, dict) and isinstance(children, dict):
            self._as_state_dict(placeholder, [parameters, placeholder.get("_buffers", {}), children])
        elif name.startswith("__torch__."):  # TorchScript keeps all three as plain fields
            self._as_state_dict(placeholder, [dict(placeholder)])
        elif name.endswith(".RunningMeanStd"):  # its arrays of no axes decay to scalars at the first update
            for key in ("mean", "var"):
                if isinstance(placeholder.get(key), np.generic):
                    placeholder[key] = np.asarray(placeholder[key])

    def _as_state_dict(self, module: Placeholder, groups: list[dict[Any, Any]]) -> None:
        """Leave a torch module with the entries of its `state_dict`. Its children have been through this already."""
        attributes = attributes_of(module)
        attributes.update(module)
        module.clear()
        not_saved = attributes.get("_non_persistent_buffers_set") or ()
        entries = [entry for group in groups for entry in group.items()]
        for name, value in entries:
            attributes.setdefault(name, value)
            if is_state_dict(value) and value is not module:
                self._add_child(module, name, value)
            elif isinstance(value, Lazy) and name not in not_saved:
                module[name] = value

    def _add_child(self, module: Placeholder, name: str, child: Placeholder) -> None:
        self.budget.count(len(child))
        self.budget.spend(len(child) * len(name) + sum(map(len, child)))  # the new names
        module.update({f"{name}.{key}": item for key, item in child.items()})


def _from_newobj(node: Call) -> Call:
    return replace(node, maker=node.args[0], args=node.args[1:], skips_init=True)


def _from_reconstructor(node: Call) -> Call:
    """Protocols 0 and 1 give a class, its built-in base, and the object's value as that base."""
    cls, _, value = node.args
    call = replace(node, maker=cls, args=(), skips_init=True)
    if type(value) is Pairs:
        call.pairs = [*value, *node.pairs]
    elif type(value) is list:
        call.items = [*value, *node.items]
    elif type(value) is tuple:
        call.args = value
    elif value is not None:
        call.args = (value,)
    return call


# copyreg's ways to spell an object, and how each becomes a call of the object's own class.
_COPYREG = {"copyreg.__newobj__": _from_newobj, "copyreg._reconstructor": _from_reconstructor}


def state_parts(state: Any) -> tuple[Any, dict[str, Any] | None]:
    """Return an object's own state, and its slots. With slots, the pickled state is a pair of dicts."""
    if type(state) is tuple and len(state) == 2:
        fields, slots = state
        if isinstance(fields, dict | None) and isinstance(slots, dict):
            return fields, slots
    return state, None


def _length(key: Any) -> int:
    """Say roughly how long a key is as text."""
    if type(key) in _TEXTS:
        return len(key)
    if type(key) in (tuple, frozenset):
        return sum(map(_length, key))
    return 1


def is_key(value: Any) -> bool:
    return type(value).__hash__ is not None and not isinstance(value, Lazy | np.void)


def check_hashes(keys: list[Any]) -> None:
    """Keys that share a hash take quadratic time to insert."""
    if len(keys) > _MAX_EQUAL_HASHES and max(Counter(map(hash, keys)).values()) > _MAX_EQUAL_HASHES:
        raise OverLimit(f"more keys of one dict or set share a hash than the limit of {_MAX_EQUAL_HASHES:,}")

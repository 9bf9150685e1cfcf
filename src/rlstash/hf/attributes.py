"""All else that a trainer leads to: its attributes, its callbacks', and the variables of the user's functions.

They become left-out parts, so a save stores those that training changed, and names what it cannot.
That walk must not enter the libraries' machinery, such as a tokenizer. So whatever holds any is opened here, and its
entries are parts of their own, with names such as `trainer.data_collator.generator`.
"""

import functools
import os
import sys
from collections import Counter
from collections.abc import Iterable
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import DataLoader

from rlstash.errors import is_users_file
from rlstash.script import bytecode
from rlstash.script.reach import is_beside_its_metadata
from rlstash.script.variables import Attribute, Cell, Global, Variable, values_of
from rlstash.tree import adapters, digests
from rlstash.tree.adapter import attributes, set_attributes
from rlstash.tree.nodes import SCALARS
from rlstash.tree.registry import is_service
from rlstash.tree.targets import adapter_outside

_MACHINERY_PACKAGES = frozenset({"accelerate", "datasets", "pyarrow", "tokenizers", "vllm"})
_LIBRARIES = _MACHINERY_PACKAGES | {"transformers", "trl", "peft", "torch", "huggingface_hub"}
_MACHINERY_CLASSES = (
    *("PreTrainedTokenizerBase", "ProcessorMixin", "FeatureExtractionMixin", "ImageProcessingMixin"),
    *("CallbackHandler", "TrainerControl", "TrainerMemoryTracker"),
)
_REPORTING_CALLBACKS = "ProgressCallback", "NotebookProgressCallback", "RichProgressCallback"
# The step whose weights vLLM has. A new engine has none of them.
_OF_VLLM = "_last_loaded_step", "vllm_generation"
_SET_BEFORE_EACH_USE = ("gather_function",)
_MADE_BY_TRAINING = "machinery that training made"  # no resume finds anything by this name
_PROCESS_ID = "the id of the process"
_SAME_AS = "the same as"
_MOST_ITEMS = 1000  # a longer container is data


class Trainer:
    """Stands for the trainer, or for a group of its parts, in the state. Its methods leave everything out."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Attributes:
    """Make it when training has begun, and no step was taken.

    Args:
        stored: what the state holds in any case, by name.
        hooked: the names of the trainer's methods that have hooks.
    """

    def __init__(self, trainer: Any, stored: dict[str, Any], hooked: Iterable[str]) -> None:
        self.parts = Trainer()
        self._skipped = {f"trainer.{name}" for name in (*hooked, *_OF_VLLM, *_SET_BEFORE_EACH_USE)}
        self._opened: dict[str, Any] = {}
        self._variables: dict[str, Variable] = {}
        self._by_name: dict[str, Any] = {_PROCESS_ID: os.getpid()}  # a part that is one of these is stored as its name
        self._names: dict[int, str] = {}  # by id: of what is opened, of machinery and of functions
        self._classes: set[type] = set()
        self._given: dict[str, Any] = {}

        roots = {"trainer": trainer, "trainer.state": trainer.state, "trainer.args": trainer.args}
        roots |= _callbacks_of(trainer)
        for name, root in (roots | stored).items():
            if root is not None:
                self._name(name, root)
        for name, root in roots.items():
            self._open(name, root)
        vars(self.parts).update({name: Trainer() for name in self._opened})  # some have no attribute yet
        self.gather()

    def gather(self) -> None:
        """Bring `parts` up to date, for a save."""
        values = values_of(self._variables)
        for prefix, holder in self._opened.items():
            values |= {f"{prefix}.{key}": value for key, value in _entries(holder).items()}
        self._given = {name: self._part(name, value) for name, value in values.items() if name not in self._skipped}
        for group in vars(self.parts).values():
            vars(group).clear()
        for name, part in self._given.items():  # a part that cannot come back may hold back others of its group
            prefix, _, key = name.rpartition(".")
            vars(vars(self.parts).setdefault(prefix, Trainer()))[key] = part

    def _part(self, name: str, value: object) -> object:
        if id(value) in self._names:
            return _SAME_AS, self._names[id(value)]
        if type(value) is int and value == os.getpid() and name.endswith("pid"):  # it is there to notice a fork
            return _SAME_AS, _PROCESS_ID
        is_a_container = type(value) in (list, tuple, dict)
        if _is_machinery(value) or (is_a_container and any(map(_is_machinery, _entries(value).values()))):
            return _SAME_AS, _MADE_BY_TRAINING
        return value

    def beyond_reach(self) -> list[str]:
        """Return the names of the parts that no resume can make, as they were last gathered."""
        return [name for name, part in self._given.items() if _name_in(part) == _MADE_BY_TRAINING]

    def put_back(self) -> list[str]:
        """Hand out what a resume has put into `parts`. Return the names of those that cannot go back."""
        groups = vars(self.parts).items()
        restored = {f"{prefix}.{key}": part for prefix, group in groups for key, part in vars(group).items()}
        changed = {name: part for name, part in restored.items() if self._given.get(name, self) is not part}
        lost = [name for name, part in changed.items() if not self._set(name, part)]
        for name in reversed(self._given):
            prefix, _, key = name.rpartition(".")
            if name not in restored and prefix in self._opened:
                _remove(self._opened[prefix], key)
        return lost

    def digest(self, *prefixes: str) -> bytes:
        """Return a digest of the parts whose names begin so, as they were last gathered."""
        parts = {name: part for name, part in self._given.items() if name.startswith(prefixes)}
        return digests.digest(parts, stops_at=_is_model).value

    def _set(self, name: str, part: Any) -> bool:
        if (other := _name_in(part)) is not None:
            if other not in self._by_name:
                return False
            part = self._by_name[other]
        if name in self._variables:
            self._variables[name].set(part)
            return True
        prefix = max((each for each in self._opened if name.startswith(f"{each}.")), key=len, default=None)
        return prefix is not None and _put(self._opened[prefix], name.removeprefix(f"{prefix}."), part)

    # Looking at the fresh trainer

    def _name(self, name: str, value: object) -> None:
        self._names[id(value)] = name
        self._by_name[name] = value

    def _open(self, name: str, holder: Any) -> None:
        self._opened[name] = holder
        self._visit_class(type(holder))
        for key, value in _entries(holder).items():
            if f"{name}.{key}" not in self._skipped:
                self._visit(f"{name}.{key}", value)

    def _visit(self, name: str, value: Any) -> None:
        if type(value) in SCALARS or id(value) in self._names:
            return
        if isinstance(value, FunctionType | MethodType | functools.partial):
            self._name(name, value)
            self._visit_function(name, value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif _is_machinery(value):
            self._name(name, value)
        elif self._must_be_opened(value, set()):
            self._name(name, value)
            self._open(name, value)

    def _must_be_opened(self, value: Any, seen: set[int]) -> bool:
        if type(value) in SCALARS or id(value) in seen:
            return False
        seen.add(id(value))
        if id(value) in self._names or isinstance(value, FunctionType | MethodType | functools.partial):
            return True
        if _is_machinery(value):
            return True
        self._visit_class(type(value))
        return any(self._must_be_opened(each, seen) for each in _entries(value).values())

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if base in self._classes or issubclass(base, Enum):
                continue
            self._classes.add(base)
            methods = [getattr(each, "__func__", each) for each in vars(base).values()]
            if not _is_users_class(base, methods):
                continue
            for key, value in vars(base).items():
                if not key.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__"):
                    self._add(f"{base.__qualname__}.{key}", Attribute(base, key))
            for method in methods:
                if isinstance(method, FunctionType):
                    self._visit(method.__qualname__, method)

    def _visit_function(self, name: str, function: Any) -> None:
        if isinstance(function, MethodType):
            self._visit_held(f"{name}.self", function.__self__)
            self._visit(f"{name}.function", function.__func__)
        elif isinstance(function, functools.partial):
            for key, value in (("function", function.func), *enumerate(function.args), *function.keywords.items()):
                self._visit_held(f"{name}.{key}", value)
        elif _is_users(function.__globals__.get("__name__"), function.__code__.co_filename):
            code = function.__code__
            self._open(name, function)
            self._visit_held(f"{name}.defaults", function.__defaults__)
            mentions = bytecode.mentions(code)
            self._add_globals(function.__globals__, mentions.globals, mentions.names)
            for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._add(f"{name}.{key}", Cell(cell, key, name))
        else:
            self._visit(f"{name}.wrapped", getattr(function, "__wrapped__", None))

    def _add_globals(self, namespace: dict[str, Any], keys: Iterable[str], mentioned: Iterable[str]) -> None:
        """For one of the user's modules among them, also those of its own that the function may name."""
        for key in sorted(keys):
            self._add(f"{namespace.get('__name__')}.{key}", Global(namespace, key))
            module = namespace.get(key)
            if type(module) is ModuleType and _is_users(module.__name__, vars(module).get("__file__")):
                remaining = set(mentioned) - {key}
                self._add_globals(vars(module), remaining.intersection(vars(module)), remaining)

    def _visit_held(self, name: str, value: object) -> None:
        """For what a function holds, and no name leads to. It can be filled, but not replaced."""
        if type(value) not in SCALARS and id(value) not in self._names and not _is_model(value):
            self._open(name, (value,))

    def _add(self, name: str, variable: Variable) -> None:
        if variable in self._variables.values():
            return
        while name in self._variables:
            name += "'"
        self._variables[name] = variable
        for value in values_of({name: variable}).values():
            self._visit(name, value)


def _name_in(part: Any) -> str | None:
    """Return the name that stands for a value, if the part is one."""
    is_a_pair = type(part) is tuple and len(part) == 2 and type(part[0]) is str
    return part[1] if is_a_pair and part[0] == _SAME_AS else None


def _callbacks_of(trainer: Any) -> dict[str, Any]:
    """Those that only report go on as the script has made them, with their bars and connections."""
    named = {}
    counts: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        cls = type(callback)
        if cls.__name__ not in _REPORTING_CALLBACKS and not _is_machinery(callback):
            counts[cls.__name__] += 1
            number = f"#{counts[cls.__name__]}" if counts[cls.__name__] > 1 else ""
            named[f"callbacks.{cls.__name__}{number}"] = callback
    return named


def _is_machinery(value: object) -> bool:
    cls: type = type(value)
    return cls not in SCALARS and _is_machinery_class(cls)


@functools.lru_cache(maxsize=1024)
def _is_machinery_class(cls: type) -> bool:
    if not _MACHINERY_PACKAGES.isdisjoint(adapters.packages(cls)) or hasattr(cls, "__rlstash_reference__"):
        return True
    if adapters.is_a(cls, "transformers", "TrainerCallback") and cls.__module__.startswith("transformers.integrations"):
        return True
    return cls is DataLoader or adapters.is_a(cls, "transformers", *_MACHINERY_CLASSES)


def _is_users_class(cls: type, methods: list[Any]) -> bool:
    files = [each.__code__.co_filename for each in methods if isinstance(each, FunctionType)]
    files = [file for file in files if not file.startswith("<string>")]  # a dataclass's are generated
    if module_file := getattr(sys.modules.get(cls.__module__), "__file__", None):
        files = [module_file]
    return cls.__module__ == "__main__" or any(_is_users(cls.__module__, file) for file in files)


def _is_users(module: object, file: str | None) -> bool:
    """A library is none of the user's code, also if it runs from a clone or from a folder of any name."""
    package = str(module).partition(".")[0]
    if package in _LIBRARIES or not file or not is_users_file(file):
        return False
    return not is_beside_its_metadata(package, file)


def _is_model(value: object) -> bool:
    adapter = adapter_outside(value)
    return adapter is not None and adapter.is_model


# The entries of what can be opened


def _entries(holder: Any) -> dict[str, Any]:
    if isinstance(holder, FunctionType):
        return dict(vars(holder))
    if is_service(type(holder)):
        return {}
    if type(holder) in (list, tuple, dict):
        if len(holder) > _MOST_ITEMS:
            return {}
        return {str(key): value for key, value in (holder.items() if type(holder) is dict else enumerate(holder))}
    adapter = adapter_outside(holder)
    is_plain = adapter is not None and (adapter.is_ordinary or adapter.has_own_methods) and not adapter.is_model
    return attributes(holder, adapter.skip) if adapter is not None and is_plain else {}


def _put(holder: Any, key: str, value: object) -> bool:
    if type(holder) is dict:
        holder[_own_key(holder, key)] = value
    elif type(holder) is list and key.isdigit():
        holder[int(key) : int(key) + 1] = [value]
    elif type(holder) in (list, tuple) or "." in key:
        return key in _entries(holder) and digests.digest(_entries(holder)[key]) == digests.digest(value)
    else:
        set_attributes(holder, {key: value})
    return True


def _remove(holder: Any, key: str) -> None:
    if type(holder) is dict:
        del holder[_own_key(holder, key)]
    elif type(holder) is list:
        del holder[int(key)]
    elif key in _entries(holder):
        object.__delattr__(holder, key)


def _own_key(table: dict[Any, Any], key: str) -> Any:
    return next((each for each in table if str(each) == key), key)

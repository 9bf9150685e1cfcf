"""The variables that a loop uses without naming them: those of the user's functions and classes that it leads to."""

import functools
import gc
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodWrapperType, ModuleType, TracebackType
from typing import Any

import numpy as np

from rlstash.errors import is_users_file
from rlstash.script import bytecode
from rlstash.script.scopes import Scope
from rlstash.script.variables import Attribute, Cell, Global, Held, Variable
from rlstash.tree import functions
from rlstash.tree.nodes import SCALARS
from rlstash.tree.registry import is_service

_DEAD_ENDS = FrameType, TracebackType, GeneratorType, CodeType
_MOST_CALLABLES = 1000  # in one container
_MOST_PARTS = 2000  # of a long container, whose items are much alike
_MOST_OBJECTS = 200_000  # from one variable, the nearest first


@dataclass
class Leads:
    """What one variable's value leads to, short of other variables."""

    name: str  # of that variable
    variables: list[Variable]
    assigned: set[Variable] = field(default_factory=set)  # those of them that a function rebinds
    owners: list[Any] = field(default_factory=list)  # the user's modules, classes and functions
    objects: set[int] = field(default_factory=set)


class Reach:
    """It serves one look at the script, during which no variable changes."""

    def __init__(self, scopes: list[Scope]) -> None:
        self._scopes = scopes
        self._loop_modules = {str(scope.frame.f_globals.get("__name__")) for scope in scopes}
        self._names = {name for scope in scopes for name in bytecode.mentions(scope.code).names}
        self._leads: dict[Variable, Leads] = {}

    def variables_from(self, start: Iterable[Variable]) -> list[Variable]:
        """Return those, and all that they lead to, in an order that is the same at each start."""
        found = list(dict.fromkeys(start))
        seen = set(found)
        names_known = -1
        while names_known != len(self._names):  # a function that was met may name more attributes
            names_known = len(self._names)
            owners_seen: set[int] = set()
            for variable in found:  # grows as it goes
                leads = self.leads(variable)
                for each in (*leads.variables, *self._attributes(leads.owners, owners_seen)):
                    if each not in seen:
                        seen.add(each)
                        found.append(each)
        return found

    def leads(self, variable: Variable) -> Leads:
        if variable not in self._leads:
            value = variable.get()
            leads = self._leads[variable] = Leads(variable.names[0], list(_held_by(value, variable.names[0])))
            level = [value]
            while level and len(leads.objects) < _MOST_OBJECTS:
                if "getattr" in self._names:  # as in getattr(algorithms, args.algorithm)
                    self._names.update(each for each in level if type(each) is str and each.isidentifier())
                level = [each for each in level if type(each) not in SCALARS and _is_new(each, leads.objects)]
                level = [inner for each in level for inner in self._inside(each, leads)]
        return self._leads[variable]

    def _inside(self, value: Any, leads: Leads) -> Iterable[Any]:
        cls = type(value)
        if cls is FunctionType:
            return self._inside_function(value, leads)
        if issubclass(cls, ModuleType):
            if self._is_users(object.__getattribute__(value, "__dict__")):
                leads.owners.append(value)
            return ()
        if issubclass(cls, type):
            return self._inside_class(value, leads)
        is_a_namespace = cls is dict and "__builtins__" in value
        if is_a_namespace or cls in _DEAD_ENDS or is_service(cls) or hasattr(cls, "__rlstash_reference__"):
            return ()
        parts = gc.get_referents(value)
        del parts[_MOST_PARTS // 2 : -_MOST_PARTS // 2]
        return parts

    def _inside_function(self, function: FunctionType, leads: Leads) -> list[Any]:
        if not self._is_users(function.__globals__):  # but it may wrap one of the user's
            return [function.__closure__, function.__defaults__, vars(function)]
        code = function.__code__
        mentions = bytecode.mentions(code)
        self._names |= mentions.names
        variables: list[Variable] = [Global(function.__globals__, name) for name in mentions.globals]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            own = [local for scope in self._scopes if (local := scope.local_in(cell, name))]
            variables.append(own[0] if own else Cell(cell, name, leads.name))
        leads.assigned.update(each for each in variables if each.key in mentions.assigned)
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": (function.__kwdefaults__ or {}).values()}
        for name, values in defaults.items():
            if not SCALARS.issuperset(map(type, values or ())):
                variables.append(Attribute(function, name))
        leads.variables += variables
        leads.owners.append(function)
        return [vars(function).get("__wrapped__"), *map(sys.modules.get, mentions.imports)]

    def _inside_class(self, cls: type, leads: Leads) -> list[Any]:
        name = str(getattr(cls, "__module__", ""))
        if name not in self._loop_modules and not self._is_users(getattr(sys.modules.get(name), "__dict__", {})):
            return []
        leads.owners.append(cls)
        attributes = [each for name, each in vars(cls).items() if not name.startswith("__annotate")]  # Python 3.14's
        return [*cls.__bases__, *filter(_is_method, attributes)]

    def _attributes(self, owners: list[Any], seen: set[int]) -> Iterator[Variable]:
        """Yield those whose names the user's code mentions."""
        for owner in owners:
            names = sorted(self._names.intersection(vars(owner))) if _is_new(owner, seen) else []
            yield from (attribute_of(owner, name) for name in names if self.may_be_state(owner, name))

    def may_be_state(self, owner: Any, name: str) -> bool:
        if name not in self._names or name.startswith("__"):
            return False
        return isinstance(owner, ModuleType) or not _is_method(vars(owner).get(name))

    def _is_users(self, module: Mapping[str, Any]) -> bool:
        """The package that holds the loop is the user's, also if it is installed."""
        package = str(module.get("__name__")).partition(".")[0]
        if any(package == name.partition(".")[0] for name in (*self._loop_modules, "__main__")):
            return True
        file = module.get("__file__") or next(iter(module.get("__path__") or ()), None)
        return isinstance(file, str) and is_users_file(file) and not is_beside_its_metadata(package, file)


@functools.lru_cache(maxsize=4096)
def is_beside_its_metadata(package: str, file: str) -> bool:
    """Say whether it is installed in a folder of any name, as by `pip install --target`."""
    return any(any(folder.parent.glob("*.dist-info")) for folder in Path(file).parents if folder.name == package)


def attribute_of(owner: Any, name: str) -> Variable:
    return Global(vars(owner), name) if isinstance(owner, ModuleType) else Attribute(owner, name)


def _is_new(value: object, seen: set[int]) -> bool:
    known = len(seen)
    seen.add(id(value))
    return len(seen) > known


def _is_method(attribute: object) -> bool:
    return hasattr(type(attribute), "__get__")


def _held_by(value: Any, name: str, depth: int = 0) -> Iterator[Held]:
    """Yield the objects behind `step = env.step` or `partial(act, rng)`, also in a wrapper or a container."""
    if type(value) is functools.partial:
        yield from _held_by(value.func, name, depth)
        for key, argument in (*enumerate(value.args), *value.keywords.items()):
            if type(argument) not in SCALARS:
                yield Held(argument, f"{name}.{key}")
    elif type(value) is MethodWrapperType:  # such as a generator's `__next__`
        yield Held(value.__self__, f"{name}.self")
    elif (owner := functions.owner_of(value)) is not None:
        is_global_generator = owner is functions.owner_of(random.gauss) or owner is functions.owner_of(np.random.rand)
        if not is_global_generator:
            yield Held(owner, f"{name}.self")
    elif depth < 3 and type(value) in (list, tuple, dict) and len(value) <= _MOST_CALLABLES:
        for key, item in enumerate(value.values() if type(value) is dict else value):
            yield from _held_by(item, f"{name}.{key}", depth + 1)
    elif depth < 3 and callable(value) and type(value).__dictoffset__ and not isinstance(value, type):
        yield from _held_by(vars(value).get("__wrapped__"), name, depth + 1)

"""Where a class's attributes get their values: from the constructor's arguments, or from chance.

Two processes can start with different values though nobody edited the script: an unseeded goal, a maze that `reset`
draws. The values alone cannot tell that from an edit, so this reads the class's bytecode. It runs none of it.
"""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

# What a statement mentions if its result depends on a seed: a generator, or the first weights or observation.
_RANDOM = frozenset(
    {"random", "np_random", "_np_random", "rng", "_rng", "default_rng", "RandomState", "Random", "urandom", "seed"}
    | {"rand", "randn", "randint", "randrange", "randperm", "rand_like", "randn_like", "uniform", "normal", "gauss"}
    | {"integers", "choice", "choices", "shuffle", "permutation", "sample", "rsample"}
    | {"reset", "_last_obs", "parameters", "get_parameters", "state_dict", "predict", "get_attr", "env_method"}
)
_PROCESS = frozenset(
    {"time", "time_ns", "perf_counter", "monotonic", "now", "strftime", "getpid", "gethostname", "id", "hash"}
    | {"uuid1", "uuid4", "mkdtemp", "mkstemp"}
)
_CONSTRUCTORS = ("__init__", "__post_init__")
_STATEMENT_ENDS = ("STORE_", "POP_TOP", "RETURN_", "RAISE_")
_CHANGES_IN_PLACE = ("STORE_SUBSCR", "STORE_SLICE", "POP_TOP")


class Origins(NamedTuple):
    """Names of attributes."""

    parameters: frozenset[str]  # of the constructors, without leading underscores
    given: frozenset[str]  # made from the constructor's arguments
    random: frozenset[str]
    filled_at_random: frozenset[str]  # perhaps, if it is a container
    of_process: frozenset[str]  # made from the clock, the process's id or the like
    assigned_later: frozenset[str]  # by the methods that run before the first rollout
    filled_later: frozenset[str]  # which those methods may change in place


class _Made(NamedTuple):
    assigned: frozenset[str]
    filled: frozenset[str]


class _Statement(NamedTuple):
    reads: frozenset[str]  # variables, attributes and globals alike
    assigns: frozenset[str]
    fills: frozenset[str]  # what it may change in place


@functools.lru_cache(maxsize=1024)
def origins(cls: type, starters: tuple[str, ...] | None) -> Origins:
    """`starters` names the methods that SB3 has called by the first rollout. None means that any may have run."""
    methods = _methods(cls)
    constructors = [function for name in _CONSTRUCTORS for function in reversed(methods.get(name, []))]  # bases first
    parameters = {name for function in constructors for name in _parameters(function)}
    names = sorted(methods.keys() - _CONSTRUCTORS) if starters is None else starters
    later = _with_callees([function for name in names for function in methods.get(name, ())], methods)
    later_statements = [statement for function in later for statement in _statements(function.__code__)]
    first = _with_callees(constructors + later, methods)
    random = _made_from(_RANDOM, first, methods)
    return Origins(
        parameters=frozenset(name.lstrip("_") for name in parameters),
        given=_made_from(parameters, constructors, methods).assigned,
        random=random.assigned,
        filled_at_random=random.filled,
        of_process=_made_from(_PROCESS - parameters, first, methods).assigned,
        assigned_later=frozenset(name for statement in later_statements for name in statement.assigns),
        filled_later=frozenset(name for statement in later_statements for name in statement.fills),
    )


def _methods(cls: type) -> dict[str, list[FunctionType]]:
    found: dict[str, list[FunctionType]] = {}
    for base in cls.__mro__:
        for name, value in vars(base).items():
            if isinstance(value, FunctionType | staticmethod | classmethod):
                function = inspect.unwrap(value)  # type: ignore[arg-type]
                if isinstance(function, FunctionType):
                    found.setdefault(name, []).append(function)
    return found


def _parameters(function: FunctionType) -> tuple[str, ...]:
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[1:count]


def _callees(function: FunctionType, name: str, methods: dict[str, list[FunctionType]]) -> list[FunctionType]:
    """Return the methods and the global function that `name` may stand for in `function`."""
    found = function.__globals__.get(name)
    return methods.get(name, []) + ([found] if isinstance(found, FunctionType) else [])


def _with_callees(functions: list[FunctionType], methods: dict[str, list[FunctionType]]) -> list[FunctionType]:
    found = list(functions)
    for function in found:  # grows as it goes
        for name in sorted(_names(function.__code__).difference(_CONSTRUCTORS)):
            found += [callee for callee in _callees(function, name, methods) if callee not in found]
    return found


def _made_from(sources: Iterable[str], functions: list[FunctionType], methods: dict[str, list[FunctionType]]) -> _Made:
    """Return the attributes to which `functions` give something that they made from one of the `sources`."""
    words = frozenset(sources)
    attributes: set[str] = set()
    filled: set[str] = set()
    for function in functions:
        derived = set(words)
        own_variables = set(function.__code__.co_varnames).difference(_parameters(function))
        for name in _names(function.__code__).difference(_CONSTRUCTORS):
            callees = _with_callees(_callees(function, name, methods), methods)
            if any(words & _names(callee.__code__) for callee in callees):
                derived.add(name)
        for statement in _statements(function.__code__):
            if statement.reads & (derived | attributes):
                derived |= statement.assigns | (statement.fills & own_variables)
                filled |= statement.fills
                attributes |= statement.assigns.intersection(function.__code__.co_names)
    return _Made(frozenset(attributes), frozenset(filled))


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> frozenset[str]:
    """Return the attributes and globals that the code mentions, in its comprehensions too."""
    nested = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*nested)


@functools.lru_cache(maxsize=4096)
def _statements(code: CodeType) -> tuple[_Statement, ...]:
    return tuple(_read_statements(code))


def _read_statements(code: CodeType) -> Iterator[_Statement]:
    """The first statement of a branch counts as reading its condition. `a, b = ...` comes as one for each target."""
    reads: set[str] = set()
    previous: frozenset[str] = frozenset()
    has_constant = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if isinstance(instruction.argval, CodeType):
            reads |= _names(instruction.argval)
        elif operation.startswith(("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_")):
            has_constant = True
        elif operation.startswith("LOAD_"):
            reads.update(name for name in _operands(instruction) if name != "self")
        elif operation.startswith(_STATEMENT_ENDS):
            is_further_target = not reads and not has_constant
            if not is_further_target:
                previous = frozenset(reads)
            assigns = _operands(instruction) if operation.startswith("STORE_") else []
            fills = previous if operation in _CHANGES_IN_PLACE else frozenset()
            yield _Statement(previous, frozenset(assigns), fills)
            reads = set()
            has_constant = False


def _operands(instruction: dis.Instruction) -> list[str]:
    """From Python 3.13, one instruction may load or store two variables."""
    operands = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return [name for name in operands if isinstance(name, str)]

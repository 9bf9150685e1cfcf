"""The first half of the inert unpickler: a pickle's opcodes to a graph that records what they ask for.

Nothing is looked up, called or hashed here. The standard library's table of opcodes decodes their arguments.
"""

import codecs
import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlstash.errors import UnsupportedFormat
from rlstash.foreign.files import File, Stream
from rlstash.foreign.limits import MAX_DEPTH, OverLimit, check_depth


@dataclass(slots=True, eq=False)
class Name:
    """A class or function, by its full name."""

    text: str


@dataclass(slots=True, eq=False)
class Call:
    """An object: what makes it, and what is put in it afterwards."""

    maker: Any
    args: tuple[Any, ...] = ()
    kwargs: Any = None
    bare: bool = False  # made without running __init__
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)  # key, value, key, value...


class Pairs(list[Any]):
    """A dict, as key, value, key, value..."""

    __slots__ = ()


PERSISTENT = Name("persistent id")  # the space keeps it apart from what a file can name
_SET, _FROZENSET = Name("builtins.set"), Name("builtins.frozenset")
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg", "dill.dill": "dill._dill"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAX_WAITING = 2_000_000  # picklers empty the stack every 1,000 items, except in a tuple


class _Input:
    """What the argument readers read from: it gives all that they ask for, or raises."""

    def __init__(self, file: File, stream: Stream) -> None:
        self.file, self.stream = file, stream

    def read(self, size: int) -> bytes:
        if size > 255:
            data = self.file.take(self.stream, size)
            self.file.budget.spend(size)
        elif len(data := self.stream.read(size)) < size:
            raise EOFError("its pickle ends in the middle of a value")
        return data

    def readline(self) -> bytes:
        line = self.stream.readline(limit := self.file.budget.max_text)
        if len(line) == limit:
            raise OverLimit(f"a line of its pickle is longer than {limit:,} bytes, the limit for a file of its size")
        self.file.budget.spend(len(line))
        if not line.endswith(b"\n"):
            raise EOFError("its pickle ends in the middle of a line")
        return line


def _quoted(source: _Input) -> str:
    """Read a Python 2 `str`. It may hold an array's bytes, which latin1 keeps."""
    line = source.readline().rstrip(b"\r\n")
    if len(line) < 2 or line[0] != line[-1] or line[0] not in b"'\"":
        raise ValueError("a string in its pickle lacks quotes")
    return bytes(codecs.escape_decode(line[1:-1])[0]).decode("latin1")


def _named(source: _Input) -> Name:
    return _name(source.readline().decode().strip(), source.readline().decode().strip())


def _name(module: str, name: str) -> Name:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError("its pickle has a malformed name")
    return Name(f"{_RENAMED.get(module, module).replace('numpy._core', 'numpy.core')}.{name}")


def _opcode(op: pickletools.OpcodeInfo) -> tuple[str, Callable[[Any], Any] | None]:
    reader: Any = {"STRING": _quoted, "GLOBAL": _named, "INST": _named}.get(op.name, op.arg and op.arg.reader)
    for kind in ("GET", "PUT", "EXT"):
        if kind in op.name:
            return kind, reader
    is_value = op.arg is not None and not op.stack_before and len(op.stack_after) == 1 and op.name != "PERSID"
    return "VALUE" if is_value else op.name, reader


_OPCODES = {op.code.encode("latin1"): _opcode(op) for op in pickletools.opcodes}


def parse(file: File, stream: Stream, built: Callable[[Call], None]) -> Any:
    """Read one pickle. `built` hears of each object that gets its state, since joblib's arrays follow in line."""
    source, budget = _Input(file, stream), file.budget
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each mark
    memo: dict[int, Any] = {}
    count = 0
    while True:
        if not (code := stream.read(1)):
            raise EOFError("its pickle has no end")
        if code not in _OPCODES:
            raise ValueError(f"its pickle has the unknown opcode {code!r}")
        kind, reader = _OPCODES[code]
        arg: Any = reader(source) if reader else None
        if (count := count + 1) == 1024:
            count = 0
            budget.count(512)  # a value takes about two opcodes
            if len(stack) > _MAX_WAITING + (file.size or 0) * file.seeks_fast:
                raise OverLimit(f"a tuple in it is longer than the limit of {_MAX_WAITING:,}")
        if kind == "VALUE":
            stack.append(arg)
        elif kind == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif kind == "PUT":
            memo[arg & 0xFFFFFFFF] = stack[-1]
        elif kind == "GET":
            stack.append(memo[arg])
        elif kind == "MARK":
            outer.append(stack)
            stack = []
            check_depth(len(outer) - MAX_DEPTH)  # a level can take two marks
        elif kind in _CONSTANTS:
            stack.append(_CONSTANTS[kind])
        elif kind in _TUPLES:
            stack.append(tuple([stack.pop() for _ in range(_TUPLES[kind])][::-1]))
        elif kind in _MARKED or (kind == "POP" and not stack):
            items, stack = stack, outer.pop()
            _close_mark(kind, arg, items, stack)
        elif kind == "BUILD":
            state, target = stack.pop(), stack[-1]
            if type(target) is not Call:
                raise ValueError("its pickle sets the state of something that is not an object")
            target.state = state
            built(target)
        elif kind == "STOP":
            budget.count(count // 2)
            return stack.pop()
        elif kind == "NEXT_BUFFER":
            raise UnsupportedFormat(f"{file.where} was pickled with out-of-band buffers, which are not in the file.")
        else:
            _apply(kind, arg, stack)


_MARKED = {"TUPLE", "LIST", "DICT", "FROZENSET", "APPENDS", "SETITEMS", "ADDITEMS", "INST", "OBJ", "POP_MARK"}


def _close_mark(kind: str, arg: Any, items: list[Any], stack: list[Any]) -> None:
    match kind:
        case "TUPLE":
            stack.append(tuple(items))
        case "LIST":
            stack.append(items)
        case "DICT":
            stack.append(Pairs(items))
        case "FROZENSET":
            stack.append(Call(_FROZENSET, items=items))
        case "APPENDS" | "ADDITEMS":
            _add(stack[-1], items, list)
        case "SETITEMS":
            _add(stack[-1], items, Pairs)
        case "INST":
            stack.append(Call(arg, tuple(items), bare=not items))
        case "OBJ":
            stack.append(Call(items[0], tuple(items[1:]), bare=len(items) == 1))


def _apply(kind: str, arg: Any, stack: list[Any]) -> None:
    match kind:
        case "EMPTY_LIST":
            stack.append([])
        case "EMPTY_DICT":
            stack.append(Pairs())
        case "EMPTY_SET":
            stack.append(Call(_SET))
        case "APPEND":
            _add(stack[-2], [stack.pop()], list)
        case "SETITEM":
            _add(stack[-3], [stack.pop(-2), stack.pop()], Pairs)
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
            kwargs = stack.pop() if kind == "NEWOBJ_EX" else None
            if type(args := stack.pop()) is not tuple:
                raise ValueError("its pickle has arguments that are not a tuple")
            stack[-1] = Call(stack[-1], args, kwargs, bare=kind != "REDUCE")
        case "STACK_GLOBAL":
            stack.append(_name(stack.pop(-2), stack.pop()))
        case "EXT":
            stack.append(Name(f"copyreg.extension_{arg}"))
        case "PERSID" | "BINPERSID":
            stack.append(Call(PERSISTENT, (stack.pop() if arg is None else arg,)))
        case "POP":
            stack.pop()
        case "DUP":
            stack.append(stack[-1])
        case "PROTO" if arg > 5:
            raise ValueError(f"its pickle has the unknown protocol {arg}")


def _add(target: Any, items: list[Any], kind: type) -> None:
    if type(target) is Call:
        (target.pairs if kind is Pairs else target.items).extend(items)
    elif type(target) is kind:
        target.extend(items)  # type: ignore[attr-defined]
    else:
        raise ValueError("its pickle adds to something that is not a container")

"""The first half of the inert unpickler: a pickle's opcodes to a graph that records what they ask for.

Nothing is looked up, called or hashed here. The standard library's table of opcodes decodes their arguments.
"""

import codecs
import pickle
import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlstash.foreign.files import InputFile, Stream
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
    skips_init: bool = False  # made by __new__ alone
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)  # key, value, key, value...


class Pairs(list[Any]):
    """A dict, as key, value, key, value..."""

    __slots__ = ()


PERSISTENT = Name("persistent id")  # the space keeps it apart from what a file can name
_SET = Name("builtins.set")
_FROZENSET = Name("builtins.frozenset")
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg", "dill.dill": "dill._dill"}
_MAX_PROTOCOL = 5
_MAX_NAME_LENGTH = 1000
_MEMO_MASK = 0xFFFFFFFF  # longer keys could be chosen to share a hash
_SHORT_READ = 255  # bytes; up to this, what an opcode is charged covers its argument
_OPCODES_PER_CHECK = 1024


def parse(file: InputFile, stream: Stream, on_state: Callable[[Call], None]) -> Any:
    """Read one pickle. `on_state` is called as each object gets its state, since joblib's arrays follow in line."""
    return _Parser(file, stream, on_state).run()


class _Input:
    """What the argument readers read from: it gives all that they ask for, or raises."""

    def __init__(self, file: InputFile, stream: Stream) -> None:
        self.file = file
        self.stream = stream

    def read(self, size: int) -> bytes:
        if size > _SHORT_READ:
            data = self.file.take(self.stream, size)
            self.file.budget.spend(size)
            return data
        data = self.stream.read(size)
        if len(data) < size:
            raise EOFError("its pickle ends in the middle of a value")
        return data

    def readline(self) -> bytes:
        limit = self.file.budget.max_text
        line = self.stream.readline(limit)
        if len(line) == limit:
            raise OverLimit(f"a line of its pickle is longer than {limit:,} bytes, the limit for a file of its size")
        self.file.budget.spend(len(line))
        if not line.endswith(b"\n"):
            raise EOFError("its pickle ends in the middle of a line")
        return line


def _read_quoted(source: _Input) -> str:
    """Read a Python 2 `str`. It may hold an array's bytes, which latin1 keeps."""
    line = source.readline().rstrip(b"\r\n")
    if len(line) < 2 or line[0] != line[-1] or line[0] not in b"'\"":
        raise ValueError("a string in its pickle lacks quotes")
    data, _ = codecs.escape_decode(line[1:-1])
    return data.decode("latin1")


def _read_name(source: _Input) -> Name:
    module = source.readline().decode().strip()
    name = source.readline().decode().strip()
    return _full_name(module, name)


def _full_name(module: str, name: str) -> Name:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > _MAX_NAME_LENGTH:
        raise ValueError("its pickle has a malformed name")
    module = _RENAMED.get(module, module).replace("numpy._core", "numpy.core")
    return Name(f"{module}.{name}")


class _Parser:
    """Pickle's stack machine. Each `op_` method is the opcode of that name, and takes that opcode's argument."""

    def __init__(self, file: InputFile, stream: Stream, on_state: Callable[[Call], None]) -> None:
        self.file = file
        self.stream = stream
        self.on_state = on_state
        self.stack: list[Any] = []  # since the last mark
        self.below_marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        source = _Input(self.file, self.stream)
        read = self.stream.read
        while True:
            for count in range(1, _OPCODES_PER_CHECK + 1):
                code = read(1)
                try:
                    read_argument, action = _OPCODES[code]
                except KeyError:
                    return self.stop(code, count)
                argument = read_argument(source) if read_argument else None
                if action:
                    action(self, argument)
                else:
                    self.stack.append(argument)
            self.check_limits()

    def stop(self, code: bytes, uncharged_opcodes: int) -> Any:
        if not code:
            raise EOFError("its pickle has no end")
        if code != pickle.STOP:
            raise ValueError(f"its pickle has the unknown opcode {code!r}")
        self.file.budget.count_opcodes(uncharged_opcodes)
        return self.stack.pop()

    def check_limits(self) -> None:
        budget = self.file.budget
        budget.count_opcodes(_OPCODES_PER_CHECK)
        if len(self.stack) > budget.max_nodes:  # each will be a value, so this only refuses it sooner
            budget.count(len(self.stack))

    def pop_to_mark(self) -> list[Any]:
        items = self.stack
        self.stack = self.below_marks.pop()
        return items

    def pop_arguments(self) -> tuple[Any, ...]:
        args = self.stack.pop()
        if type(args) is not tuple:
            raise ValueError("its pickle has arguments that are not a tuple")
        return args

    def add_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target = target.items
        if type(target) is not list:
            raise ValueError("its pickle adds to something that is not a container")
        target.extend(items)

    def add_pairs(self, pairs: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.pairs.extend(pairs)
        elif type(target) is Pairs:
            target.extend(pairs)
        else:
            raise ValueError("its pickle adds to something that is not a container")

    # The stack and the memo

    def op_mark(self, _: None) -> None:
        self.below_marks.append(self.stack)
        self.stack = []
        check_depth(len(self.below_marks) - MAX_DEPTH)  # a level can take two marks

    def op_pop_mark(self, _: None) -> None:
        self.pop_to_mark()

    def op_pop(self, _: None) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.pop_to_mark()

    def op_dup(self, _: None) -> None:
        self.stack.append(self.stack[-1])

    def op_memoize(self, _: None) -> None:
        self.memo[len(self.memo)] = self.stack[-1]

    def op_put(self, key: int) -> None:
        self.memo[key & _MEMO_MASK] = self.stack[-1]

    def op_get(self, key: int) -> None:
        self.stack.append(self.memo[key])

    op_binput = op_long_binput = op_put
    op_binget = op_long_binget = op_get

    # Constants and containers

    def op_none(self, _: None) -> None:
        self.stack.append(None)

    def op_newtrue(self, _: None) -> None:
        self.stack.append(True)

    def op_newfalse(self, _: None) -> None:
        self.stack.append(False)

    def op_empty_tuple(self, _: None) -> None:
        self.stack.append(())

    def op_empty_list(self, _: None) -> None:
        self.stack.append([])

    def op_empty_dict(self, _: None) -> None:
        self.stack.append(Pairs())

    def op_empty_set(self, _: None) -> None:
        self.stack.append(Call(_SET))

    def op_tuple1(self, _: None) -> None:
        self.stack[-1] = (self.stack[-1],)

    def op_tuple2(self, _: None) -> None:
        self.stack[-2:] = [(self.stack[-2], self.stack[-1])]

    def op_tuple3(self, _: None) -> None:
        self.stack[-3:] = [(self.stack[-3], self.stack[-2], self.stack[-1])]

    def op_tuple(self, _: None) -> None:
        items = self.pop_to_mark()
        self.stack.append(tuple(items))

    def op_list(self, _: None) -> None:
        items = self.pop_to_mark()
        self.stack.append(items)

    def op_dict(self, _: None) -> None:
        pairs = self.pop_to_mark()
        self.stack.append(Pairs(pairs))

    def op_frozenset(self, _: None) -> None:
        items = self.pop_to_mark()
        self.stack.append(Call(_FROZENSET, items=items))

    def op_append(self, _: None) -> None:
        self.add_items([self.stack.pop()])

    def op_appends(self, _: None) -> None:
        self.add_items(self.pop_to_mark())

    op_additems = op_appends

    def op_setitem(self, _: None) -> None:
        value = self.stack.pop()
        key = self.stack.pop()
        self.add_pairs([key, value])

    def op_setitems(self, _: None) -> None:
        self.add_pairs(self.pop_to_mark())

    # Names and objects

    def op_stack_global(self, _: None) -> None:
        name = self.stack.pop()
        module = self.stack.pop()
        self.stack.append(_full_name(module, name))

    def op_ext1(self, number: int) -> None:
        self.stack.append(Name(f"copyreg.extension_{number}"))

    op_ext2 = op_ext4 = op_ext1

    def op_persid(self, key: str) -> None:
        self.stack.append(Call(PERSISTENT, (key,)))

    def op_binpersid(self, _: None) -> None:
        key = self.stack.pop()
        self.stack.append(Call(PERSISTENT, (key,)))

    def op_reduce(self, _: None) -> None:
        args = self.pop_arguments()
        self.stack[-1] = Call(self.stack[-1], args)

    def op_newobj(self, _: None) -> None:
        args = self.pop_arguments()
        self.stack[-1] = Call(self.stack[-1], args, skips_init=True)

    def op_newobj_ex(self, _: None) -> None:
        kwargs = self.stack.pop()
        args = self.pop_arguments()
        self.stack[-1] = Call(self.stack[-1], args, kwargs, skips_init=True)

    def op_inst(self, cls: Name) -> None:
        args = self.pop_to_mark()
        self.stack.append(Call(cls, tuple(args), skips_init=not args))

    def op_obj(self, _: None) -> None:
        cls, *args = self.pop_to_mark()
        self.stack.append(Call(cls, tuple(args), skips_init=not args))

    def op_build(self, _: None) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if type(target) is not Call:
            raise ValueError("its pickle sets the state of something that is not an object")
        target.state = state
        self.on_state(target)

    # The stream

    def op_proto(self, protocol: int) -> None:
        if protocol > _MAX_PROTOCOL:
            raise ValueError(f"its pickle has the unknown protocol {protocol}")

    def op_frame(self, length: int) -> None:
        """Frames only help a reader to buffer."""

    def op_next_buffer(self, _: None) -> None:
        raise ValueError("its pickle refers to out-of-band buffers, which are not in the file")

    def op_readonly_buffer(self, _: None) -> None:
        """Every array that is returned is a copy."""


_ArgumentReader = Callable[[Any], Any]
_Action = Callable[[_Parser, Any], None]
_OWN_READERS: dict[str, _ArgumentReader] = {"STRING": _read_quoted, "GLOBAL": _read_name, "INST": _read_name}


def _opcode_table() -> dict[bytes, tuple[_ArgumentReader | None, _Action | None]]:
    """An opcode with no method only pushes its argument. Any other such opcode, STOP above all, is left out."""
    table = {}
    for op in pickletools.opcodes:
        read_argument = _OWN_READERS.get(op.name, op.arg.reader) if op.arg else None
        action = getattr(_Parser, f"op_{op.name.lower()}", None)
        only_pushes = op.arg is not None and not op.stack_before and len(op.stack_after) == 1
        if action or only_pushes:
            table[op.code.encode("latin1")] = (read_argument, action)
    return table


_OPCODES = _opcode_table()

"""Everything that the commands print. Whatever came from a file or a user passes through `text`."""

import json
import math
import shutil
import sys
import textwrap
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, TextIO

import numpy as np

from rlstash.commands import Progress, no_progress

_GAP = "  "  # between columns
_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
_ROUNDS_TO_1000 = 999.95

# The limits of `plain`.
_MOST_ELEMENTS = 64  # of an array
_MOST_BITS = 4096  # of an int in decimal, since Python refuses to spell a very long one
_MOST_DEPTH = 50
_MOST_REPEATS = 16  # sharing can give a small tree exponentially many paths


def text(value: object) -> str:
    """Spell out control characters and lone surrogates, so that no name can move the cursor or forge a line."""
    string = str(value)
    if string.isprintable():
        return string
    return "".join(each if each.isprintable() else ascii(each).strip("'") for each in string)


def say(line: object = "") -> None:
    _write(sys.stdout, text(line))


def say_wrapped(line: str) -> None:
    """In a terminal, break the line between words."""
    width = terminal_width()
    for piece in [line] if width is None else textwrap.wrap(text(line), width, break_on_hyphens=False):
        say(piece)


def terminal_width() -> int | None:
    """Return None if stdout is no terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def shortened(value: str, width: int) -> str:
    """Cut out the middle, since names and paths mostly differ at their ends."""
    whole = text(value)
    if len(whole) <= width:
        return whole
    room = max(2, width - len("..."))
    return f"{whole[: room // 2]}...{whole[room // 2 - room :]}"


def complain(kind: str, message: object) -> None:
    one_line = " ".join(line.strip() for line in str(message).splitlines())
    _write(sys.stderr, f"rlstash: {kind}: {text(one_line)}")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,), fold: bool = False
) -> None:
    """Print columns, aligned right but for those in `left`. Nothing is cut, and in a pipe a row is a line.

    With `fold`, the columns that a terminal has no room for follow in further blocks, each with the first again.
    """
    from rich.cells import cell_len

    lines = [list(map(text, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    flush_left = {index % len(widths) for index in left}
    if not any(header):
        del lines[0]

    def padded(line: list[str], column: int) -> str:
        cell = line[column]
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column in flush_left else padding + cell

    def block(columns: list[int]) -> str:
        return "\n".join(_GAP.join(padded(line, column) for column in columns).rstrip() for line in lines)

    room = (terminal_width() if fold else None) or math.inf
    _write(sys.stdout, "\n\n".join(map(block, _fold(widths, room))))


def _fold(widths: list[int], room: float) -> list[list[int]]:
    """Return the columns of each block. Each starts with the first column, and has one more however wide that is."""
    blocks = [[0]]
    for column in range(1, len(widths)):
        used = sum(widths[each] + len(_GAP) for each in blocks[-1])
        if len(blocks[-1]) > 1 and used + widths[column] > room:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


def as_json(value: Any) -> None:
    _write(sys.stdout, json.dumps(plain(value), indent=2, allow_nan=False))


def plain(root: Any, finite: bool = True) -> Any:
    """Return what JSON can hold. With `finite`, NaN and the infinities become null. Other objects give their `repr`."""
    return _Plain(finite).convert(root, above=())


class _Plain:
    def __init__(self, finite: bool) -> None:
        self._finite = finite
        self._visits: Counter[int] = Counter()  # of the containers that hold others
        self._seen: list[object] = []  # so that no id is used twice

    def convert(self, value: Any, above: tuple[int, ...]) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            is_small = value.size <= _MOST_ELEMENTS
            value = value.tolist() if is_small else f"{value.dtype.name} array of shape {value.shape}"
        elif isinstance(value, Namespace | SimpleNamespace):
            value = vars(value)
        if isinstance(value, dict):
            items = self._items(value, list(value.values()), above)
            return "..." if items is None else dict(zip(map(str, value), items, strict=True))
        if isinstance(value, list | tuple | set | frozenset):
            items = self._items(value, list(value), above)
            return "..." if items is None else items
        return self._leaf(value)

    def _items(self, container: object, items: list[Any], above: tuple[int, ...]) -> list[Any] | None:
        """Return None for a container that holds itself, lies too deep, or has come up too often."""
        self._seen.append(container)
        if any(isinstance(item, dict | list | tuple) for item in items):
            self._visits[id(container)] += 1
        if id(container) in above or len(above) > _MOST_DEPTH or self._visits[id(container)] > _MOST_REPEATS:
            return None
        return [self.convert(item, (*above, id(container))) for item in items]

    def _leaf(self, value: object) -> object:
        if isinstance(value, float):
            return None if self._finite and not math.isfinite(value) else value
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            return hex(value)
        if value is None or isinstance(value, str | int):
            return value
        return repr(value)


def brief(value: Any, width: int = 100) -> str:
    shown = repr(str(value)) if isinstance(value, str) else str(plain(value, finite=False))
    if len(shown) <= width:
        return shown
    return shown[: width - len("...")] + "..."


def size(count: float | None) -> str:
    if count is None:
        return ""
    power = 0
    while power < len(_UNITS) - 1 and count >= _ROUNDS_TO_1000 * 1000**power:
        power += 1
    decimals = 1 if power else 0
    return f"{count / 1000**power:.{decimals}f} {_UNITS[power]}"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"


def moment(seconds: float | None) -> str:
    return "" if seconds is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def ranks(numbers: Sequence[int]) -> str:
    """Spell rising numbers as "rank 2", or as "ranks 0-3, 6"."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    spelled = ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    return f"rank {spelled}" if len(numbers) == 1 else f"ranks {spelled}"


@contextmanager
def progress(what: str, at_once: bool = True) -> Iterator[Progress]:
    """Show a bar on stderr, if that is a terminal. Unless it shows `at_once`, it waits for the first report."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    with ExitStack() as stack:

        @cache
        def bar() -> Progress:
            import rich.console
            import rich.progress

            console = rich.console.Console(stderr=True)
            display = stack.enter_context(rich.progress.Progress(console=console, transient=True))
            task = display.add_task(what, total=None)
            return lambda done, total: display.update(task, completed=done, total=total)

        if at_once:
            bar()
        yield lambda done, total: bar()(done, total)


def _write(stream: TextIO, lines: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(lines.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()

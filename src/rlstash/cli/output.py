"""Everything that the commands print. Whatever came from a file or a user passes through `text`."""

import json
import math
import shutil
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TextIO

import numpy as np

Progress = Callable[[int, int], None]  # hears of how much is done, and how much there is in all
_REPEATS = 16  # sharing can give a small tree exponentially many paths


def text(value: object) -> str:
    """Spell out control characters and lone surrogates, so that no name can move the cursor or forge a line."""
    string = str(value)
    return string if string.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in string)


def say(line: object = "") -> None:
    _write(sys.stdout, text(line))


def complain(kind: str, message: object) -> None:
    _write(sys.stderr, f"rlstash: {kind}: {text(' '.join(map(str.strip, str(message).splitlines())))}")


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
    room = shutil.get_terminal_size().columns if fold and sys.stdout.isatty() else math.inf
    blocks = [[0]]
    for index in range(1, len(widths)):
        if len(blocks[-1]) > 1 and sum(widths[i] + 2 for i in blocks[-1]) + widths[index] > room:
            blocks.append([0])
        blocks[-1].append(index)

    def padded(line: list[str], i: int) -> str:
        gap = " " * (widths[i] - cell_len(line[i]))
        return line[i] + gap if i in flush_left else gap + line[i]

    shown = lines if any(header) else lines[1:]
    parts = (("  ".join(padded(line, i) for i in block).rstrip() for line in shown) for block in blocks)
    _write(sys.stdout, "\n\n".join(map("\n".join, parts)))


def as_json(value: Any) -> None:
    _write(sys.stdout, json.dumps(plain(value), indent=2, allow_nan=False))


def plain(root: Any, finite: bool = True) -> Any:
    """Return what JSON can hold. With `finite`, NaN and the infinities become null. Other objects give their `repr`."""
    visits: Counter[int] = Counter()
    held = []  # so that no id is used twice

    def convert(value: Any, above: tuple[int, ...]) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist() if value.size <= 64 else f"{value.dtype.name} array of shape {value.shape}"
        elif isinstance(value, Namespace | SimpleNamespace):
            value = vars(value)
        if isinstance(value, float):
            return value if math.isfinite(value) or not finite else None
        if isinstance(value, int) and value.bit_length() > 4096:
            return hex(value)
        if value is None or isinstance(value, str | int):
            return value
        if not isinstance(value, dict | list | tuple | set | frozenset):
            return repr(value)
        held.append(value)
        visits[id(value)] += any(isinstance(item, dict | list | tuple) for item in _items(value))
        if id(value) in above or len(above) > 50 or visits[id(value)] > _REPEATS:
            return "..."
        items = [convert(item, (*above, id(value))) for item in _items(value)]
        return dict(zip(map(str, value), items, strict=True)) if isinstance(value, dict) else items

    return convert(root, ())


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container


def brief(value: Any, width: int = 100) -> str:
    shown = repr(str(value)) if isinstance(value, str) else str(plain(value, finite=False))
    return shown if len(shown) <= width else shown[: width - 3] + "..."


def size(count: float | None) -> str:
    if count is None:
        return ""
    power = next((power for power in range(5) if count < 999.95 * 1000**power), 5)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"


def moment(seconds: float | None) -> str:
    return "" if seconds is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextmanager
def progress(what: str) -> Iterator[Progress]:
    """Show a bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _write(stream: TextIO, lines: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(lines.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()

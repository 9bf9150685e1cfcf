"""The output of `show`: a summary that fits a screen, or the detail."""

import math
import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from rlstash import tree
from rlstash.cli import output
from rlstash.commands import parts
from rlstash.commands.listing import Description, entry_bytes, total_bytes

_SCREEN = (120, 32)  # columns and lines, where there is no terminal to ask
_MOST_LINES = 48  # of a summary, however tall the terminal is
_LEAST_PARTS = 8
_WIDE = 100  # columns, which leave room to count the numbers in a part's arrays
_MOST_ROWS = 4  # a summary puts more metrics or settings than this on one line
_MOST_VALUES = 6  # a sequence of so few is spelled out, such as a row of a Q-table
_VALUES_WIDTH = 60
_LONG_TREE = 1000  # entries. A part with more is cut short.
_FIRST_ENTRIES = 300
_FAR_DOWN_A_SEQUENCE = re.compile(r"(^|/)[1-9]\d{2,}(/|$)")  # an index of 100 or more
_TREE_TITLES = ["path", "size", "type", "shape or value"]

_Section = tuple[str, Mapping[str, Any], Callable[[Any], str]]  # its title, its values, and how to spell one


def print_description(found: Description, part: str | None, everything: bool, json: bool) -> None:
    if json:
        sections = {"metrics": found.metrics, "config": found.config, "versions": found.versions}
        entries = list(map(_entry_as_json, found.entries))
        output.as_json({**_facts(found), "rank": found.rank, **sections, "tree": entries})
    elif everything or part is not None:
        _print_detail(found, part, everything)
    else:
        _print_summary(found)


def _facts(found: Description) -> dict[str, Any]:
    return {
        "source": found.source,
        "format": found.format,
        "step": found.step,
        "time": found.time,
        "parent": found.parent,
        "tags": found.tags,
        "dropped": found.dropped,
        "ranks": found.ranks,
        "bytes": total_bytes(found.entries),
    }


def _entry_as_json(entry: tree.Entry) -> dict[str, Any]:
    size = entry_bytes(entry)
    return {"path": entry.path, "type": entry.kind, "shape": entry.shape, "bytes": size, "value": entry.value}


def _fact_lines(found: Description) -> list[tuple[str, object]]:
    facts = _facts(found)
    facts["time"] = output.moment(found.time)
    facts["tags"] = ", ".join(found.tags)
    facts["dropped"] = ", ".join(found.dropped)
    facts["ranks"] = f"{found.ranks}; this is the state of rank {found.rank}: see --rank" if found.ranks > 1 else ""
    facts["bytes"] = output.size(facts["bytes"])
    return [(name, fact) for name, fact in facts.items() if fact not in (None, "")]


def _sections(found: Description) -> list[_Section]:
    sections: list[_Section] = [
        ("metrics", found.metrics, output.number),
        ("config", found.config, output.brief),
        ("versions", found.versions, str),
    ]
    return [(title, values, spell) for title, values, spell in sections if values]


def _print_section(title: str, values: Mapping[str, Any], spell: Callable[[Any], str]) -> None:
    output.say()
    output.table([title, ""], [(f"  {key}", spell(value)) for key, value in values.items()], left=(0, 1))


def _entry_line(entry: tree.Entry, part: str | None = None) -> list[str]:
    shape_or_value = entry.value if entry.shape is None else str(entry.shape)
    return [entry.path or part or "(root)", output.size(entry_bytes(entry)), entry.kind, shape_or_value]


# The detail


def _print_detail(found: Description, part: str | None, everything: bool) -> None:
    output.table(["", ""], _fact_lines(found), left=(0, 1))
    for section in _sections(found):
        _print_section(*section)
    shown = found.entries
    if len(shown) >= _LONG_TREE and not everything:
        shown = [entry for entry in shown if not _FAR_DOWN_A_SEQUENCE.search(entry.path)]
        if len(shown) >= _LONG_TREE:
            shown = shown[:_FIRST_ENTRIES]
    output.say()
    output.table(_TREE_TITLES, [_entry_line(entry, part) for entry in shown], left=(0, 2, 3))
    if left_out := len(found.entries) - len(shown):
        output.say(f"{left_out:,} more entries: see --all, or name a smaller part.")


# The summary


def _print_summary(found: Description) -> None:
    width, height = shutil.get_terminal_size(_SCREEN)
    facts = _fact_lines(found)
    tables = []
    for title, values, spell in _sections(found):
        if len(values) <= _MOST_ROWS and title != "versions":
            tables.append((title, values, spell))
        else:
            facts.append((title, _one_line(values, spell, width - len("versions  "))))
    output.table(["", ""], facts, left=(0, 1))
    for section in tables:
        _print_section(*section)
    used = len(facts) + sum(len(values) + 2 for _, values, _ in tables)
    frame = 4  # a blank line, the titles, the last line, and the shell's prompt
    room = max(_LEAST_PARTS, min(height, _MOST_LINES) - used - frame)
    is_whole = len(found.entries) <= room
    if is_whole:
        lines = list(map(_entry_line, found.entries))
    else:
        lines = [_part_line(part, width >= _WIDE) for part in parts.summarise(found.entries, room)]
    output.say()
    output.table(_TREE_TITLES, _fitted(lines), left=(0, 2, 3))
    if not is_whole:
        output.say("--part PATH lists what is in a part, and --all lists everything.")


def _one_line(values: Mapping[str, Any], spell: Callable[[Any], str], width: int) -> str:
    more = "and {:,} more: see --all"
    items: list[str] = []
    for name, value in values.items():
        item = output.shortened(f"{name}={spell(value)}", width // 2)
        ending = [more.format(len(values))] if len(items) + 1 < len(values) else []
        if items and len(", ".join([*items, item, *ending])) > width:
            return ", ".join([*items, more.format(len(values) - len(items))])
        items.append(item)
    return ", ".join(items)


def _part_line(part: parts.Part, is_wide: bool) -> list[str]:
    indent = "  " * max(0, part.level - 1)
    if not part.children:
        path, *cells = _entry_line(part.entries[0])
        return [indent + path, *cells]
    arrays = [entry for entry in part.entries if entry.shape is not None]
    kinds = [kind for kind, _ in Counter(entry.kind for entry in arrays or part.entries).most_common()]
    types = kinds[0] if len(kinds) == 1 else f"{kinds[0]}, ..."
    size = output.size(total_bytes(arrays)) if arrays else ""
    if part.is_rest:
        return [f"({part.children:,} more)", size, types, _contents(part.entries, arrays, is_wide)]
    contents = _contents(part.entries, arrays, is_wide)
    if not arrays and len(part.entries) <= _MOST_VALUES and part.entries[0].path == f"{part.path}/0":
        contents = output.shortened(", ".join(entry.value for entry in part.entries), _VALUES_WIDTH)
    elif part.children > _LEAST_PARTS and part.children != len(part.entries):
        contents = f"{part.children:,} items with {contents}"
    return [indent + (part.path or "(all)"), size, types, contents]


def _contents(entries: list[tree.Entry], arrays: list[tree.Entry], is_wide: bool) -> str:
    """Return "6 arrays of 4,610 numbers, 2 values". An array that lies at several paths counts once."""
    said = []
    if arrays:
        shapes = {entry.path if entry.blob is None else entry.blob: entry.shape or () for entry in arrays}
        numbers = sum(map(math.prod, shapes.values()))
        of_numbers = f" of {output.count(numbers, 'number')}" if is_wide else ""
        said.append(output.count(len(arrays), "array") + of_numbers)
    if others := len(entries) - len(arrays):
        said.append(output.count(others, "value"))
    return ", ".join(said)


def _fitted(lines: list[list[str]]) -> list[list[str]]:
    """In a terminal, cut the paths and the last column so that no line wraps."""
    width = output.terminal_width()
    if width is None:
        return lines
    lines = [
        [output.shortened(path, width // 2), size, output.shortened(kind, 16), last] for path, size, kind, last in lines
    ]
    used = sum(max(len(line[column]) for line in [_TREE_TITLES, *lines]) + 2 for column in range(3))
    return [[*line[:3], output.shortened(line[3], max(len(_TREE_TITLES[3]), width - used))] for line in lines]

"""The `rename` that an error suggests, going by shapes and order."""

import re
from collections import defaultdict
from collections.abc import Collection

from rlstash.weights.names import Shapes, renamed, spellings

_MOST_WORDS_COMPARED = 3


def suggest_rename(unexpected: Shapes, missing: Shapes, stored: Collection[str]) -> dict[str, str]:
    """Return rules that turn unexpected names into missing ones of the same shape, and leave other names alone."""
    pairs = _pair_by_shape(unexpected, missing)
    wanted = {spellings(pairs.get(name, name)).dotted: name for name in stored}
    for make_rule in (_rule_for_the_start, _rule_for_the_end):
        rules = dict(make_rule(_pieces(old), _pieces(new)) for old, new in pairs.items())
        outcome = {spellings(new).dotted: old for new, old in renamed(stored, rules).stored.items()}
        if outcome == wanted:
            return rules
    return {f"^{re.escape(old)}$": _literal(new) for old, new in pairs.items()}


def _pair_by_shape(unexpected: Shapes, missing: Shapes) -> dict[str, str]:
    """Return {unexpected name: missing name}. Those that end in more of the same words are paired first."""
    pairs: dict[str, str] = {}
    unpaired = dict(missing)
    for same_words in range(_MOST_WORDS_COMPARED, -1, -1):
        alike: dict[object, list[str]] = defaultdict(list)
        for name, shape in unpaired.items():
            alike[shape, _last_words(name, same_words)].append(name)
        for name, shape in unexpected.items():
            candidates = alike[shape, _last_words(name, same_words)]
            if candidates and name not in pairs:
                pairs[name] = candidates.pop(0)
                del unpaired[pairs[name]]
    return pairs


def _last_words(name: str, count: int) -> tuple[str, ...]:
    words = spellings(name).unwrapped.split(".")
    return tuple(words[-count:]) if count else ()


def _pieces(name: str) -> list[str]:
    """Cut a name after each separator."""
    return re.split("(?<=[/.,])(?![/.,])", name)


def _same_word(one: str, other: str) -> bool:
    return spellings(one).unwrapped == spellings(other).unwrapped


def _rule_for_the_start(old: list[str], new: list[str]) -> tuple[str, str]:
    while old and new and _same_word(old[-1], new[-1]):
        old.pop()
        new.pop()
    return f"^{re.escape(''.join(old))}", _literal("".join(new))


def _rule_for_the_end(old: list[str], new: list[str]) -> tuple[str, str]:
    while len(old) > 1 and len(new) > 1 and _same_word(old[0], new[0]):
        old.pop(0)
        new.pop(0)
    return rf"\b{re.escape(''.join(old))}$", _literal("".join(new))


def _literal(replacement: str) -> str:
    return replacement.replace("\\", r"\\")

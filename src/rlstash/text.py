"""Text for messages and for files."""

from collections.abc import Iterable


def listed(items: Iterable[str], limit: int = 12, separator: str = ", ") -> str:
    """Return "a, b, and 3 more", or "none"."""
    items = list(items)
    shown = items[:limit]
    if len(items) > limit:
        shown.append(f"and {len(items) - limit:,} more")
    return separator.join(shown) or "none"


def quoted(names: Iterable[object], limit: int = 12) -> str:
    """Like `listed`, with each name as its `repr`."""
    return listed(map(repr, names), limit)


def first_errors(messages: Iterable[str]) -> str:
    """Like `listed`, for whole sentences."""
    return listed(messages, 3, " ")


def named_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {listed(map(str, ranks), 8)}"


def by_ranks(sentences_of_each: list[list[str]]) -> list[str]:
    """Return each sentence once. One that only some ranks have begins "On rank 1, "."""
    ranks_with: dict[str, list[int]] = {}
    for rank, sentences in enumerate(sentences_of_each):
        for sentence in sentences:
            ranks_with.setdefault(sentence, []).append(rank)
    said = []
    for sentence, ranks in ranks_with.items():
        if len(ranks) < len(sentences_of_each):
            sentence = f"On {named_ranks(ranks)}, {sentence[0].lower()}{sentence[1:]}"
        said.append(sentence)
    return said


def encodable(text: str) -> str:
    """Return `text` with its lone surrogates spelled out, since UTF-8 cannot hold them."""
    if text.isascii():
        return text
    return text.encode(errors="backslashreplace").decode()


def as_prefix(path: str) -> str:
    """Spell a path or a part's name so that all below it starts the same. Names have no `~`, and may have dots."""
    return path.replace("/~", "").replace(".", "/").strip("/") + "/"


def below(path: str, prefixes: Iterable[str]) -> list[str]:
    """Return those of the prefixes that lie below a path."""
    here = as_prefix(path) if path else ""
    return [prefix for prefix in prefixes if prefix.startswith(here) and prefix != here]

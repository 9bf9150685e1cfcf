"""Columns of numbers and of strings. Each function takes values of one class, and returns its column's number."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlstash.tree.records import pages
from rlstash.tree.records.writing import Writer


def is_number(value: object) -> bool:
    if isinstance(value, np.generic):
        return value.dtype.kind in "biufc" and value.dtype.char not in "gG"  # a long double has padding
    return type(value) in (bool, int, float)


def numbers(writer: Writer, values: list[Any]) -> int | None:
    """Return None if an integer is too large."""
    cls = type(values[0])
    are_numpy = issubclass(cls, np.generic)
    if are_numpy:
        stream = writer.numbers(np.array(values, values[0].dtype))
    elif cls is int:
        try:
            stream = writer.integers(np.fromiter(values, np.int64, len(values)))
        except OverflowError:
            return None
    else:
        stream = writer.numbers(np.fromiter(values, cls, len(values)))
    return writer.add(["numbers", len(values), [], stream, are_numpy])


def sizes_of(strings: list[Any]) -> np.ndarray:
    """In bytes."""
    has_wide_letters = type(strings[0]) is str and not all(map(str.isascii, strings))
    return np.fromiter(map(len, _encoded(strings) if has_wide_letters else strings), np.int64, len(strings))


def strings(writer: Writer, values: list[Any], sizes: np.ndarray) -> int:
    are_text = type(values[0]) is str
    to_bytes: Callable[[list[Any]], Iterable[bytes]] = _encoded if are_text else iter
    stored_sizes = writer.integers(sizes)
    data = writer.stream(np.dtype(np.uint8), pages.of_items(pages.Items(values, sizes, to_bytes)))
    return writer.add(["strings", len(values), [], stored_sizes, data, are_text])


def _encoded(texts: list[str]) -> Iterable[bytes]:
    return map(str.encode, texts, itertools.repeat("utf-8"), itertools.repeat("surrogatepass"))

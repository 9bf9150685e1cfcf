"""What stands between the `for` statement and the loop's items, and counts them: `enumerate` and tqdm."""

import ctypes
import gc
import itertools
from types import FrameType, GeneratorType
from typing import Any

from rlstash.script import frames, scopes
from rlstash.script.scopes import CannotTell

_ITERATORS = {enumerate, zip, map, filter, *(each for each in vars(itertools).values() if isinstance(each, type))}


def counters_around(generators: list[FrameType]) -> list[Any]:
    """Return each `enumerate` around these running generators, the first of which yields the loop's items.

    Iterators that are written in C have no frame, so it looks among all objects for those that lead to a generator.
    """
    iterators = [each for each in gc.get_objects() if type(each) in _ITERATORS]
    counters = []
    for iterator in iterators:
        frame = _generator_behind(iterator, generators)
        if frame is None:
            continue
        if type(iterator) is not enumerate:
            raise CannotTell(f"{type(iterator).__name__}() stands around it, and a resume cannot move that on")
        if not all(map(scopes.only_passes_on, generators[1 : generators.index(frame) + 1])):
            raise CannotTell("enumerate() counts the items of another generator, and a resume cannot move that on")
        counters.append(iterator)
    return counters


def is_zipped_after_generator(running: FrameType) -> bool:
    """Say whether a `zip` takes an item from another kind of generator before it asks the one that has this frame."""
    zips = [each for each in gc.get_objects() if type(each) is zip]
    for iterators in gc.get_referents(*zips):
        if type(iterators) is not tuple:
            continue
        generators = [each for each in iterators if type(each) is GeneratorType]
        running_frames = [each.gi_frame for each in generators]
        if running in running_frames:
            earlier = generators[: running_frames.index(running)]
            return any(each.gi_code is not running.f_code for each in earlier)  # another run's steps resume too
    return False


def _generator_behind(iterator: object, generators: list[FrameType]) -> FrameType | None:
    inner = gc.get_referents(iterator)
    inner += [item for each in inner if type(each) is tuple for item in each]  # as `zip` holds its iterators
    for each in inner:
        if type(each) is GeneratorType and each.gi_running and each.gi_frame in generators:
            return each.gi_frame
        if type(each) is enumerate and (frame := _generator_behind(each, generators)):
            return frame
    return None


def advance_counter(counter: Any, turns: int) -> None:
    """Python has no call for it. The count is the object's first field, which is checked before it is written."""
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    _, (_, count) = counter.__reduce__()
    if field.value != count:
        raise CannotTell("the count of the enumerate() around it cannot be set")
    field.value += turns


def is_tqdm(value: object) -> bool:
    return any(base.__name__ == "tqdm" and base.__module__ == "tqdm.std" for base in type(value).__mro__)


def advance_bar(bar: Any, count: float) -> None:
    """Move it on without taking that for speed."""
    bar.n = bar.last_print_n = bar.initial = count


def advance_bars_around(generators: list[FrameType], turns: int) -> None:
    for frame in generators:
        variables = frames.of_frame(frame)
        if is_tqdm(bar := variables.get("self")) and "n" in variables:  # tqdm counts in a variable while it iterates
            count = variables["n"] + turns
            advance_bar(bar, count)
            frames.rebind(frame, "n", count)

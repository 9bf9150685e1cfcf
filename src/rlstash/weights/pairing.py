"""Which stored weight goes to which of the target's, and what is left over on each side. It reads no array."""

from collections.abc import Iterable
from typing import NamedTuple

from rlstash.weights import names
from rlstash.weights.names import Rename, Renamed, Shapes
from rlstash.weights.stored import StoredWeights
from rlstash.weights.target import Leaf


class Pairing(NamedTuple):
    """Skipped names are in none of the first five."""

    found: dict[str, str]  # {the target's name: the stored name}
    mismatched: list[str]  # those of `found` whose shapes differ
    tied: list[str]  # the target's, which the source lacks, but which are one weight with one of `found`
    missing: Shapes  # the target's, which the source lacks
    unexpected: Shapes  # the source's, after `rename`, which the target lacks
    renamed: Renamed
    unused_globs: list[str]


def pair(
    own: dict[str, Leaf], stored: StoredWeights, rename: Rename, skip: list[str], of_adapter: dict[str, str]
) -> Pairing:
    """`of_adapter` has the target's names for those in the file of its peft adapter, which lacks all other weights."""
    renamed = names.renamed(stored.entries, rename)
    pairs = names.Matcher(own).pairs(renamed.stored)
    by_adapter = {of_adapter[name]: name for name in renamed.stored if name in of_adapter}
    pairs |= by_adapter
    skipped, unused_globs = _skipped([*own, *renamed.stored], pairs, skip)
    if by_adapter:
        skipped |= own.keys() - pairs.keys() - set(of_adapter.values())
    wanted = {name: leaf for name, leaf in own.items() if name not in skipped}
    found = {name: renamed.stored[pairs[name]] for name in wanted if name in pairs}
    mismatched = [name for name, old in found.items() if own[name].shape not in (None, stored.shape(old))]
    tied, missing = _not_found(wanted, found)
    unexpected = _unexpected(stored, renamed, skipped.union(pairs.values()))
    return Pairing(found, mismatched, tied, missing, unexpected, renamed, unused_globs)


def _skipped(every_name: list[str], pairs: dict[str, str], globs: Iterable[str]) -> tuple[set[str], list[str]]:
    """Return the names to leave out, and the globs that match none. A name takes its partner with it."""
    matched = set()
    unused_globs = []
    for glob in dict.fromkeys(globs):
        matches = [name for name in every_name if names.matches(name, glob)]
        matched.update(matches)
        if not matches:
            unused_globs.append(glob)
    skipped = set(matched)
    for partners in pairs.items():
        if not matched.isdisjoint(partners):
            skipped.update(partners)
    return skipped, unused_globs


def _not_found(wanted: dict[str, Leaf], found: dict[str, str]) -> tuple[list[str], Shapes]:
    """Return the tied ones and the missing ones. A plain number is neither, since it may be a setting."""
    identities = {wanted[name].identity for name in found} - {None}
    tied = []
    missing = {}
    for name, leaf in wanted.items():
        if name in found or type(leaf.value) in (int, float):
            continue
        if leaf.identity in identities:
            tied.append(name)
        else:
            missing[name] = leaf.shape
    return tied, missing


def _unexpected(stored: StoredWeights, renamed: Renamed, used: set[str]) -> Shapes:
    arrays = stored.arrays()
    return {new: arrays[old].shape for new, old in renamed.stored.items() if new not in used and old in arrays}

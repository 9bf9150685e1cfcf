"""Rereading every byte of a run."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlstash.errors import CorruptCheckpoint
from rlstash.storage import Storage
from rlstash.store import lost_manifests
from rlstash.store.format import Chunk, decode, read_body
from rlstash.store.history import CONTROL, ControlFile, History
from rlstash.store.reading import Damage, chunks_of, fetch

_BATCH = 256  # chunks between two reports of progress


class Finding(NamedTuple):
    file: str
    problem: str
    manifest: ControlFile | None = None
    arrays: tuple[str, ...] = ()


def verify(
    history: History, manifests: list[ControlFile] | None = None, progress: Callable[[int], None] = lambda size: None
) -> list[Finding]:
    """Return the damage in `manifests`, or in the whole run. `progress` hears of each head's `total_bytes` in parts."""
    findings: list[Finding] = []
    if manifests is None:
        manifests = list(history.manifests.values())
        findings += _check_small_files(history)
        if not any(each.file.endswith(".base") for each in findings):  # without it, the lineage is unknown
            findings += _check_for_lost_manifests(history)
    undamaged: set[tuple[str | None, Chunk]] = set()  # by pack, since checkpoints share chunks
    for manifest in manifests:
        try:
            history.head(manifest)
            found = _check_chunks(history.storage, manifest, undamaged, progress)
        except CorruptCheckpoint as error:
            found = [Finding(manifest.name, str(error), manifest)]
        except FileNotFoundError:
            continue
        if found and history.storage.exists(manifest.name):  # a missing pack is damage only while its manifest stays
            findings += found
    return findings


def _check_small_files(history: History) -> Iterator[Finding]:
    names = [each.name for kind in ("claim", "base", "done", "score", "tag") for each in history.files[kind]]
    for name in ("rlstash-run", *names):
        try:
            decode(history.storage.read(name), Any, name)
        except CorruptCheckpoint as error:
            yield Finding(name, str(error))
        except FileNotFoundError:
            pass  # deleted meanwhile


def _check_for_lost_manifests(history: History) -> Iterator[Finding]:
    try:
        lost_manifests.check_despite_races(history)
    except CorruptCheckpoint as error:
        yield Finding(CONTROL, str(error))


def _check_chunks(
    storage: Storage, manifest: ControlFile, undamaged: set[tuple[str | None, Chunk]], progress: Callable[[int], None]
) -> list[Finding]:
    contents = read_body(storage, manifest.name).contents
    packs = contents.pack_names()
    wanted = [each for blob in contents.blobs for each in chunks_of(blob, manifest.name)]
    damage: list[Damage] = []
    for start in range(0, len(wanted), _BATCH):
        batch = wanted[start : start + _BATCH]
        unchecked = [each for each in batch if (packs.get(each.chunk.pack), each.chunk) not in undamaged]
        found = fetch(storage, packs, unchecked)
        bad = {each.wanted.chunk for each in found}
        undamaged.update((packs.get(each.chunk.pack), each.chunk) for each in unchecked if each.chunk not in bad)
        damage += found
        progress(sum(each.size for each in batch))
    return _by_pack(manifest, damage)


def _by_pack(manifest: ControlFile, damage: list[Damage]) -> list[Finding]:
    arrays: dict[tuple[str, str], list[str]] = {}
    for each in damage:
        arrays.setdefault((each.pack, each.why), []).append(each.wanted.path)
    return [
        Finding(pack, f"{pack} {why}", manifest, tuple(dict.fromkeys(paths))) for (pack, why), paths in arrays.items()
    ]

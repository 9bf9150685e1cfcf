"""Rereading every byte of a run."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlstash.errors import CorruptCheckpoint
from rlstash.storage import Storage
from rlstash.store import damage_notes, lost_manifests
from rlstash.store.format import PUBLISHED, Contents, decode, read_bodies
from rlstash.store.history import CONTROL, ControlFile, History
from rlstash.store.places import Place, as_stored, place_of
from rlstash.store.reading import Damage, chunks_of, fetch

_BATCH = 256  # chunks between two reports of progress

_Checked = dict[Place, Damage | None]  # checkpoints and ranks share chunks, and each is read once


class Finding(NamedTuple):
    file: str
    problem: str
    manifest: ControlFile | None = None
    arrays: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()  # whose arrays those are, if several saved the checkpoint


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
    checked: _Checked = {}
    for manifest in manifests:
        try:
            history.head(manifest)
            found = _check_manifest(history.storage, manifest, checked, progress)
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


def _check_manifest(
    storage: Storage, manifest: ControlFile, checked: _Checked, progress: Callable[[int], None]
) -> list[Finding]:
    """Return a finding for each pack and kind of damage."""
    bodies = read_bodies(storage, manifest.name)
    harmed: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)  # each rank and array
    for rank, body in enumerate(bodies):
        for damage in _check_chunks(storage, body.contents, manifest.name, checked, progress):
            harmed[damage.pack, damage.why].append((rank, damage.wanted.path))
    if PUBLISHED in bodies[0].versions:
        damage_notes.leave(storage, [pack for pack, _ in harmed])
    findings = []
    for (pack, why), users in harmed.items():
        arrays = tuple(dict.fromkeys(path for _, path in users))
        ranks = tuple(dict.fromkeys(rank for rank, _ in users)) if len(bodies) > 1 else ()
        findings.append(Finding(pack, f"{pack} {why}", manifest, arrays, ranks))
    return findings


def _check_chunks(
    storage: Storage, contents: Contents, where: str, checked: _Checked, progress: Callable[[int], None]
) -> Iterator[Damage]:
    packs = contents.pack_names()
    wanted = [each for blob in contents.blobs for each in chunks_of(blob, where)]
    for start in range(0, len(wanted), _BATCH):
        chunks = wanted[start : start + _BATCH]
        batch = [(place_of(each.chunk, packs), each) for each in as_stored(contents, chunks)]
        found = fetch(storage, packs, [each for place, each in batch if place not in checked])
        checked.update({place_of(each.wanted.chunk, packs): each for each in found})
        for place, each in batch:
            if damage := checked.setdefault(place, None):
                yield damage._replace(wanted=each)
        progress(sum(each.size for each in chunks))

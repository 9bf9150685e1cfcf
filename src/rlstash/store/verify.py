"""Rereading every byte of a run."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlstash.errors import CorruptCheckpoint
from rlstash.storage import Storage
from rlstash.store.format import Chunk, decode, read_body
from rlstash.store.history import ControlFile, History
from rlstash.store.reading import Wanted, chunks_of, fetch


class Finding(NamedTuple):
    file: str
    problem: str
    manifest: ControlFile | None = None
    arrays: tuple[str, ...] = ()


def verify(
    history: History, manifests: list[ControlFile] | None = None, progress: Callable[[int], None] = lambda size: None
) -> list[Finding]:
    """Return the damage in `manifests`, or in the whole run. `progress` hears of each head's `total_bytes` in parts."""
    storage, findings = history.storage, []
    if manifests is None:
        manifests = list(history.manifests.values())
        small = [each.name for kind in ("claim", "base", "done", "score", "tag") for each in history.files[kind]]
        for name in ("rlstash-run", *small):
            try:
                decode(storage.read(name), Any, name)
            except CorruptCheckpoint as error:
                findings.append(Finding(name, str(error)))
            except FileNotFoundError:
                pass  # collected meanwhile
    sound: set[tuple[int, Chunk]] = set()  # checkpoints of one epoch share chunks
    for manifest in manifests:
        try:
            history.head(manifest)
            found = list(_check(storage, manifest, sound, progress))
        except CorruptCheckpoint as error:
            found = [Finding(manifest.name, str(error), manifest)]
        except FileNotFoundError:
            continue
        if found and storage.exists(manifest.name):  # a missing pack is damage only while its manifest stays
            findings += found
    return findings


def _check(
    storage: Storage, manifest: ControlFile, sound: set[tuple[int, Chunk]], progress: Callable[[int], None]
) -> Iterator[Finding]:
    contents, epoch = read_body(storage, manifest.name).contents, manifest.id[0]
    packs = {pack.number: pack.name for pack in contents.packs}
    wanted: list[Wanted] = [each for blob in contents.blobs for each in chunks_of(blob, manifest.name)]
    bad: dict[tuple[str, str], dict[str, None]] = {}
    for start in range(0, len(wanted), 256):
        batch = wanted[start : start + 256]
        damaged = fetch(storage, packs, [each for each in batch if (epoch, each.chunk) not in sound])
        for damage in damaged:
            bad.setdefault((damage.pack, damage.why), {})[damage.wanted.path] = None
        sound |= {(epoch, each.chunk) for each in batch} - {(epoch, damage.wanted.chunk) for damage in damaged}
        progress(sum(each.size for each in batch))
    for (pack, why), arrays in bad.items():
        yield Finding(pack, f"{pack} {why}", manifest, tuple(arrays))

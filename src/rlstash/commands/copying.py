"""What `rlstash cp` does: any source into a run. store/copying.py has the protocol between two runs."""

import os

import msgspec
import xxhash

from rlstash import sources, tree
from rlstash.arguments import whole_number
from rlstash.commands import Progress, no_progress
from rlstash.readers import Reader
from rlstash.run.config import capture_config
from rlstash.storage import Folder, Location, Storage, locate
from rlstash.store import kind_at
from rlstash.store.copying import Destination, copy_checkpoint, copy_run
from rlstash.store.format import ORIGIN
from rlstash.store.saver import Notes
from rlstash.text import encodable
from rlstash.tree import dropping

_HASHED_AT_ONCE = 16 << 20


def copy(
    source: Location, destination: Location, *, step: int | None = None, progress: Progress = no_progress
) -> list[int]:
    """Copy a run, one checkpoint, a pool's member, or another tool's file or folder. Return the steps that were new.

    `step` renumbers a single checkpoint.
    """
    step = None if step is None else whole_number("step", step)
    readers = sources.readers(source, required=True)
    if step is not None and len(readers) > 1:
        raise ValueError(f"A step can be given to one checkpoint, but {source!r} holds {len(readers)}.")
    if _same_place(locate(source), locate(destination)):
        raise ValueError(f"{os.fspath(destination)!r} is the source itself. Copy to another location.")
    with Destination(locate(destination), dropping.cut) as target:
        if readers[0].stored is None:
            _copy_files(readers, target, step, progress)
        elif step is None and kind_at(locate(source)) == "run":
            copy_run(locate(source), target, progress)
        else:
            with sources.held(source) as reader:
                assert reader.stored is not None
                copy_checkpoint(reader.stored, target, reader.stored.step if step is None else step, progress)
    return target.copied


def _copy_files(readers: list[Reader], target: Destination, step: int | None, progress: Progress) -> None:
    """Each is read whole, as its format demands, and taken out of `readers` so that it is freed before the next."""
    steps = [each.step or 0 for each in readers] if step is None else [step]
    done = _copied_before(readers, steps, target)
    del readers[:done]
    del steps[:done]
    if readers:
        target.check_room(steps[0], readers[0].where)
        target.keep = None
    for index, number in enumerate(steps):
        progress(index, len(steps))
        _copy_file(readers.pop(0), target, number)


def _copied_before(readers: list[Reader], steps: list[int], target: Destination) -> int:
    """Return how many of the files an earlier copy has got past."""
    if target.newest is None or target.newest.step not in steps:
        return 0
    index = steps.index(target.newest.step)
    origin = target.newest.body.versions.get(ORIGIN)
    if origin != _digest(tree.capture(readers[index].load())):
        return 0
    target.warn_if_lacking(steps[:index])
    return index + 1


def _copy_file(reader: Reader, target: Destination, step: int) -> None:
    trees = {"state": tree.capture(reader.load())}
    if config := reader.config():
        trees["config"] = capture_config(config)
    metrics = {encodable(name): value for name, value in reader.metrics().items()}
    versions = {ORIGIN: _digest(trees["state"])}  # and no other: by that, readers/run.py knows a copy of a file
    target.save(step, trees, Notes(metrics, versions, parent=encodable(reader.where)))


def _digest(snapshot: tree.Snapshot) -> str:
    digest = xxhash.xxh3_128(msgspec.msgpack.encode(snapshot.structure))
    for blob in snapshot.blobs:
        for start in range(0, blob.data.nbytes, _HASHED_AT_ONCE):
            stop = min(start + _HASHED_AT_ONCE, blob.data.nbytes)
            if hasattr(blob.data, "read"):  # a window onto a strided array
                digest.update(blob.data.read(start, stop))
            else:
                digest.update(blob.data.reshape(-1).view("u1")[start:stop])
    return digest.hexdigest()


def _same_place(one: Storage, other: Storage) -> bool:
    if isinstance(one, Folder) and isinstance(other, Folder):
        return os.path.realpath(one.url) == os.path.realpath(other.url)
    return one.url == other.url

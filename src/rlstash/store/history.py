"""What one listing of a run's control folder says: its checkpoints, their lineage, and what is pinned to them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_64_hexdigest

from rlstash.errors import CorruptCheckpoint, DamageWarning, warn
from rlstash.storage import Storage
from rlstash.store.format import Base, Head, Id, decode, read_head
from rlstash.threads import lazy

T = TypeVar("T")

CONTROL = "control"
DELETE_MARKER = "doom"  # the kind of file that a collector writes before it deletes a checkpoint
PACK = re.compile(r"(?P<epoch>\d{6,19})-(?P<sequence>\d{8,19})-\d+\.pack(\.[0-9a-f]{12}\.tmp)?", re.ASCII)
_NAME = re.compile(
    r"(?P<epoch>\d{6,19})-(?P<sequence>\d{8,19})(?P<fields>(?:\.[0-9a-f]+)*)\.(?P<kind>[a-z]+)"
    r"(?P<unfinished>\.[0-9a-f]{12}\.tmp)?",
    re.ASCII,
)
_FIELD_COUNTS = {
    "claim": 0,
    "base": 0,
    "done": 0,
    "manifest": 1,
    "score": 1,
    "hold": 1,
    DELETE_MARKER: 1,
    "tag": 2,
    "cursor": 2,
}
_NUMBERED = ("manifest", "score", "tag")
_STEPS_IN_A_MESSAGE = 12


class ControlFile(NamedTuple):
    """A control file, named `epoch-sequence.fields.kind`. Those of a whole epoch have sequence 0."""

    id: Id
    kind: str
    fields: tuple[str, ...]
    name: str

    @property
    def epoch(self) -> int:
        return self.id[0]

    @property
    def number(self) -> int:
        """A manifest's step; the order of a score or a tag."""
        return int(self.fields[-1])

    @property
    def key(self) -> str:
        """What stands for the name of a tag, or of a cursor's follower."""
        return self.fields[0]


def stem(id: Id) -> str:
    epoch, sequence = id
    return f"{epoch:06}-{sequence:08}"


def control_file(id: Id, kind: str, *fields: object) -> ControlFile:
    texts = tuple(map(str, fields))
    return ControlFile(id, kind, texts, f"{CONTROL}/" + ".".join((stem(id), *texts, kind)))


def key(name: str) -> str:
    """Return what stands for a user's tag or follower name in file names."""
    return xxh3_64_hexdigest(name.encode())


def replaced(manifests: list[ControlFile]) -> set[Id]:
    """Return those in a lineage whose step was saved again."""
    found = set()
    lowest_later_step = math.inf
    for manifest in reversed(manifests):
        if manifest.number >= lowest_later_step:
            found.add(manifest.id)
        else:
            lowest_later_step = manifest.number
    return found


class History:
    """A listing is not a snapshot: a file that it names may be gone, and then reading it is a `FileNotFoundError`."""

    def __init__(self, storage: Storage, earlier: "History | None" = None) -> None:
        self.storage = storage
        # Files never change, so what an earlier listing read of them still holds.
        parsed = earlier._parsed if earlier else {}
        read = earlier._read if earlier else {}
        self._parsed: dict[str, ControlFile | None] = {
            name: parsed[name] if name in parsed else _parse(name) for name in storage.list(CONTROL)
        }
        self._read: dict[ControlFile, Any] = {each: read[each] for each in self._parsed.values() if each in read}
        self.files: dict[str, list[ControlFile]] = defaultdict(list)
        for each in sorted(filter(None, self._parsed.values())):
            self.files[each.kind].append(each)
        self.manifests = {each.id: each for each in self.files["manifest"]}
        self.last_claim = self._last_claim()

    def _last_claim(self) -> int:
        """A half-written claim must not count: an old writer looks only at the epoch right after its own."""
        newest = [self.files[kind][-1] for kind in ("claim", "base", "manifest") if self.files[kind]]
        return max((each.epoch for each in newest), default=0)

    def again(self) -> "History":
        return History(self.storage, self)

    @lazy
    def _start(self) -> tuple[int, Base]:
        """The latest epoch that began, and its base. A claim with no base is skipped."""
        epochs = {each.epoch for each in (*self.files["base"], *self.files["manifest"])}
        for epoch in sorted(epochs, reverse=True):
            base = self._base_of(epoch)
            if base is not None:
                return epoch, base
        return 0, Base([], None)

    def _base_of(self, epoch: int) -> Base | None:
        own = [each for each in self.files["manifest"] if each.epoch == epoch]
        try:
            return self.read(control_file((epoch, 0), "base"), Base)
        except (CorruptCheckpoint, FileNotFoundError) as error:
            for manifest in own:
                if head := self.head_or_none(manifest):
                    return head.base
            warn(f"The record of restart {epoch} is damaged, so a rewind may be undone: {error}", DamageWarning)
        if not own:
            return None
        # Its checkpoints are damaged, which is not the same as absent.
        last_of_each = dict(each.id for each in self.files["manifest"] if each.epoch < epoch)
        return Base(list(last_of_each.items()), None)

    @property
    def epoch(self) -> int:
        epoch, _ = self._start
        return epoch

    @property
    def base(self) -> Base:
        _, base = self._start
        return base

    @lazy
    def lineage(self) -> list[ControlFile]:
        """The manifests that led to the run's present, oldest first. The others are set aside."""
        present = self.epoch
        ends = dict(self.base.epoch_ends)
        return [
            manifest
            for (epoch, sequence), manifest in self.manifests.items()
            if epoch == present or sequence <= ends.get(epoch, 0)
        ]

    @lazy
    def current(self) -> list[ControlFile]:
        """The run's checkpoints: its lineage, with one manifest for each step."""
        old = replaced(self.lineage)
        return [each for each in self.lineage if each.id not in old]

    @property
    def finished(self) -> bool:
        return control_file((self.epoch, 0), "done") in self.files["done"]

    def read(self, file: ControlFile, kind: type[T]) -> T:
        where = f"{self.storage.url}/{file.name}"
        return self._once(file, lambda: decode(self.storage.read(file.name), kind, where))

    def head(self, manifest: ControlFile) -> Head:
        head = self._once(manifest, lambda: read_head(self.storage, manifest.name))
        if (head.id, head.step) != (manifest.id, manifest.number):
            raise CorruptCheckpoint(f"{self.storage.url}/{manifest.name} holds another checkpoint than its name says.")
        return head

    def head_or_none(self, manifest: ControlFile) -> Head | None:
        """None if the manifest is damaged or gone."""
        try:
            return self.head(manifest)
        except (CorruptCheckpoint, FileNotFoundError):
            return None

    def pinned(self, kind: str, id: Id) -> list[ControlFile]:
        return self._pinned.get((kind, id), [])

    def metrics(self, manifest: ControlFile) -> dict[str, float]:
        """Those saved with the checkpoint, overridden by each late score in turn."""
        metrics = dict(self.head(manifest).metrics)
        for score in sorted(self.pinned("score", manifest.id), key=lambda each: each.number):
            metrics.update(self.read(score, dict[str, float]))
        return metrics

    @lazy
    def tags(self) -> dict[str, ControlFile]:
        """Each tag's file, by its `key`. A tag that was given again has moved."""
        tags = sorted((each for each in self.files["tag"] if each.id in self.manifests), key=lambda each: each.number)
        return {each.key: each for each in tags}

    def has_tag(self, manifest: ControlFile, name: str) -> bool:
        return self.tags.get(key(name)) in self.pinned("tag", manifest.id)

    def tag_names(self, manifest: ControlFile) -> list[str]:
        names = []
        for tag in self.pinned("tag", manifest.id):
            if self.tags.get(tag.key) == tag:
                with suppress(FileNotFoundError):  # it has just moved to another checkpoint
                    names.append(self.read(tag, str))
        return names

    def steps(self) -> str:
        """The newest steps, for an error message."""
        steps = [str(each.number) for each in self.current[-_STEPS_IN_A_MESSAGE:]]
        if len(self.current) > _STEPS_IN_A_MESSAGE:
            steps.insert(0, "...")
        return ", ".join(steps) or "none"

    @lazy
    def _pinned(self) -> dict[tuple[str, Id], list[ControlFile]]:
        pinned = defaultdict(list)
        for kind in ("score", "tag", "hold", DELETE_MARKER):
            for each in self.files[kind]:
                pinned[kind, each.id].append(each)
        return pinned

    def _once(self, file: ControlFile, read: Callable[[], T]) -> T:
        if file not in self._read:
            self._read[file] = read()
        value: T = self._read[file]
        return value


def _parse(name: str) -> ControlFile | None:
    match = _NAME.fullmatch(name)
    if not match:
        return None
    fields = tuple(match["fields"].split(".")[1:])
    kind = match["kind"]
    if len(fields) != _FIELD_COUNTS.get(kind) or (kind in _NUMBERED and not fields[-1].isdigit()):
        return None
    id = int(match["epoch"]), int(match["sequence"])
    return ControlFile(id, "tmp" if match["unfinished"] else kind, fields, f"{CONTROL}/{name}")

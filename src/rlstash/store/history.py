"""What a listing of a run's control folder says: its checkpoints, their lineage, and what is pinned to them."""

import re
import weakref
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_64_hexdigest

from rlstash.errors import CorruptCheckpoint, DamageWarning, warn
from rlstash.storage import Storage
from rlstash.storage.listing import Listing
from rlstash.storage.names import Range
from rlstash.store.format import Base, Head, Id, decode, read_head
from rlstash.store.lineage import Lineage
from rlstash.threads import lazy

T = TypeVar("T")

CONTROL = "control"
DELETE_MARKER = "doom"  # the kind of file that a collector writes before it deletes a checkpoint
THINNING = "thinning"  # the kind that pins a checkpoint while its thin manifest is written
PACK = re.compile(
    r"(?P<epoch>\d{6,19})-(?P<sequence>\d{8,19})-\d+(-rank(?P<rank>\d{1,9}))?\.pack(\.[0-9a-f]{12}\.tmp)?", re.ASCII
)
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
    THINNING: 1,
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
    def generation(self) -> int:
        """How often a manifest has been thinned, which the zeros before its step count."""
        return len(self.fields[-1]) - len(str(self.number))

    @property
    def key(self) -> str:
        """What stands for the name of a tag, or of a cursor's follower."""
        return self.fields[0]


class _Start(NamedTuple):
    epoch: int
    base: Base
    last_sequences: dict[int, int]  # of the earlier epochs


def stem(id: Id) -> str:
    epoch, sequence = id
    return f"{epoch:06}-{sequence:08}"


def pack_name(prefix: str, number: int, rank: int = 0) -> str:
    return f"packs/{prefix}-{number}-rank{rank}.pack" if rank else f"packs/{prefix}-{number}.pack"


def rank_of_pack(name: str) -> int:
    """Return which rank wrote it."""
    match = PACK.fullmatch(name.removeprefix("packs/"))
    return int(match["rank"] or 0) if match else 0


def control_file(id: Id, kind: str, *fields: object) -> ControlFile:
    texts = tuple(map(str, fields))
    return ControlFile(id, kind, texts, f"{CONTROL}/" + ".".join((stem(id), *texts, kind)))


def thinner(manifest: ControlFile) -> ControlFile:
    """Return the manifest that takes this one's place when the checkpoint loses parts."""
    return control_file(manifest.id, "manifest", f"0{manifest.fields[-1]}")


def key(name: str) -> str:
    """Return what stands for a user's tag or follower name in file names."""
    return xxh3_64_hexdigest(name.encode())


def files_of(id: Id) -> Range:
    """The names of one checkpoint's manifest and pins."""
    return stem(id), stem(id) + "/"  # "/" sorts between "." and the digits


def files_from(id: Id) -> Range:
    """The names of a checkpoint's files, and of all later ones and later epochs."""
    return stem(id), ":"  # ":" sorts after the digits


class History:
    """A run's control files. `refresh` updates it in place, with work only for the files that came or went.

    A listing is not a snapshot: a file that it names may be gone, and then reading it is a `FileNotFoundError`.

    Args:
        names: an excerpt of the control folder, which then stands in for a listing.

    Attributes:
        files: by kind, in order.
        manifests: by id, oldest first.
    """

    def __init__(self, storage: Storage, names: list[str] | None = None) -> None:
        self.storage = storage
        self.is_excerpt = names is not None
        self._read: dict[ControlFile, Any] = {}  # files never change, so this holds while they are there
        self._trackers: list[weakref.ref[set[Id]]] = []
        self._vanished: set[ControlFile] = set()  # manifests whose successors have yet to be looked for
        self._load(storage.list(CONTROL) if names is None else names)

    def _load(self, names: list[str]) -> None:
        self._listing = Listing(self.storage, CONTROL, names)
        self.files: dict[str, list[ControlFile]] = defaultdict(list)
        self._pinned: dict[tuple[str, Id], list[ControlFile]] = {}
        for file in sorted(filter(None, map(_parse, self._listing.names))):
            self.files[file.kind].append(file)
            self._pinned.setdefault((file.kind, file.id), []).append(file)
        self._forget("_start", "_lineage", "tags")
        self.manifests: dict[Id, ControlFile] = {each.id: self._manifest_of(each.id) for each in self.files["manifest"]}
        self._is_torn = False

    @classmethod
    def of_one(cls, storage: Storage, id: Id) -> "History":
        """List just one checkpoint's manifest and pins."""
        return cls(storage, list(storage.list_within(CONTROL, [files_of(id)])))

    def excerpt(self, id: Id) -> "History":
        """Return what is known of one checkpoint, as a history that a `refresh` of this one leaves alone."""
        files = [each for kind in _FIELD_COUNTS for each in self.pinned(kind, id)]
        excerpt = History(self.storage, [each.name.removeprefix(f"{CONTROL}/") for each in files])
        excerpt._read = {each: self._read[each] for each in files if each in self._read}
        return excerpt

    # Keeping up

    def refresh(self, ranges: Sequence[Range] | None = None) -> None:
        """List again: everything, or at least the names in `ranges`. `is_complete` then says which."""
        if self._is_torn:
            self._reload()
        else:
            self._apply(partial(self._listing.refresh, ranges))
        for manifest in sorted(self._vanished):  # a listing may miss both a manifest and the thin one that replaces it
            if manifest.id not in self.manifests and self.storage.exists(thinner(manifest).name):
                self.assume([thinner(manifest)], are_there=True)
            self._vanished.discard(manifest)

    @property
    def is_complete(self) -> bool:
        return self._listing.is_complete

    def assume(self, files: list[ControlFile], are_there: bool) -> None:
        """Have the next `refresh` know of files that the caller has written or deleted, even if it lists nothing."""
        if not self._is_torn:
            changes = {each.name.removeprefix(f"{CONTROL}/"): are_there for each in files}
            self._apply(partial(self._listing.assume, changes))
            self._vanished.difference_update(files)

    def track(self) -> set[Id]:
        """Return a set of all ids, which gains each id whose files change. The caller removes those it has seen."""
        changed = {id for _, id in self._pinned}
        self._trackers = [each for each in self._trackers if each() is not None]
        self._trackers.append(weakref.ref(changed))
        return changed

    def again(self) -> "History":
        """List the run anew, and leave this history as it is."""
        history = History(self.storage)
        history._read = {
            each: value for each, value in self._read.items() if each in history.pinned(each.kind, each.id)
        }
        return history

    def _apply(self, get_changes: Callable[[], dict[str, bool]]) -> None:
        self._is_torn = True  # until the end: a listing gives each change only once, and Ctrl-C can come anywhere
        for name, is_there in get_changes().items():
            if file := _parse(name):
                self._put(file, is_there)
        if not self._start_holds():
            self._forget("_start", "_lineage")
        self._is_torn = False

    def _reload(self) -> None:
        names = self.storage.list(CONTROL)
        self._tell_trackers([*self.manifests, *(file.id for file in map(_parse, names) if file)])
        self._vanished.update(self.manifests.values())
        self._load(names)

    def _tell_trackers(self, ids: list[Id]) -> None:
        for tracker in self._trackers:
            if (changed := tracker()) is not None:
                changed.update(ids)

    def _start_holds(self) -> bool:
        """It does not if a later epoch has begun, or if it was a guess, for want of a base."""
        if "_start" not in vars(self):
            return False
        latest = self._latest_epoch("base", "manifest")
        return self.epoch == latest and control_file((latest, 0), "base") in self._read

    def _latest_epoch(self, *kinds: str) -> int:
        return max((self.files[kind][-1].epoch for kind in kinds if self.files[kind]), default=0)

    def _put(self, file: ControlFile, is_there: bool) -> None:
        self._tell_trackers([file.id])
        key = file.kind, file.id
        for files in (self.files[file.kind], self._pinned.setdefault(key, [])):
            if is_there:
                insort(files, file)
            else:
                del files[bisect_left(files, file)]
        if not self._pinned[key]:
            del self._pinned[key]
        if not is_there:
            self._read.pop(file, None)
        if file.kind in ("manifest", "tag"):
            self._forget("tags")
        if file.kind == "manifest":
            self._update_manifest(file.id)

    def _update_manifest(self, id: Id) -> None:
        old = self.manifests.get(id)
        new = self._manifest_of(id) if self.pinned("manifest", id) else None
        if new is None:
            self._vanished.add(self.manifests.pop(id))
        else:
            self.manifests[id] = new
            if old is None and id < self.files["manifest"][-1].id:  # an earlier listing missed it, or it came late
                self.manifests = dict(sorted(self.manifests.items()))
        if "_start" in vars(self) and "_lineage" in vars(self):
            if old is not None:
                self._lineage.discard(old)
            if new is not None and self.counts(id):
                self._lineage.add(new)

    def _manifest_of(self, id: Id) -> ControlFile:
        """A thinner one counts only once the one before it is gone."""
        listed = self.pinned("manifest", id)
        return listed[0] if len(listed) == 1 else min(listed, key=lambda each: each.generation)

    def _forget(self, *lazy_values: str) -> None:
        for name in lazy_values:
            vars(self).pop(name, None)

    # What it says

    @property
    def last_claim(self) -> int:
        """A half-written claim must not count: an old writer looks only at the epoch right after its own."""
        return self._latest_epoch("claim", "base", "manifest")

    @lazy
    def _start(self) -> _Start:
        """The latest epoch that began, and its base. A claim with no base is skipped."""
        epochs = {each.epoch for each in (*self.files["base"], *self.files["manifest"])}
        for epoch in sorted(epochs, reverse=True):
            base = self._base_of(epoch)
            if base is not None:
                return _Start(epoch, base, dict(base.epoch_ends))
        return _Start(0, Base([], None), {})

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
        return self._start.epoch

    @property
    def base(self) -> Base:
        return self._start.base

    def counts(self, id: Id) -> bool:
        """Say whether a manifest with this id is in the lineage, and not set aside."""
        epoch, sequence = id
        return epoch == self.epoch or sequence <= self._start.last_sequences.get(epoch, 0)

    @lazy
    def _lineage(self) -> Lineage:
        return Lineage([manifest for id, manifest in self.manifests.items() if self.counts(id)])

    @property
    def lineage(self) -> list[ControlFile]:
        """The manifests that led to the run's present, oldest first. The others are set aside."""
        return self._lineage.manifests

    @property
    def current(self) -> list[ControlFile]:
        """The run's checkpoints: its lineage, with one manifest for each step."""
        return self._lineage.current

    def is_current(self, manifest: ControlFile) -> bool:
        return self._lineage.is_current(manifest)

    @property
    def finished(self) -> bool:
        if self.is_complete:
            return bool(self.pinned("done", (self.epoch, 0)))
        return self.storage.exists(control_file((self.epoch, 0), "done").name)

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

    def _once(self, file: ControlFile, read: Callable[[], T]) -> T:
        value: T = self._read[file] if file in self._read else read()
        self._read[file] = value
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

"""A run's one writer, when that is several ranks. Each writes its own packs, and rank 0 creates the one manifest."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec

from rlstash.errors import RanksDisagree, StorageError
from rlstash.ranks.calls import Call
from rlstash.ranks.joint_team import JointTeam
from rlstash.storage import Storage
from rlstash.store import merging, reuse
from rlstash.store.epochs import Epochs
from rlstash.store.format import Body, Contents, Tree, decode, encode, read_bodies
from rlstash.store.history import CONTROL, ControlFile, History, pack_name, stem
from rlstash.store.keep import Keep
from rlstash.store.lending import Lending
from rlstash.store.metric_history import MetricHistory
from rlstash.store.packing import Packer
from rlstash.store.saver import Notes, Saver, Snapshot, Staged
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.thin_manifest import Cutter
from rlstash.threads import lazy, parallel


class _Position(NamedTuple):
    """Where rank 0 stands. A save that was staged at one position cannot be committed at another."""

    epoch: int
    newest: ControlFile | None


class _Opening(NamedTuple):
    """What rank 0 says as a save begins. No other rank writes before that."""

    manifest: ControlFile
    position: _Position


class _Written(NamedTuple):
    """What a rank reports once its packs are durable."""

    part: str | None  # the file that holds its Body, until the manifest does; rank 0 needs none
    new_bytes: int
    metrics: dict[str, tuple[float, int]]  # means and counts


class _Committed(NamedTuple):
    """What rank 0 answers."""

    position: _Position
    unowned: set[bytes]  # see `merging.with_lent_placed`


class _PassedOnTree(Tree):
    structure: msgspec.Raw  # rank 0 need not decode it


class _Part(Body):
    trees: dict[str, _PassedOnTree]  # type: ignore[assignment]


class _JointSave:
    """One rank's view of a save that is under way."""

    def __init__(self, call: Call, staged_at: _Position | None) -> None:
        self.call = call
        self.opening: _Opening | None = None
        self._staged_at = staged_at

    def open(self, opening: _Opening) -> None:
        self.opening = opening
        self._staged_at = opening.position
        self.call.send("opening", opening)

    def manifest(self) -> ControlFile:
        if self.opening is None:
            self.opening = self.call.receive(0, "opening", _Opening)
        if self.is_stale():
            raise StorageError("It had missed the outcome of an earlier call. The next save writes all anew.")
        return self.opening.manifest

    def is_stale(self) -> bool:
        """Say whether this rank has built on a checkpoint that the save does not follow."""
        return self.opening is not None and self._staged_at not in (None, self.opening.position)

    def name_pack(self, number: int) -> str:
        return pack_name(stem(self.manifest().id), number, self.call.link.rank)


class JointWriter(Saver):
    """One rank's end of the writer. Each method but those for waiting is a call that all ranks make."""

    def __init__(self, storage: Storage, keep: Keep | None, cutter: Cutter, team: JointTeam) -> None:
        super().__init__(storage, Packer(storage, keep.drop if keep else (), team.rank, team.size))
        self._keep = keep
        self._cutter = cutter
        self._team = team
        self._position: _Position | None = None  # None while the packer builds on nothing

    @lazy
    def _epochs(self) -> Epochs:
        """Only rank 0 asks for it, and only where all ranks hear if that fails."""
        return Epochs(self.storage, self._keep, self._cutter)

    @property
    def newest(self) -> ControlFile | None:
        if self._team.rank == 0:
            return self._epochs.newest
        return self._position.newest if self._position else None

    def reload(self) -> History:
        """All go by rank 0's listing, since another host's may be stale."""

        def names() -> list[str]:
            files = self._epochs.reload().files
            return [each.name.removeprefix(f"{CONTROL}/") for each in files["base"] + files["manifest"]]

        self._come_to_rest_before("list the run")
        listed = self._team.on_first("list the run", names)
        return self._epochs.history if self._team.rank == 0 else History(self.storage, listed)

    def start(self, latest_kept: ControlFile | None = None, *, resumed: StoredCheckpoint | None = None) -> None:
        may_reuse = self._move("start training", lambda: self._epochs.start(latest_kept, resumed))
        if resumed is not None and may_reuse:
            self._packer.go_on_from(reuse.as_last_save(resumed, self._team.rank))

    def rewind(self, latest_kept: ControlFile) -> None:
        self._move(f"rewind to step {latest_kept.number}", lambda: self._epochs.rewind(latest_kept))

    def go_on_with_metrics(self, earlier: MetricHistory) -> None:
        if self._team.rank == 0:
            self._epochs.metric_history = earlier

    def check_takeover(self) -> None:
        if self._team.rank == 0:
            self._epochs.check_takeover()

    def finish(self) -> None:
        self._come_to_rest_before("finish the run")
        self._move("finish the run", lambda: self._epochs.finish())

    def unlock(self) -> None:
        if "_epochs" in vars(self):
            self._epochs.unlock()

    def _come_to_rest_before(self, doing: str) -> None:
        """Another rank may have raised the failure of the last save already, and be making the next call."""
        try:
            self._come_to_rest()
        except BaseException as error:
            self._team.call(doing).abort(error)
            raise

    def _move(self, doing: str, work: Callable[[], object]) -> Any:
        """Have rank 0 do something that may change its position, and return the result."""
        result, position = self._team.on_first(doing, lambda: (work(), self._position_of_first()))
        self._go_to(msgspec.convert(position, _Position))
        return result

    def _position_of_first(self) -> _Position:
        return _Position(self._epochs.epoch, self._epochs.newest)

    def _go_to(self, position: _Position | None) -> None:
        if position != self._position:
            self._start_anew()
            self._position = position

    # A save

    def save(
        self,
        step: int,
        trees: Mapping[str, Snapshot],
        notes: Notes,
        *,
        trust_hints: bool = True,
        on_copied: Callable[[], None] | None = None,
    ) -> None:
        """It waits for other ranks only if staging cannot hold the state."""
        self.wait()
        save = _JointSave(self._team.call(f"save step {step}"), self._position)
        with self._recovering(save), save.call.failing_together():
            if self._team.rank == 0:
                manifest = self._epochs.begin_save(step)
                self._go_to(self._position_of_first())
                save.open(_Opening(manifest, self._position_of_first()))
            staged = self._stage(trees, notes, trust_hints, save.name_pack, Lending(save.call))
            if on_copied is not None:
                on_copied()
        self._in_background(lambda: self._commit(save, staged))

    def _commit(self, save: _JointSave, staged: Staged) -> None:
        def create(reports: list[Any]) -> _Committed:
            return self._create_manifest(save.manifest(), staged.notes, body, msgspec.convert(reports, list[_Written]))

        with self._recovering(save):
            with save.call.failing_together():
                body, written = self._write(staged, save.name_pack)
                last_save = staged.save.as_last_save(body.contents)
            committed = msgspec.convert(save.call.conclude(written, create), _Committed)
        self._position = committed.position
        last_save.stop_borrowing(committed.unowned)
        self._build_on(staged.save, last_save)
        if self._team.rank == 0:
            self._epochs.clean_up_after(save.manifest())
        if written.part is not None:
            with suppress(StorageError):  # it is an orphan now, which collection finds
                self.storage.delete(written.part)

    def _write(self, staged: Staged, name_pack: Callable[[int], str]) -> tuple[Body, _Written]:
        save, notes = staged.save, staged.notes
        part = None
        try:
            body = staged.write()
            save.make_durable()
            if self._team.rank:
                part = name_pack(next(self._packer.pack_numbers))
                self.storage.create(part, [encode(body, 2)], durable=False)
        except BaseException:
            save.discard()
            raise
        metrics = {name: (mean, notes.counts.get(name, 1)) for name, mean in notes.metrics.items()}
        return body, _Written(part, save.new_bytes(), metrics)

    def _create_manifest(self, manifest: ControlFile, notes: Notes, own: Body, reports: list[_Written]) -> _Committed:
        def predecessor() -> list[Contents]:
            newest = self._epochs.newest
            return [body.contents for body in read_bodies(self.storage, newest.name)] if newest else []

        epochs = self._epochs
        try:
            parts = [(rank, report.part) for rank, report in enumerate(reports) if report.part]
            bodies = [own, *parallel(self._read_part, parts, self.storage.streams)]
            placed, unowned = merging.with_lent_placed([body.contents for body in bodies], predecessor)
            bodies = [msgspec.structs.replace(body, contents=each) for body, each in zip(bodies, placed, strict=True)]
            notes = notes._replace(metrics=merging.pooled(report.metrics for report in reports))
            draft = epochs.draft(manifest, notes, bodies, sum(report.new_bytes for report in reports))
        except BaseException as error:
            epochs.check_epoch()  # a new writer deletes the parts as orphans
            epochs.explain_unsaved(error, manifest.number)
            raise
        epochs.check_epoch()
        epochs.commit(draft)
        return _Committed(self._position_of_first(), unowned)

    def _read_part(self, rank_and_name: tuple[int, str]) -> Body:
        rank, name = rank_and_name
        try:
            return decode(self.storage.read(name), _Part, f"{self.storage.url}/{name}")
        except FileNotFoundError:
            raise RanksDisagree(
                f"The ranks cannot see each other's files: rank {rank} has written {name} in {self.storage.url!r}, "
                "and rank 0 does not find it. Use a bucket, or a folder that all hosts share."
            ) from None

    @contextmanager
    def _recovering(self, save: _JointSave) -> Iterator[None]:
        """After a failed save, free its space, and build on nothing that the next cannot use."""
        try:
            yield
        except BaseException:
            failure = save.call.failure
            may_have_cost_the_epoch = failure is None or (failure.rank == 0 and save.opening is not None)
            if save.is_stale() or may_have_cost_the_epoch:
                self._go_to(None)
            if self._team.rank == 0 and save.opening is not None:
                self._epochs.discard_packs(save.manifest())
            raise

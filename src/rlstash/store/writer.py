"""A run's one writer, when that is a single process."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from rlstash.storage import Storage
from rlstash.store import reuse
from rlstash.store.epochs import Epochs
from rlstash.store.history import ControlFile, History, pack_name, stem
from rlstash.store.keep import Keep
from rlstash.store.metric_history import MetricHistory
from rlstash.store.packing import Packer
from rlstash.store.saver import Notes, Saver, Snapshot, Staged
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.thin_manifest import Cutter


class Writer(Saver):
    """Claims an epoch when it is made.

    Args:
        cutter: carries out `keep.drop` on a state's structure.
    """

    def __init__(self, storage: Storage, keep: Keep | None, cutter: Cutter | None = None) -> None:
        super().__init__(storage, Packer(storage, keep.drop if keep else ()))
        self.epochs = Epochs(storage, keep, cutter)
        self._packer_epoch = self.epochs.epoch

    @property
    def newest(self) -> ControlFile | None:
        return self.epochs.newest

    def reload(self) -> History:
        self._come_to_rest()
        return self.epochs.reload()

    def start(self, latest_kept: ControlFile | None = None, *, resumed: StoredCheckpoint | None = None) -> None:
        may_reuse = self.epochs.start(latest_kept, resumed)
        self._follow_epoch()
        if resumed is not None and may_reuse:
            self._packer.go_on_from(reuse.as_last_save(resumed))

    def rewind(self, latest_kept: ControlFile) -> None:
        self.epochs.rewind(latest_kept)

    def go_on_with_metrics(self, earlier: MetricHistory) -> None:
        self.epochs.metric_history = earlier

    def save(
        self,
        step: int,
        trees: Mapping[str, Snapshot],
        notes: Notes,
        *,
        trust_hints: bool = True,
        on_copied: Callable[[], None] | None = None,
    ) -> None:
        self.wait()
        manifest = self.epochs.begin_save(step)
        self._follow_epoch()
        try:
            staged = self._stage(trees, notes, trust_hints, partial(pack_name, stem(manifest.id)))
        except BaseException as error:
            self.epochs.explain_unsaved(error, step)
            raise
        if on_copied is not None:
            on_copied()
        self._in_background(lambda: self._commit(manifest, staged))

    def check_takeover(self) -> None:
        self.epochs.check_takeover()

    def finish(self) -> None:
        self._come_to_rest()
        self.epochs.finish()

    def unlock(self) -> None:
        self.epochs.unlock()

    def _follow_epoch(self) -> None:
        if self._packer_epoch != self.epochs.epoch:
            self._start_anew()
            self._packer_epoch = self.epochs.epoch

    def _commit(self, manifest: ControlFile, staged: Staged) -> None:
        save = staged.save
        with ExitStack() as written_ahead:
            try:
                body = staged.write()
                # The disk works on a small state's packs meanwhile, and takes the manifest's bytes along with them.
                draft = self.epochs.draft(manifest, staged.notes, [body], save.new_bytes())
                written_ahead.enter_context(self.storage.writing_ahead(manifest.name, draft.frames))
                last_save = save.as_last_save(body.contents)
                save.make_durable()
                self.epochs.check_epoch()  # as late as can be: a new writer deletes these packs as orphans
            except BaseException as error:
                save.discard()
                self.epochs.explain_unsaved(error, manifest.number)
                raise
            self.epochs.commit(draft)
        self._build_on(save, last_save)
        self.epochs.clean_up_after(manifest)

"""A run's TensorBoard logs. A checkpoint has the size of each file, and a resume cuts the file back to that.

The files then move to the folder that the script writes to now, so that TensorBoard shows one run.
"""

import weakref
from pathlib import Path
from typing import Any

from rlstash.logs import files, summary_writer
from rlstash.logs.claims import Claim
from rlstash.logs.files import EventFile, identity_of
from rlstash.logs.record import Names, Record
from rlstash.logs.site import Site
from rlstash.text import quoted


class Events:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._mark = summary_writer.new_mark()
        self._writers: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()  # with their folders
        self._folders: dict[Path, Names] = {}  # oldest first
        self._without_writer: set[Path] = set()  # open at the checkpoint, and not opened again yet
        self._closed: list[EventFile] = []  # the files that count, beside those with the mark
        self._early: dict[Path, list[EventFile]] = {}  # by folder: what was logged before its writer was taken

    def change_mark(self) -> None:
        """Count all files so far as an earlier start's."""
        self._mark = summary_writer.new_mark()
        self._writers.clear()

    def has(self, writer: summary_writer.Writer) -> bool:
        return writer.writer in self._writers and writer.mark == self._mark

    def can_follow(self, writer: summary_writer.Writer) -> bool:
        if not writer.writes_files():
            return False
        if "://" in writer.location:
            self._site.problems.append(f"{writer.location!r} is no local folder, so its points may repeat.")
            return False
        if not self.has(writer) and not all(path.exists() for path in writer.open_files()):
            self._site.problems.append(
                f"The writer's files are not in {writer.location!r}, so its points may repeat. If the script changes "
                "its directory, give the writer an absolute path."
            )
            return False
        return True

    def take(self, found: dict[Any, Names]) -> dict[Path, Names]:
        """Make the writers this run's, and return their folders."""
        folders: dict[Path, Names] = {}
        for writer in map(summary_writer.wrap, found):
            if not self.has(writer):
                self._put_mark_on(writer, found[writer.writer])
            folders.setdefault(self._writers[writer.writer], set()).update(found[writer.writer])
        return folders

    def _put_mark_on(self, writer: summary_writer.Writer, names: Names) -> None:
        early = writer.unmarked_files()
        if scratch := self._site.scratch_for(writer.folder, names):
            self._site.claims.add([Claim("folder", scratch, self._mark)])
            writer.start_new_files(self._mark, scratch)
            for path in early:  # this process made them, and TensorBoard would show each trial as a real run
                path.unlink()
        else:
            claims = [Claim("file", path, identity_of(path) or "") for path in early]
            # After a failure the writer may go on in these files, which the next start must not delete.
            with self._site.claims.unless_it_fails([Claim("folder", writer.folder, self._mark), *claims]):
                writer.start_new_files(self._mark)
                self._early.setdefault(writer.folder, []).extend(map(EventFile.whole, early))
        self._writers[writer.writer] = writer.folder

    def go_back(self, record: Record, folders: dict[Path, Names], own: set[Path], is_at_resume: bool) -> None:
        """Put the recorded files in place, for the writers that now have `folders`. `own` may be cut and moved."""
        moves = {folder: folder for folder in folders if folder in record.folders}
        for folder, names in folders.items():
            earlier = [old for old, old_names in record.folders.items() if names & old_names]
            is_sure = is_at_resume or (len(earlier) == 1 and earlier[0] in record.open_folders)  # as in `go_on`
            if earlier and is_sure and folder not in record.folders:
                moves.setdefault(earlier[-1], folder)
        if is_at_resume:  # where the checkpoint has a writer's log, it also has what the script logs before its loop
            self._early = {folder: self._early.get(folder, []) for folder in folders if folder not in moves.values()}
        self._folders = dict(record.folders)
        self._without_writer = set(record.open_folders)
        self._closed = list(record.events)
        self._move(moves, own)
        self.go_on(folders)

    def go_on(self, folders: dict[Path, Names]) -> None:
        """Note the writers' folders. One that the script has made since the resume gets its earlier files."""
        moves = {}
        for folder, names in folders.items():
            earlier = [old for old, old_names in self._folders.items() if names & old_names]
            if folder in self._without_writer:
                moves[folder] = folder
            elif folder not in self._folders and len(earlier) == 1 and earlier[0] in self._without_writer:
                moves[earlier[0]] = folder  # a name that has had several folders is taken to get yet another
        if moves:
            self._move(moves, self._site.own_files())
        for folder, names in folders.items():
            self._folders[folder] = self._folders.pop(folder, set()) | names
            known = {file.identity for file in self._closed}
            early = [file for file in self._early.get(folder, ()) if file.identity not in known]
            # tensorboardX may use a name twice
            renamed = [file.in_folder(file.path.parent, self._site.rank) for file in early]
            self._site.claims.add(Claim("file", file.path, file.identity) for file in renamed)
            for file, target in zip(early, renamed, strict=True):
                if file.path.exists():
                    files.move(file.path, target)
            self._closed += renamed

    def keep(self, paths: list[Path]) -> bool:
        """Count these files as they are. Say whether any did not count before."""
        known = {file.identity for file in self._closed}
        known.update(file.identity for early in self._early.values() for file in early)
        whole = [EventFile.whole(path) for path in paths if not path.name.endswith(self._mark)]
        new = [file for file in whole if file.identity and file.identity not in known]
        self._closed += new
        return bool(new)

    def _move(self, moves: dict[Path, Path], own: set[Path]) -> None:
        """Cut the closed files to their sizes, and move those of each old folder to the new one."""
        candidates = [*own, *(file.path for file in self._closed)]
        candidates += [file.in_folder(file.path.parent, self._site.rank).path for file in self._closed]
        candidates += [path for folder in moves.values() for path in folder.glob("*tfevents*")]
        sources = {identity_of(path): path for path in reversed(candidates)}  # the first counts: the run's own

        placed = []
        transfers = []
        lost = set()
        for file in self._closed:
            home = max((folder for folder in self._folders if folder in file.path.parents), default=None)
            source = sources.get(file.identity)
            if source is None or source.stat().st_size < file.size:
                lost.add(str(home or file.path.parent))
            if source is None:
                continue
            folder = file.path.parent
            if home is not None and home in moves:
                folder = moves[home] / folder.relative_to(home)
            target = file.in_folder(folder, self._site.rank)._replace(size=min(file.size, source.stat().st_size))
            if source in own or (home in moves and source.parent != folder):
                transfers.append((source, target))
                placed.append(target)
                continue
            placed.append(file)
            if home in moves:
                self._site.problems.append(
                    f"{str(moves[home])!r} has the logs of a run that this one was copied from, or shared a writer "
                    "with. They are left as they are, so points may repeat. Give each run a folder of its own."
                )
        if lost:
            self._site.problems.append(f"Some of what was logged in {quoted(sorted(lost))} is no longer there.")

        self._site.claims.add(Claim("file", target.path, target.identity) for _, target in transfers)
        for source, target in transfers:
            if source in own:
                files.move(source, target)
                self._site.vacated.update({source.parent}, moves.keys() & set(source.parents))
            else:
                files.copy(source, target)
        self._closed = placed
        self._folders = {moves.get(folder, folder): names for folder, names in self._folders.items()}
        self._without_writer -= moves.keys()

    def claims(self) -> set[Claim]:
        """Return the claims on all that counts now, though the run need not own it all."""
        claims = {Claim("file", file.path, file.identity) for file in self._closed}
        return claims | {Claim("folder", folder, self._mark) for folder in self._writers.values()}

    def add_to(self, record: Record) -> None:
        """The caller has flushed the writers."""
        record.open_folders = set(self._without_writer)
        for writer in map(summary_writer.wrap, list(self._writers)):
            if writer.mark == self._mark and writer.is_open():
                record.open_folders.add(self._writers[writer.writer])
        marked = summary_writer.marked_files.get(self._mark, set())
        record.folders = self._folders
        record.events = list(self._closed)
        for path in sorted(marked):
            try:
                record.events.append(EventFile.whole(path))
            except FileNotFoundError:
                marked.discard(path)
                self._site.problems.append(f"{str(path)!r} has been moved or deleted.")

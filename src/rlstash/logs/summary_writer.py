"""The `SummaryWriter` of torch, of tensorboardX and of skrl. None is imported here.

A run puts its mark at the end of a writer's `filename_suffix`. Each file that the writer makes is then known as that
run's from its first byte on.
"""

import gc
import os
import platform
import re
import time
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any

from rlstash.logs.files import identity_of

TORCH = "torch.utils.tensorboard.writer"
TENSORBOARD_X = "tensorboardX.writer"
SKRL = "skrl.utils.tensorboard"

_MARK = re.compile(r"\.rlstash-[0-9a-f]+$")
_HPARAMS_TAG = b"_hparams_/experiment"
_HPARAMS_BYTES = 256  # the tag comes within these

marked_files: defaultdict[str, set[Path]] = defaultdict(set)  # those that this process has made, by mark
_marked_writers: weakref.WeakSet[Any] = weakref.WeakSet()


def new_mark() -> str:
    return f".rlstash-{time.time_ns():016x}{os.urandom(4).hex()}"


def wrap(writer: Any) -> "Writer":
    if hasattr(writer, "_event_file_writer"):
        return SkrlWriter(writer)
    return WriterX(writer) if hasattr(writer, "logdir") and hasattr(writer, "scalar_dict") else Writer(writer)


def open_marked_files() -> set[Path]:
    return {path for writer in list(_marked_writers) for path in wrap(writer).open_files()}


def note_if_marked(file_writer: Any) -> bool:
    """Say whether a `FileWriter`'s file has a run's mark, and if so add it to `marked_files`."""
    path = _path_of(file_writer)
    mark = _mark_in(path.name)
    if mark:
        marked_files[mark].add(path)
    return bool(mark)


class Writer:
    """torch's."""

    FOLDER = "log_dir"
    SUFFIX = "filename_suffix"
    OPTIONS = "max_queue", "flush_secs"

    def __init__(self, writer: Any) -> None:
        self.writer = writer

    @property
    def location(self) -> str:
        return str(getattr(self.writer, self.FOLDER))

    @property
    def folder(self) -> Path:
        return Path(os.path.realpath(self.location))

    @property
    def mark(self) -> str:
        return _mark_in(getattr(self.writer, self.SUFFIX))

    def name_by_folder(self) -> str:
        """Return a name for one that no variable holds. It is the same at each start, whatever the time."""
        return re.sub(r"\d+", "#", f"(in {self.location})")

    def writes_files(self) -> bool:
        """A subclass may have turned writing off, as on all ranks but the first."""
        return hasattr(self.writer, self.SUFFIX) and hasattr(self.writer, "all_writers")

    def is_open(self) -> bool:
        return bool(self.file_writers())

    def open_files(self) -> list[Path]:
        return [_path_of(file_writer) for file_writer in self.file_writers()]

    def flush(self) -> None:
        """Return once all that was logged is in the files."""
        for file_writer in self.file_writers():
            self._flush_file(_event_writer_of(file_writer))

    def unmarked_files(self) -> list[Path]:
        """Return the files that it has made, and that no run has yet."""
        if self.mark or not self.is_open():
            return []
        self.flush()
        paths = self.open_files()
        return paths + self.hparams_files(since=_birth(paths[0]))

    def hparams_files(self, since: float) -> list[Path]:
        """Return what `add_hparams` has made. It uses a subfolder, and a writer of its own that it then closes."""
        found = []
        for path in self.folder.glob("*/events.out.tfevents.*"):
            if ".rlstash" not in path.name and _birth(path) >= since:
                with path.open("rb") as file:
                    if _HPARAMS_TAG in file.read(_HPARAMS_BYTES):
                        found.append(path)
        return self._made_by_this_process(found)

    def start_new_files(self, mark: str, folder: Path | None = None) -> None:
        """Close its files, and go on in new ones that have the mark: in `folder`, or else where it was."""
        old_folder = self.folder
        suffix = _MARK.sub("", getattr(self.writer, self.SUFFIX)) + mark
        setattr(self.writer, self.SUFFIX, suffix)
        _marked_writers.add(self.writer)
        if folder is not None:
            setattr(self.writer, self.FOLDER, str(folder))
        options = [getattr(self.writer, name) for name in self.OPTIONS]
        file_writers = self.file_writers()
        for file_writer in file_writers:
            old = file_writer.event_writer
            location = old.get_logdir()
            if folder is not None:
                location = str(folder / Path(os.path.realpath(location)).relative_to(old_folder))
            file_writer.event_writer = type(old)(location, *options, suffix)
            old.close()
            note_if_marked(file_writer)
        if file_writers:
            self.writer.all_writers = {each.get_logdir(): each for each in file_writers}

    def file_writers(self) -> list[Any]:
        """One for its folder, and one for each curve of `add_scalars`. A closed writer has none."""
        return list((getattr(self.writer, "all_writers", None) or {}).values())

    def _flush_file(self, event_writer: Any) -> None:
        event_writer.flush()

    def _made_by_this_process(self, paths: list[Path]) -> list[Path]:
        return [path for path in paths if f".{platform.node()}.{os.getpid()}." in path.name]


class WriterX(Writer):
    """tensorboardX's."""

    FOLDER = "logdir"
    SUFFIX = "_filename_suffix"
    OPTIONS = "_max_queue", "_flush_secs"

    def writes_files(self) -> bool:
        return super().writes_files() and bool(self.writer._write_to_disk)

    def _flush_file(self, event_writer: Any) -> None:
        """Its own `flush` leaves events in the queue. Only stopping its thread empties that."""
        worker = event_writer._worker
        if not worker.is_alive():
            raise OSError(f"tensorboardX has stopped writing to {event_writer.get_logdir()!r}")
        worker.stop()
        event_writer._worker = type(worker)(event_writer._event_queue, event_writer._ev_writer, worker._flush_secs)
        event_writer._worker.start()
        event_writer.flush()

    def _made_by_this_process(self, paths: list[Path]) -> list[Path]:
        """Its files' names have no process id, but its exit handlers keep every file's writer alive."""
        if not paths:
            return []
        cls = type(self.writer.file_writer.event_writer._ev_writer)
        made = {os.path.realpath(each._file_name) for each in gc.get_referrers(cls) if type(each) is cls}
        return [path for path in paths if str(path) in made]


class SkrlWriter(Writer):
    """skrl's, which has one file, and is its own `FileWriter`."""

    @property
    def location(self) -> str:
        return str(self.writer._event_file_writer.get_logdir())

    @property
    def mark(self) -> str:
        return _mark_in(_path_of(self.writer).name)

    def writes_files(self) -> bool:
        return True

    def start_new_files(self, mark: str, folder: Path | None = None) -> None:
        old = self.writer._event_file_writer
        _marked_writers.add(self.writer)
        self.writer._event_file_writer = type(old)(str(folder or self.location), filename_suffix=mark)
        old.close()
        note_if_marked(self.writer)

    def file_writers(self) -> list[Any]:
        queue = self.writer._event_file_writer._async_writer
        return [] if vars(queue)["_closed"] else [self.writer]


def _event_writer_of(file_writer: Any) -> Any:
    return getattr(file_writer, "_event_file_writer", None) or file_writer.event_writer


def _path_of(file_writer: Any) -> Path:
    event_writer = _event_writer_of(file_writer)
    return Path(os.path.realpath(getattr(event_writer, "_ev_writer", event_writer)._file_name))


def _mark_in(text: str) -> str:
    found = _MARK.search(text)
    return found[0] if found else ""


def _birth(path: Path) -> float:
    return float(identity_of(path) or 0)

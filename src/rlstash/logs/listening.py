"""Hearing of a log that comes into use between two saves, so that a run can claim it before a kill.

No library tells of that, so a few of their methods are wrapped, once and for the life of the process.
"""

import functools
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from rlstash.errors import warn
from rlstash.logs import sb3_logger, summary_writer

_WRITES = "_rlstash_writes"
_LIBRARIES = summary_writer.TORCH, summary_writer.TENSORBOARD_X, summary_writer.SKRL, sb3_logger.MODULE


class Listener(Protocol):
    def hear_of_new_log(self, writer: Any = None) -> None: ...


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_wrapped: set[str] = set()


def is_any_library_imported() -> bool:
    return not sys.modules.keys().isdisjoint(_LIBRARIES)


def wrap_imported_libraries() -> int:
    """Return how many logging libraries this process has imported."""
    for name, class_name, method, around in _HOOKS:
        cls = getattr(sys.modules.get(name), class_name, None)
        if cls is not None and f"{name}.{class_name}" not in _wrapped:
            _wrapped.add(f"{name}.{class_name}")
            _wrap(cls, method, around)
    return len(_wrapped)


def _wrap(cls: type, name: str, around: Callable[..., Any]) -> None:
    method = getattr(cls, name)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, lambda: method(self, *args, **kwargs))

    setattr(cls, name, wrapper)


def count_writes_anew(log: Any) -> None:
    """The listeners will hear of the next write of this writer or table."""
    for output in _outputs_of(log):
        setattr(output, _WRITES, 0)


def has_written(log: Any) -> bool:
    return any(getattr(output, _WRITES, 0) for output in _outputs_of(log))


def _outputs_of(log: Any) -> list[Any]:
    return summary_writer.wrap(log).file_writers() or [log]


def _is_time_to_look(output: Any) -> bool:
    """At its 1st, 2nd, 4th, 8th... write: it may join the state late, but a log of no run's must not cost much."""
    writes: int = getattr(output, _WRITES, 0) + 1
    setattr(output, _WRITES, writes)
    return writes.bit_count() == 1


def _tell_listeners(writer: Any = None) -> None:
    for listener in list(listeners):
        listener.hear_of_new_log(writer)


def _calling_writer() -> Any:
    """Return the `SummaryWriter` whose method is running, or None. The outermost, since `add_hparams` makes another."""
    writer = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in (summary_writer.TORCH, summary_writer.TENSORBOARD_X):
            writer = frame.f_locals.get("self")
    return writer if hasattr(writer, "all_writers") else None


def _around_summary(file_writer: Any, write: Callable[[], Any]) -> Any:
    if _is_time_to_look(file_writer):
        try:
            is_marked = summary_writer.note_if_marked(file_writer)
        except AttributeError:  # an unknown release. The search will warn, if the writer is a run's.
            is_marked = False
        if not is_marked or getattr(file_writer, _WRITES) == 1:  # the mark may be that of an earlier run
            _tell_listeners(_calling_writer())
    return write()


def _around_hparams(writer: Any, write: Callable[[], Any]) -> Any:
    """Give the new file its writer's mark. That needs no run, which may be over by now."""
    start = round(time.time(), 6)
    result = write()
    wrapped = summary_writer.wrap(writer)
    try:
        if wrapped.writes_files() and wrapped.mark:
            for path in wrapped.hparams_files(since=start):
                marked = path.rename(path.with_name(path.name + wrapped.mark))
                summary_writer.marked_files[wrapped.mark].add(marked)
    except (OSError, AttributeError) as error:
        warn(f"After a restart, TensorBoard may show these hparams twice: {error!r}.")
    return result


def _around_row(table: Any, write: Callable[[], Any]) -> Any:
    if not _is_time_to_look(table):
        return write()
    _tell_listeners()  # its earlier rows may have to come first
    result = write()
    _tell_listeners()  # its first row is its identity
    return result


_HOOKS = [
    (summary_writer.TORCH, "FileWriter", "add_summary", _around_summary),
    (summary_writer.TORCH, "SummaryWriter", "add_hparams", _around_hparams),
    (summary_writer.TENSORBOARD_X, "FileWriter", "add_summary", _around_summary),
    (summary_writer.TENSORBOARD_X, "SummaryWriter", "add_hparams", _around_hparams),
    (summary_writer.SKRL, "SummaryWriter", "add_scalar", _around_summary),
    *[(sb3_logger.MODULE, name, "write", _around_row) for name in sb3_logger.TABLE_CLASSES],
]

"""`Run.loop`: `steps`, with the script's own variables for its state."""

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

from rlstash.run import loop_items, second_loops, start
from rlstash.run.autosave import Autosave
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.run.loop_state import LoopState
from rlstash.run.warm_start import WarmStart, check_warm_start
from rlstash.script import scopes, wrappers
from rlstash.script.scopes import CannotTell


class Loop:
    """What a `for` statement iterates over. The resume comes with the first item, since only then is that known."""

    def __init__(
        self,
        manager: CheckpointManager,
        autosave: Autosave,
        finish: Callable[[], None],
        items: Any,
        skip: Iterable[str],
        warm_start: WarmStart,
    ) -> None:
        check_warm_start(warm_start)
        self._manager = manager
        self._autosave = autosave
        self._finish = finish
        self._items = loop_items.of(items)
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        self._warm_start = warm_start
        if not all(isinstance(name, str) for name in self._skip):
            raise TypeError('skip takes the names of variables, as in skip=["eval_env"], and not their values.')

    def __len__(self) -> int:
        length = self._items.length()
        if length is None:
            raise TypeError("this loop has no length")
        return length

    def __next__(self) -> NoReturn:
        raise CannotTell("what asks for its items is no `for` statement")

    def __rlstash_reference__(self) -> str:
        return self._manager.url

    def __iter__(self) -> Iterator[Any]:
        """The generator is the `for` statement's alone, so that a `break` or an exception ends it at once."""
        items = self._items
        autosave = self._autosave
        try:
            state, position = self._resume(sys._getframe())
            autosave.start(after=items.step(position) - 1)
            unsaved_step = None
            while items.has(position):
                yield items.item(position)
                if items.bar is not None:
                    items.bar.update()
                step = unsaved_step = items.step(position)
                if items.is_last(position):
                    break
                if autosave.is_due(step):
                    state.save(autosave, step, final=False)
                position += 1
            if unsaved_step is not None:
                state.save(autosave, unsaved_step, final=True)
            self._finish()
        finally:
            self._manager.script_variables = dict
            if items.bar is not None:
                items.bar.close()
            autosave.stop()

    def _resume(self, own_frame: FrameType) -> tuple[LoopState, int]:
        """Return the state, and the position of the first turn."""
        manager = self._manager
        asking = scopes.asking_frames(own_frame.f_back)
        loops = scopes.of_frames(asking)
        generators = [own_frame, *asking[:-1]]
        counters = wrappers.counters_around(generators)
        this_start = second_loops.LoopStart(manager, loops[-1])
        state = LoopState(manager, loops, self._items.source, self._skip)
        manager.script_variables = state.values
        next_step, remarks = state.resume(self._warm_start)

        position = self._items.position_from(next_step)
        for counter in counters:
            wrappers.advance_counter(counter, position)
        wrappers.advance_bars_around(generators[1:], position)
        if self._items.bar is not None:
            wrappers.advance_bar(self._items.bar, self._items.bar.n + position)

        is_done = self._items.length() is not None and not self._items.has(position)
        if is_done:
            remarks.append("No turn of the loop is left.")
        elif next_step and manager.own_step is None:
            remarks.append(f"Its warm start was at step {next_step - 1}.")
        start.announce(manager.url, manager.ranks, manager.own_step, remarks)
        this_start.check(is_done)
        return state, position

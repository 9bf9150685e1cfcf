"""Tianshou: what its collectors, buffers and vector envs need beyond their attributes."""

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from rlstash.errors import Error, InexactWarning, UnsupportedState, warn
from rlstash.tree.adapter import Adapter, Extra, Framework, Saved, attributes, set_attributes
from rlstash.tree.general import Refuse, methods_of
from rlstash.tree.nodes import class_name
from rlstash.tree.packed import pack_worker, worker_unpacker

_WORKER_MODULE = "tianshou.env.worker.subproc"


class Timed(Adapter):
    """Its clock readings go on the side, where two runs are not compared."""

    CLOCK = frozenset({"collect_time", "_start_time", "_policy_update_time"})

    def get(self, obj: Any) -> Any:
        return attributes(obj, self.skip | self.CLOCK)

    def extra(self, obj: Any) -> Extra | None:
        return {name: value for name, value in vars(obj).items() if name in self.CLOCK}

    def set_extra(self, obj: Any, extra: Extra) -> None:
        set_attributes(obj, extra)


class Batch(Adapter):
    """Nothing but named data. A buffer that has not been added to lacks most of its own."""

    rebuilds = True


class BufferManager(Adapter):
    """Its sub-buffers are views of its own arrays. Those of Python objects are stored as copies."""

    def done(self, obj: Any) -> None:
        if obj._meta.get_keys():
            obj._set_batch_for_children()


class VectorEnv(Adapter):
    def get(self, obj: Any) -> Any:
        waiting = vars(obj).get("waiting_conn")
        if waiting and "parent_remote" in vars(waiting[0]):
            raise UnsupportedState("its workers are in the middle of a step. Make it without wait_num and timeout")
        return super().get(obj)

    def info(self, obj: Any) -> Any:
        return len(obj)

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info not in (None, len(obj)):
            yield f"stored {saved.info} envs, but the target has {len(obj)}"


class SubprocWorker(Adapter):
    """The process packs its own env and its own global generators."""

    skip = frozenset({"parent_remote", "child_remote", "process", "buffer", "share_memory"})
    suggests_skip = False

    def extra(self, obj: Any) -> Extra | None:
        return {"worker": _in_worker(obj, pack_worker, None)}

    def set_extra(self, obj: Any, extra: Extra) -> None:
        for message in _in_worker(obj, worker_unpacker(), extra["worker"]):
            warn(f"In a worker: {message}", InexactWarning)


class _Call:
    """A worker has no command to run a function, so this message runs one as it is unpickled."""

    def __init__(self, function: Callable[[Any, Any], Any], argument: Any) -> None:
        self.arguments = function, argument

    def __reduce__(self) -> Any:
        return _answer, self.arguments


def _in_worker(worker: Any, function: Callable[[Any, Any], Any], argument: Any) -> Any:
    """Return `function(its env, argument)`."""
    if worker.is_closed:
        raise UnsupportedState("this worker is closed")
    worker.parent_remote.send(_Call(function, argument))
    result = worker.parent_remote.recv()
    worker.parent_remote.recv()  # the reply to the command that `_answer` returns
    if isinstance(result, Error):
        raise type(result)(f"in its process, {result}")
    return result


def _answer(function: Callable[[Any, Any], Any], argument: Any) -> tuple[str, str]:
    """It runs in the worker, and returns a command that does nothing."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    variables = next(frame.f_locals for frame in frames if frame.f_globals.get("__name__") == _WORKER_MODULE)
    try:
        result = function(variables["env"], argument)
    except Exception as error:  # raising would end the worker
        result = error if isinstance(error, Error) else UnsupportedState(repr(error))
    variables["p"].send(result)
    return "getattr", "__doc__"


class RayWorker(Refuse):
    suggests_skip = False


class Tianshou(Framework):
    def __init__(self) -> None:
        advice = "Call trainer.reset(), and then: for epoch in run.loop(range(epochs)): trainer.execute_epoch()"
        self.training_calls = {"tianshou.trainer:Trainer.execute_epoch": advice}


FRAMEWORK = Tianshou()

_ADAPTERS: dict[str, Adapter] = {
    "tianshou.data.batch:Batch": Batch(),
    "tianshou.data.collector:BaseCollector": Timed(),
    "tianshou.trainer:Trainer": Timed(),
    "tianshou.data.buffer.manager:ReplayBufferManager": BufferManager(),
    "tianshou.env.venvs:BaseVectorEnv": VectorEnv(),
    f"{_WORKER_MODULE}:SubprocEnvWorker": SubprocWorker(),
    "tianshou.env.worker.ray:RayEnvWorker": RayWorker("its env lives in a Ray actor. Use SubprocVectorEnv"),
}


def adapter_for(cls: type) -> Adapter | None:
    if methods_of(cls):
        return None
    return next((_ADAPTERS[name] for name in map(class_name, cls.__mro__) if name in _ADAPTERS), None)

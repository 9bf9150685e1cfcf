"""Stable-Baselines3: models, callbacks, replay buffers, monitors and vector envs."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from stable_baselines3.common import base_class, buffers, callbacks, distributions, logger, monitor, noise, vec_env
from stable_baselines3.her import HerReplayBuffer

from rlstash.errors import Error, InexactWarning, UnsupportedState, warn
from rlstash.tree.adapter import Adapter, Extra, Framework, Ring, Saved, attributes, set_attributes
from rlstash.tree.general import Code, methods_of
from rlstash.tree.packed import pack_worker, worker_unpacker

_CALL = "_rlstash_call"
_SCHEDULES = ("ConstantSchedule", "LinearSchedule")
_SETTINGS = ("class_attributes", "metadata", "render_mode")


class Hook(functools.partial[Any]):
    """Stands in for one object's method, and calls `around(method, ...)`. It is no part of that object's state."""

    hidden: Any  # the object's own attribute of that name, if it had one


def hook(obj: Any, name: str, around: Callable[..., Any]) -> Hook:
    new = Hook(around, getattr(obj, name))
    new.hidden = vars(obj).get(name)
    vars(obj)[name] = new
    return new


def without_hooks(values: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in values.items() if not isinstance(value, Hook)}
    return own | {name: value.hidden for name, value in values.items() if isinstance(value, Hook) and value.hidden}


class RowCount:
    """Goes around a replay buffer's `add`, since `pos` alone cannot tell a lap and a row from a row."""

    _laps = itertools.count(1 << 40, -(1 << 24))  # each count starts below the last, which makes a save scan all rows

    def __init__(self) -> None:
        self._rows: int | None = None

    def __call__(self, add: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._rows is not None:
            self._rows += 1
        return add(*args, **kwargs)

    def read(self, buffer: Any) -> int:
        if self._rows is None or self._rows % buffer.buffer_size != buffer.pos:  # it moved by other means
            self._rows = int(next(self._laps) * int(buffer.buffer_size) + int(buffer.pos))
        return self._rows


class Attributes(Adapter):
    rebinds = True

    def __init__(self, *skip: str) -> None:
        self.skip = frozenset(skip)

    def get(self, obj: Any) -> Any:
        return without_hooks(attributes(obj, self.skip))

    def set(self, obj: Any, state: Any) -> None:
        set_attributes(obj, state)


class Callback(Attributes):
    """What `learn` hands it is no part of it, under any name: a stored `locals` would bring back the old total."""

    GIVEN = ("model", "locals", "globals")

    def get(self, obj: Any) -> Any:
        given = {id(vars(obj)[name]) for name in self.GIVEN if vars(obj).get(name) is not None}
        return {name: value for name, value in super().get(obj).items() if id(value) not in given}


class Noise(Attributes):
    """A callback may add, swap or remove the action noise, so a resume may have to make one."""

    rebuilds = True

    def info(self, obj: Any) -> Any:
        return np.dtype(obj._dtype).name if "_dtype" in vars(obj) else None  # it is a class, and so code

    def new(self, cls: Any, info: Any) -> Any:
        obj = super().new(cls, info)
        if cls is not noise.VectorizedActionNoise:
            obj._dtype = np.dtype(info or "float32").type
        return obj


class WithNote:
    """An object that carries bytes which `load` does not show, and so `check_resume` does not compare."""

    note: bytes | None = None


class Noted(Adapter):
    skip = frozenset({"note"})

    def extra(self, obj: Any) -> Extra | None:
        return {"note": obj.note}

    def set_extra(self, obj: Any, extra: Extra) -> None:
        obj.note = extra["note"]


class Buffer(Attributes):
    rebinds = False

    def get(self, obj: Any) -> Any:
        state = super().get(obj)
        if isinstance(obj, HerReplayBuffer) and not obj.copy_info_dict:
            del state["infos"]  # an empty dict per row
        return state

    def info(self, obj: Any) -> Any:
        return [int(obj.buffer_size), int(obj.n_envs)]

    def check(self, obj: Any, saved: Saved) -> Iterable[str]:
        if saved.info not in (None, self.info(obj)):
            rows, envs = saved.info
            yield f"stored {rows} rows of {envs} envs, but the target's buffer has {obj.buffer_size} of {obj.n_envs}"

    def rings(self, obj: Any) -> Iterable[Ring]:
        count = getattr(vars(obj).get("add"), "func", None)
        if not isinstance(count, RowCount):
            return ()
        names = ["observations", "next_observations"]
        if type(obj).__module__.startswith("stable_baselines3."):  # another's subclass may well relabel old rows
            names += ["actions", "rewards", "dones", "timeouts"]
        return [Ring(getattr(obj, name, None), count.read(obj)) for name in names]


class Monitor(Attributes):
    """Its clock readings and its file, which a new monitor empties, go on the side."""

    CLOCK = ("t_start", "episode_times")

    def extra(self, obj: Any) -> Extra | None:
        extra = {name: vars(obj)[name] for name in self.CLOCK if name in vars(obj)} | {"file": None}
        if file := self.file(obj):
            try:
                with open(file.name, "rb") as text:
                    extra["file"] = text.read()
            except FileNotFoundError:  # it was moved or deleted, which training does not mind
                pass
        return extra

    def set_extra(self, obj: Any, extra: Extra) -> None:
        text = extra.pop("file")
        file = self.file(obj)
        set_attributes(obj, extra)
        if text is not None and file:
            file.seek(0)
            file.truncate()
            file.buffer.write(text)
            file.flush()

    def file(self, obj: Any) -> Any:
        file = getattr(obj.results_writer, "file_handler", None)
        return None if file is None or file.closed else file


class VecEnv(Attributes):
    def info(self, obj: Any) -> Any:
        return int(obj.num_envs)

    def check(self, obj: Any, saved: Saved) -> Iterable[str]:
        if saved.info not in (None, obj.num_envs):
            yield f"stored {saved.info} envs, but the target has {obj.num_envs}"


class SubprocVecEnv(VecEnv):
    """Each worker captures its own env and its own global generators."""

    def extra(self, obj: Any) -> Extra | None:
        return {"workers": in_workers(obj, pack_worker, [None] * obj.num_envs)}

    def set_extra(self, obj: Any, extra: Extra) -> None:
        for index, messages in enumerate(in_workers(obj, worker_unpacker(), extra["workers"])):
            for message in messages:
                warn(f"Worker {index}: {message}", InexactWarning)


def in_workers(env: Any, function: Callable[[Any, Any], Any], arguments: list[Any]) -> list[Any]:
    """Call `function(its env, its argument)` in each worker of a SubprocVecEnv."""
    if env.closed or env.waiting:
        raise UnsupportedState("this SubprocVecEnv is closed, or in the middle of a step")
    env.set_attr(_CALL, _call)
    for remote, argument in zip(env.remotes, arguments, strict=True):
        remote.send(("env_method", (_CALL, (function, argument), {})))
    results = [remote.recv() for remote in env.remotes]
    for index, result in enumerate(results):
        if isinstance(result, Error):
            raise type(result)(f"in worker {index}, {result}")
    return results


def _call(function: Callable[[Any, Any], Any], argument: Any) -> Any:
    env = sys._getframe(1).f_locals["env"]  # the worker's loop calls attributes of its env, but never passes the env
    del vars(env)[_CALL]
    try:
        return function(env, argument)
    except Exception as error:  # raising would end the worker
        return error if isinstance(error, Error) else UnsupportedState(repr(error))


class StableBaselines3(Framework):
    def adapter_for(self, cls: type) -> Adapter | None:
        return Noted() if issubclass(cls, WithNote) else None


FRAMEWORK = StableBaselines3()


def adapter_for(cls: type) -> Adapter | None:
    own = cls.__module__.startswith("stable_baselines3.")
    if issubclass(cls, logger.Logger | logger.KVWriter) or (own and cls.__name__ in _SCHEDULES):
        return Code()  # so that a script may put a function in a schedule's place; sb3/schedules.py stores them
    if own and issubclass(cls, noise.ActionNoise):
        return Noise("_dtype")
    if issubclass(cls, base_class.BaseAlgorithm):
        return Attributes("_logger", "_custom_logger", "start_time", "policy_kwargs")
    if issubclass(cls, callbacks.BaseCallback):
        return Callback(*Callback.GIVEN, "parent")
    if issubclass(cls, buffers.ReplayBuffer):
        return Buffer("env")
    if issubclass(cls, buffers.RolloutBuffer) and not methods_of(cls):  # an update flattens its arrays
        return Attributes("pad", "pad_and_flatten")  # RecurrentPPO makes these functions for each minibatch
    if issubclass(cls, distributions.Distribution):  # all but gSDE's noise is left over from the last forward pass
        return Attributes("distribution", "weights_dist", "gaussian_actions", "_latent_sde")
    return _env_adapter(cls)


def _env_adapter(cls: type) -> Adapter | None:
    if issubclass(cls, monitor.Monitor | vec_env.VecMonitor):
        return Monitor(*Monitor.CLOCK, "results_writer", *_SETTINGS, "_cached_spec", "_metadata")
    if issubclass(cls, vec_env.SubprocVecEnv):
        return SubprocVecEnv(*_SETTINGS, "remotes", "work_remotes", "processes", "closed", "waiting")
    if issubclass(cls, vec_env.VecVideoRecorder):
        return VecEnv(*_SETTINGS, "recorded_frames", "recording", "video_folder", "video_path", "video_name")
    return VecEnv(*_SETTINGS) if issubclass(cls, vec_env.VecEnv) else None

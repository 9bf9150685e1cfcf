"""Gymnasium's spaces, environments, wrappers and vector environments."""

import copy
import inspect
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from rlstash.errors import Error, InexactWarning, UnsupportedState, warn
from rlstash.tree import IN_OWN_RUN, registry
from rlstash.tree.adapter import Adapter, Extra, Saved, attributes, set_attributes
from rlstash.tree.adapters import is_a
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.general import Code, methods_of
from rlstash.tree.nodes import SCALARS

EPISODE_LOG = "_rlstash_tape"  # the attribute that `rlstash.gym.Resumable` gives the innermost environment
LOGGED_METHODS = ("reset", "step", "render")  # which the log takes over
_LOG_KEY = "tape"  # of the log in what is stored
_CALL = "_rlstash_call"  # an attribute that a worker's environment has for the length of one call
WRAP = "Wrap the environment in rlstash.gym.Resumable(env)"
FRESH = 'To go on with a fresh episode after a resume, use rlstash.gym.Resumable(env, method="fresh")'
# How the environment was made and is shown, not where it stands.
SETTINGS = frozenset(
    {"spec", "_cached_spec", "metadata", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
    | {"render_mode", "_rlstash_rng", EPISODE_LOG}
)
# What Gymnasium keeps for an environment, which its own `get_state` seldom covers.
PARTS = ("action_space", "observation_space", "env")
BASE = ("_np_random", "_np_random_seed", *PARTS)
DISPLAY = {"screen", "surf", "surface", "canvas", "clock", "window", "window_surface", "font"}


def comes_from(cls: type, *modules: str) -> bool:
    return any(base.__module__.startswith(modules) for base in cls.__mro__)


def why_inexact(cls: type) -> str | None:
    """Say why neither saving nor replay can bring such an environment back, where that is known beforehand."""
    if comes_from(cls, "gymnasium.envs.box2d.bipedal_walker", "gymnasium.envs.box2d.car_racing"):
        why = "its Box2D world outlives its episodes, and cannot be saved"
        return f"an exact resume is not possible for {cls.__name__}: {why}. {FRESH}"
    return None


class Space(Adapter):
    kind = "gymnasium.Space"
    rebuilds = True
    rebinds = True
    holds_weights = False


class Walked(Adapter):
    """An environment whose state is in its attributes, or behind its own pair of methods."""

    rebinds = True

    def __init__(self, cls: type) -> None:
        self.bundled = comes_from(cls, "gymnasium.envs.", "pettingzoo.classic.")
        # In a user's class, these names may be real state. `P` is a table of transitions.
        self.skip = SETTINGS | {"P", "isopen"} if self.bundled else SETTINGS
        if comes_from(cls, "ale_py."):
            self.skip |= {"_action_set"}  # a constant, whose type differs between releases
        self.is_native = registry.has_native_state(cls)
        self.methods = methods_of(cls)
        if self.methods:
            self.kind = self.methods.kind
            self.strict = self.methods.strict
            self.opaque = True
            self.has_own_methods = True

    def is_display(self, name: str, value: Any) -> bool:
        cls = type(_first(value))
        drawn = cls.__name__ in ("Surface", "Clock", "Font") and cls.__module__.startswith("pygame")
        return drawn and (self.bundled or name.lstrip("_") in DISPLAY)

    def attributes(self, obj: Any) -> dict[str, Any]:
        skip = self.skip.union(LOGGED_METHODS) if EPISODE_LOG in vars(obj) else self.skip
        found = attributes(obj, skip)
        if "pygame" not in sys.modules:
            return found
        drawn = [name for name, value in found.items() if type(value) not in SCALARS and self.is_display(name, value)]
        return found | dict.fromkeys(drawn)

    def assign(self, obj: Any, values: dict[str, Any]) -> None:
        own = vars(obj)
        kept = {name for name in values if self.is_display(name, own.get(name))}
        if self.bundled:  # some draw once `hasattr(self, "screen")`
            kept |= {name for name in DISPLAY - own.keys() if values.get(name) is None}
        set_attributes(obj, {name: values[name] for name in values if name not in kept})

    def info(self, obj: Any) -> Any:
        """Return the names of the parts that a checkpoint cannot make."""
        if self.methods:
            return None
        found = self.attributes(obj).items()
        return [name for name, value in found if type(value) not in SCALARS and _is_unmakeable(value)]

    def get(self, obj: Any) -> Any:
        if self.methods:
            return self.methods.read(obj)
        if self.is_native:
            raise UnsupportedState(registry.why_out_of_sight(type(obj)))
        return self.attributes(obj)

    def left_out(self, obj: Any) -> dict[str, Any] | None:
        if not self.methods:
            return None
        return {name: value for name, value in self.attributes(obj).items() if name not in BASE}

    def set_left_out(self, obj: Any, parts: dict[str, Any]) -> None:
        self.assign(obj, parts)

    def stores_all_of(self, cls: type) -> bool:
        return not self.is_native

    def base(self, obj: Any) -> dict[str, Any]:
        return {name: value for name, value in attributes(obj, self.skip).items() if name in BASE}

    def extra(self, obj: Any) -> Extra | None:
        return self.base(obj) if self.methods else None

    def needs_preparing(self, obj: Any, saved: Saved) -> bool:
        return bool(saved.info) or EPISODE_LOG in vars(obj)

    def prepare(self, obj: Any, saved: Saved) -> None:
        """Many environments build their parts in `reset`, and those cannot be made from a checkpoint."""
        if saved.info and not set(saved.info) <= set(self.info(obj) or ()):
            obj.reset()

    def set(self, obj: Any, state: Any) -> None:
        if self.methods:
            self.methods.write(obj, state)
            return
        self.assign(obj, state)
        own = vars(obj)
        for name in self.attributes(obj).keys() - state.keys():
            if hasattr(type(obj), name) and name in own and not callable(own[name]):  # it fell back on its class
                del own[name]

    def set_extra(self, obj: Any, extra: Extra) -> None:
        set_attributes(obj, {name: value for name, value in extra.items() if name in BASE})


class Env(Walked):
    """While an episode log records the environment, that stands in for its attributes."""

    has_episodes = True

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.refusal = None if self.methods else why_inexact(cls)

    def advice(self, error: str) -> str:
        if "Resumable" in error:  # it has better advice already
            return ""
        return f". Is it a simulator that repeats itself, given the same actions? {WRAP}. {FRESH}"

    def log_in_use(self, obj: Any) -> Any:
        log = vars(obj).get(EPISODE_LOG)
        return log if log is not None and log.in_use() else None

    def info(self, obj: Any) -> Any:
        return None if self.log_in_use(obj) else super().info(obj)

    def get(self, obj: Any) -> Any:
        if self.log_in_use(obj):
            return {}
        if self.refusal:
            raise UnsupportedState(self.refusal)
        return super().get(obj)

    def extra(self, obj: Any) -> Extra | None:
        log = self.log_in_use(obj)
        if log is None:
            return super().extra(obj)
        return None if log.busy else self.base(obj) | {_LOG_KEY: log.save()}

    def left_out(self, obj: Any) -> dict[str, Any] | None:
        return None if self.log_in_use(obj) else super().left_out(obj)

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if EPISODE_LOG not in vars(obj) and saved.extra(_LOG_KEY):
            yield f"it was saved inside rlstash.gym.Resumable, but the target is not. {WRAP}"

    def prepare(self, obj: Any, saved: Saved) -> None:
        if EPISODE_LOG in vars(obj):
            vars(obj)[EPISODE_LOG].load(saved.extra(_LOG_KEY))
        super().prepare(obj, saved)

    def set(self, obj: Any, state: Any) -> None:
        if not self.log_in_use(obj):
            super().set(obj, state)


class Wrapper(Walked):
    def info(self, obj: Any) -> Any:
        return None


class Statistics(Wrapper):
    """Wall-clock times mean nothing in another process, so an episode's clock starts again."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.skip |= {"episode_start_time", "episode_start_times", "time_queue"}

    def done(self, obj: Any) -> None:
        if isinstance(obj, gymnasium.Env) and "num_envs" not in vars(obj):  # before 1.0, one class served both kinds
            obj.episode_start_time = time.perf_counter()
        else:
            obj.episode_start_times = np.full(obj.num_envs, time.perf_counter())


class SyncVector(Wrapper):
    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.skip |= {"env_fns"}  # which may be a spent generator
        if hasattr(cls, "step_wait"):  # before 1.0
            self.skip |= {"_actions"}  # a spent iterator over the last step's actions

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if "num_envs" in saved.keys and (count := saved.state()["num_envs"]) != obj.num_envs:
            yield f"stored {count} environments, but the target has {obj.num_envs}"
        if "envs" in saved.keys and ("_autoreset_envs" in saved.keys) != ("_autoreset_envs" in vars(obj)):
            yield "Gymnasium 1.0 changed the step at which vector environments reset. Install the release that saved it"


class AsyncVector(Adapter):
    """Each worker packs its own environment. The methods called here are those of `rlstash.gym.Resumable`."""

    kind = "gymnasium.AsyncVectorEnv"
    opaque = True
    holds_weights = False
    suggests_skip = False
    skip = SETTINGS | {"env_fns", "shared_memory", "copy", "context", "daemon", "worker", "max_concurrency", "closed"}
    skip |= {"observations", "parent_pipes", "processes", "error_queue", "_state", "autoreset_mode", "observation_mode"}
    skip |= {"viewer", "is_vector_env"}  # before 1.0

    def why_not(self, obj: Any) -> str | None:
        if obj.closed or None in obj.parent_pipes:
            return "this AsyncVectorEnv is closed, or has lost a worker"
        if obj._state.value != "default":
            return f"this AsyncVectorEnv has a call in flight. Call {obj._state.value}_wait() first"
        if not all(self.call(obj, "_rlstash_is_there")):
            return f"its environments live in worker processes. {WRAP} in each function that makes one"
        return None

    def info(self, obj: Any) -> Any:
        return f"{obj.num_envs} environments with {_autoreset_mode(obj)} autoreset"

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info != self.info(obj):
            yield f"stored {saved.info}, but the target has {self.info(obj)}"
        elif why := self.why_not(obj):
            yield why

    def get(self, obj: Any) -> Any:
        if why := self.why_not(obj):
            raise UnsupportedState(why)
        observations = gymnasium.vector.utils.iterate(obj.observation_space, copy.deepcopy(obj.observations))
        resets_later = _autoreset_mode(obj) == "NextStep"
        return {
            "envs": self.call(obj, "_rlstash_get_state"),
            "autoreset": self.call(obj, "_rlstash_autoreset") if resets_later else None,
            "observations": list(observations),
        }

    def extra(self, obj: Any) -> Extra | None:
        return attributes(obj, self.skip)

    def set(self, obj: Any, state: Any) -> None:
        self.call(obj, "_rlstash_set_state", state["envs"], [IN_OWN_RUN.get()] * obj.num_envs)
        # Only a step can set a worker's autoreset flag and last observation. The first one clears a flag left set.
        never = [False] * obj.num_envs
        for flags in never, state["autoreset"] or never:
            self.call(obj, "_rlstash_fake_step", state["observations"], flags)
            self.send(obj, [("step", None)] * obj.num_envs)

    def set_extra(self, obj: Any, extra: Extra) -> None:
        set_attributes(obj, extra)

    def call(self, obj: Any, name: str, *columns: Any) -> list[Any]:
        """Call a method of each worker's `Resumable`, with its own arguments: one from each column."""
        # `obj.call(name)` would end a worker that lacks the name, and before 1.0 it asks only the outermost wrapper.
        obj.call("__setattr__", _CALL, _call_in_worker)
        messages: list[Any] = []
        for worker in range(obj.num_envs):
            arguments = [column[worker] for column in columns]
            messages.append(("_call", (_CALL, [name, *arguments], {})))
        results = []
        for index, (result, notes) in enumerate(self.send(obj, messages)):
            if isinstance(result, Error):
                raise type(result)(f"in worker {index}, {result}")
            for note in notes:
                warn(f"Worker {index}: {note}", InexactWarning)
            results.append(result)
        return results

    def send(self, obj: Any, messages: list[Any]) -> list[Any]:
        for pipe, message in zip(obj.parent_pipes, messages, strict=True):
            pipe.send(message)
        answers = [pipe.recv() for pipe in obj.parent_pipes]
        obj._raise_if_errors([succeeded for _, succeeded in answers])
        return [result for result, _ in answers]


def _autoreset_mode(envs: Any) -> str:
    if "autoreset_mode" in vars(envs):
        return str(envs.autoreset_mode.value)
    return "SameStep" if gymnasium.__version__.startswith("0.") else "NextStep"  # there was no choice before 1.1


def _call_in_worker(name: str, *args: Any) -> tuple[Any, list[str]]:
    """Return the result, and the warnings, which the script would not see. With no `Resumable`, the result is None."""
    locals_ = (value for names in callers() for value in names.values())
    env = next(value for value in locals_ if isinstance(value, gymnasium.Env) and _CALL in vars(value))
    del vars(env)[_CALL]
    wrapper = next((layer for layer in layers(env) if hasattr(type(layer), name)), None)
    if wrapper is None:
        return None, []
    with warnings.catch_warnings(record=True, action="always", category=InexactWarning) as caught:
        try:
            result = getattr(wrapper, name)(env, *args)
        except Exception as error:  # raising would end the worker
            result = error if isinstance(error, Error) else UnsupportedState(repr(error))
    return result, [str(each.message) for each in caught if issubclass(each.category, InexactWarning)]


def callers() -> Iterator[dict[str, Any]]:
    """Yield the local variables of the calling functions. A worker's loop keeps all that it knows in those."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame.f_locals


def layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and then the environment."""
    yield env
    while isinstance(env, gymnasium.Wrapper):
        env = env.env
        yield env


def _first(value: Any) -> Any:
    """Return the first leaf of nested lists, tuples and dicts, which stands for them all."""
    while type(value) in (list, tuple, dict) and value:
        value = next(iter(value.values() if type(value) is dict else value))
    return value


def _is_unmakeable(value: Any) -> bool:
    cls = type(_first(value))
    if registry.data_tag(cls) is not None:
        return False
    adapter = registry.adapter_for(cls)
    return not (adapter.rebuilds or isinstance(adapter, Code | ArrayAdapter))


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, gymnasium.Space):
        return Space()
    if issubclass(cls, EnvSpec | WrapperSpec) or comes_from(cls, "gymnasium.envs.mujoco.mujoco_rendering"):
        return Code()
    if is_a(cls, "gymnasium", "AsyncVectorEnv"):  # by name, since 0.29 has a second set of these classes
        return AsyncVector()
    if is_a(cls, "gymnasium", "SyncVectorEnv"):
        return SyncVector(cls)
    if is_a(cls, "gymnasium", "RecordEpisodeStatistics", "RecordEpisodeStatisticsV0"):
        return Statistics(cls)
    if is_a(cls, "gymnasium", "Wrapper", "VectorEnv"):
        return Wrapper(cls)
    return Env(cls) if issubclass(cls, gymnasium.Env) else None

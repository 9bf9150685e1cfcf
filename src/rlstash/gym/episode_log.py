"""The record of an episode, from which a simulator that cannot be saved is played back to where it was."""

import contextlib
import copy
import inspect
import json
import logging
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

from rlstash import tree
from rlstash.errors import StateMismatch, UnsupportedState
from rlstash.gym.actions import decode_action, encode_action
from rlstash.gym.serialized import deserialize, serialize
from rlstash.tree import registry
from rlstash.tree.adapter import attributes
from rlstash.tree.adapters.gymnasium import (
    BASE,
    EPISODE_LOG,
    FRESH,
    LOGGED_METHODS,
    PARTS,
    Env,
    comes_from,
    why_inexact,
)
from rlstash.tree.nodes import SCALARS

_logger = logging.getLogger("rlstash")
_LARGE = 1 << 20  # an attribute of more bytes is not copied at each reset, but for its generators
_GENERATORS = np.random.RandomState, np.random.Generator, random.Random
_GENERATOR_DEPTH = 8  # how many attributes deep a simulator's own generator is looked for
_ITSELF = ""  # among the names of its attributes, the environment
_LONG_ARRAY = b"\xdd"  # in MessagePack: a count of four bytes follows, and then the items


class EpisodeLog:
    """Records the episode of an innermost environment, whose `reset`, `step` and `render` it takes over.

    So it makes no difference which wrappers there are: a replay bypasses them, and they are saved as attributes.
    The environment's adapter calls `in_use`, `save` and `load`.
    """

    def __init__(self, env: Any, method: str, running: bool) -> None:
        self._env = env
        self._saves_itself = _saves_itself(env, method)
        self._is_atari = comes_from(type(vars(env).get("ale")), "ale_py.")
        self.method = self._method_for_atari(method) if self._is_atari else method
        self.busy = False  # inside one of the environment's own methods, or looking at its attributes
        self._recording = None if self.method == "auto" else True  # None until the environment is looked at
        self._hidden: set[str] = set()  # attributes that cannot be saved
        self._missed_start = running  # the episode began before the log did
        self._truncate = False  # the next step ends the episode
        self._resets = 0

        # The episode so far.
        self._start: dict[str, Any] | None = None  # the reset's arguments, and the attributes from before it
        self._entries = bytearray()  # in MessagePack: one for each step, and None for each render
        self._count = 0  # of the entries
        self._total_reward: Any = 0.0
        self._observation: Any = None
        self._rng: Any = None  # the state of the environment's generator after its last step

        previous = vars(env).get(EPISODE_LOG)
        self.originals: dict[str, Callable[..., Any]] = previous.originals if previous else {}
        for name in LOGGED_METHODS:
            self.originals.setdefault(name, getattr(env, name))
            setattr(env, name, getattr(self, name))
        setattr(env, EPISODE_LOG, self)

    def _method_for_atari(self, method: str) -> str:
        from rlstash.tree.adapters import ale_py

        if not ale_py.stickiness(self._env.ale):
            return method
        ale_py.replayed[id(self._env.ale)] = self
        return "replay" if method == "auto" else method

    def in_use(self) -> bool:
        """Say whether the log stands in for the environment's attributes."""
        if self.busy:
            return True
        if self._recording is not None:
            return self._recording
        if self._saves_itself:
            return False
        self._savable_attributes()  # which finds the hidden ones
        return bool(self._hidden) or self._adapter().is_native

    # In place of the environment's methods.

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        if self.busy or self._recording is False or (self._saves_itself and not self._recording):
            return self.originals["reset"](*args, **kwargs)
        start = None if self.method == "fresh" else self._describe_start(args, kwargs)
        with self._while_busy():
            result = self.originals["reset"](*args, **kwargs)
        self._begin_episode(start, _copy(result[0]))
        self._rng = self._generator_state()
        self._resets += 1
        self._missed_start = False
        self._truncate = False
        if self._recording is None:
            self._recording = self.in_use()
        return result

    def step(self, action: Any) -> Any:
        if self.busy or self._recording is False or not self._resets:
            if not self.busy and not self._resets:
                self._missed_start = True
            return self.originals["step"](action)
        if self._truncate:
            self._truncate = False
            return _copy(self._observation), 0.0, False, True, {}
        entry = None if self._start is None else self._entry(action)
        self.busy = True  # as `_while_busy` does, at less cost
        try:
            result = self.originals["step"](action)
        finally:
            self.busy = False
        self._observation = _copy(result[0])
        if entry is not None:
            self._entries += entry
            self._count += 1
            self._total_reward = self._total_reward + result[1]
            self._rng = self._generator_state()
        return result

    def render(self, *args: Any, **kwargs: Any) -> Any:
        if self._recording and self._start is not None and not (self.busy or self._is_atari):
            self._entries += msgspec.msgpack.encode(None)  # LunarLander's drawing removes bodies from its world
            self._count += 1
        return self.originals["render"](*args, **kwargs)

    def _begin_episode(self, start: dict[str, Any] | None, observation: Any) -> None:
        self._start = start
        self._entries = bytearray()
        self._count = 0
        self._total_reward = 0.0
        self._observation = observation

    def _describe_start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        before = self._savable_attributes(_LARGE)
        generators = self._generators_in(self._adapter().attributes(self._env).keys() - {*before, *PARTS})
        if kwargs.get("seed") is not None:  # what the seed replaces may hold entropy
            generators = generators if self._resets else {}
            replaced = (*BASE, "ale") if self._is_atari else BASE
            before = {name: value for name, value in before.items() if name not in replaced}
        try:
            start = {"before": self._pack(dict(sorted(before.items()))), "call": serialize([args, kwargs])}
        except UnsupportedState as error:
            return {"error": f"the options of its last reset cannot be saved ({error}). {FRESH}"}
        return start | {"generators": self._pack(generators)}

    def _entry(self, action: Any) -> bytes:
        rng = self._generator_state()
        changed_rng = None if rng == self._rng else json.dumps(rng)  # a wrapper may have drawn on it
        return msgspec.msgpack.encode((encode_action(action), changed_rng))

    def _generator_state(self) -> Any:
        bits = getattr(vars(self._env).get("_np_random"), "bit_generator", None)
        return bits.state if type(bits) is np.random.PCG64 else None

    # Saving and loading.

    def save(self) -> dict[str, Any]:
        if self._missed_start:
            raise UnsupportedState("its episode began before it was wrapped. Apply Resumable before the first reset")
        saved = {
            "method": self.method,
            "resets": self._resets,
            "last": serialize(self._observation),
            "cut": self._truncate,
            "generators": self._pack(self._generators_in(self._hidden)),
        }
        if self.method == "fresh":
            return saved
        if getattr(self._env.spec, "nondeterministic", False):
            raise UnsupportedState(f"an exact resume is not possible: it is registered as nondeterministic. {FRESH}")
        if self._start and "error" in self._start:
            raise UnsupportedState(self._start["error"])
        return saved | {
            "now": self._pack(self._savable_attributes()),
            "start": self._start,
            "log": np.frombuffer(bytes(self._entries), np.uint8),
            "steps": self._count,
            "digest": self._digest(),
        }

    def load(self, saved: dict[str, Any] | None) -> None:
        if self.busy:
            return
        if saved is None:
            self._give_way_to_attributes()
            return
        if saved["method"] == "fresh" and self.method != "fresh":
            raise StateMismatch(f"the checkpoint does not hold its episode. {FRESH}")
        self._recording = True
        if self.method == "fresh":
            self._end_episode(saved)
        else:
            self._resume_episode(saved)
        self._unpack_generators(saved)
        self._resets = saved["resets"]
        self._missed_start = False

    def _give_way_to_attributes(self) -> None:
        if self.method != "auto":
            raise StateMismatch(f'it was saved from its attributes, so use method="auto", not {self.method!r}')
        self._recording = False if self._resets else None
        self._hidden = set()

    def _end_episode(self, saved: dict[str, Any]) -> None:
        if not self._resets and saved["resets"]:
            self.reset()  # to build its parts
        self._observation = deserialize(saved["last"])
        self._truncate = bool(saved["resets"])
        _logger.info("%s goes on with a fresh episode", type(self._env).__name__)

    def _resume_episode(self, saved: dict[str, Any]) -> None:
        if not self._resets and saved["resets"] > 1:
            self.reset()  # to build the parts that it had before its last reset
        self._begin_episode(None, None)
        if saved["start"]:
            self._replay(saved)
        self._unpack(saved["now"])

    def _replay(self, saved: dict[str, Any]) -> None:
        self._unpack(saved["start"]["before"])
        self._unpack_generators(saved["start"])
        args, kwargs = deserialize(saved["start"]["call"])
        self.reset(*args, **kwargs)
        for entry in msgspec.msgpack.decode(_LONG_ARRAY + saved["steps"].to_bytes(4) + saved["log"].tobytes()):
            if entry is not None:
                self._replay_step(*entry)
            elif self._env.render_mode is not None:
                self.render()
        if self._digest() != saved["digest"]:
            raise StateMismatch(
                f"an exact resume is not possible: replaying the episode of this {type(self._env).__name__} ended "
                "somewhere else than the saved run did. It depends on something besides its generator and its actions "
                f"(a clock, a network, a global generator, earlier episodes), or was built differently. {FRESH}"
            )
        self._start = saved["start"]

    def _replay_step(self, action: Any, changed_rng: str | None) -> None:
        if changed_rng is not None:
            self._env.np_random.bit_generator.state = json.loads(changed_rng)
        self.step(decode_action(action))

    def _digest(self) -> str:
        outcome = serialize([self._observation, self._total_reward])
        return xxhash.xxh3_128_hexdigest(outcome["structure"] + outcome["arrays"].tobytes())

    # The environment's attributes.

    @contextlib.contextmanager
    def _while_busy(self) -> Iterator[None]:
        before = self.busy
        self.busy = True
        try:
            yield
        finally:
            self.busy = before

    def _adapter(self) -> Any:
        return registry.adapter_for(type(self._env))

    def _savable_attributes(self, limit: float = math.inf) -> dict[str, Any]:
        """Return those that are within `limit` bytes, and note those that cannot be saved."""
        found = {}
        with self._while_busy():
            for name, value in self._adapter().attributes(self._env).items():
                if name in self._hidden or name in PARTS:
                    continue
                try:
                    if type(value) in SCALARS or _array_bytes(value) <= limit:
                        found[name] = value
                except UnsupportedState:
                    self._hidden.add(name)
        return found

    def _generators_in(self, names: set[str]) -> dict[str, Any]:
        """Return the random generators inside these attributes, which are hidden or large, by their paths."""
        own = vars(self._env)
        level = {name: own[name] for name in sorted(names) if name in own}
        seen = {id(self._env)}
        found = {}
        for _ in range(_GENERATOR_DEPTH):
            below = {}
            for path, value in level.items():
                if type(value) in SCALARS or id(value) in seen:
                    continue
                seen.add(id(value))
                if type(value) in _GENERATORS:
                    found[path] = value
                elif not (callable(value) or registry.is_service(type(value)) or inspect.ismodule(value)):
                    below.update({f"{path}.{name}": part for name, part in attributes(value).items()})
            level = below
        return found

    def _unpack_generators(self, saved: dict[str, Any]) -> None:
        if "generators" in saved:  # rlstash 0.1 did not store them
            paths, _ = saved["generators"]
            holders = {path.partition(".")[0] for path in paths}
            self._fill(saved["generators"], self._generators_in(holders))

    def _pack(self, values: dict[str, Any]) -> list[Any]:
        with self._while_busy():
            values = {_ITSELF: self._env} | values  # its parts may point back at it
            return [list(values), serialize(list(values.values()))]

    def _fill(self, packed: list[Any], own: dict[str, Any]) -> dict[str, Any]:
        """Restore what `_pack` gave into the values of the same names, and return the results."""
        names, serialized = packed
        own = {_ITSELF: self._env} | own
        with self._while_busy():
            values = deserialize(serialized, [own.get(name) for name in names], tree.IN_OWN_RUN.get())
        return {name: value for name, value in zip(names, values, strict=True) if name != _ITSELF}

    def _unpack(self, packed: list[Any]) -> None:
        values = self._fill(packed, self._savable_attributes())
        restored = {name: value for name, value in values.items() if name not in self._hidden}
        self._adapter().assign(self._env, restored)


def _saves_itself(env: Any, method: str) -> bool:
    """Say whether the environment has its own way to be saved. Raise if `method` cannot serve it."""
    adapter = registry.adapter_for(type(env))
    if not isinstance(adapter, Env):
        if method != "auto":
            raise ValueError(f"{type(env).__name__} is registered with get and set, so method={method!r} cannot apply")
        return True
    if method != "fresh" and not adapter.opaque and (why := why_inexact(type(env))):
        raise UnsupportedState(why)
    return adapter.opaque


def _array_bytes(value: object) -> int:
    return sum(blob.data.nbytes for blob in tree.capture(value).blobs)


def _copy(observation: Any) -> Any:
    """Wrappers and loops may write into what they are given."""
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)

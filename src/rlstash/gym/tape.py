"""The record of an episode, from which a simulator that cannot be saved is played back to where it was."""

import contextlib
import copy
import json
import logging
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

from rlstash import tree
from rlstash.errors import StateMismatch, UnsupportedState
from rlstash.gym.frozen import freeze, thaw
from rlstash.tree import adapters, nodes, registry
from rlstash.tree.adapters.gymnasium import BASE, FRESH, TAPE, Env, comes_from, why_inexact

_log = logging.getLogger("rlstash")
_LARGE = 1 << 20  # an attribute of more bytes is taken for a constant, and not copied at each reset


class Tape:
    """Records the episode of an innermost environment, whose `reset`, `step` and `render` it takes over.

    So it makes no difference which wrappers there are: a replay bypasses them, and they are saved as attributes.
    """

    def __init__(self, env: Any, method: str, running: bool) -> None:
        adapter = registry.adapter_for(type(env))
        self.self_saving = not isinstance(adapter, Env) or adapter.opaque
        if method != "auto" and not isinstance(adapter, Env):
            raise ValueError(f"{type(env).__name__} is registered with get and set, so method={method!r} cannot apply")
        if method != "fresh" and not self.self_saving and (why := why_inexact(env)):
            raise UnsupportedState(why)
        self.atari = comes_from(type(env), "ale_py.")
        if self.atari and (ale := adapters.module("ale_py")).stickiness(env.ale):
            ale.replayed[id(env.ale)] = self
            method = "replay" if method == "auto" else method
        previous = vars(env).get(TAPE)
        self.own: dict[str, Any] = previous.own if previous else {}
        for name in "reset", "step", "render":
            self.own.setdefault(name, getattr(env, name))
            setattr(env, name, getattr(self, name))
        setattr(env, TAPE, self)
        self.env, self.method = env, method
        self.recording: bool | None = None if method == "auto" else True  # None until the environment is looked at
        self.busy = False  # inside one of the environment's own methods, or looking at its attributes
        self.hidden: set[str] = set()  # attributes that cannot be saved
        self.missed = running  # the episode began before the tape did
        self.cut = False  # the next step ends the episode
        self.resets, self.steps, self.total = 0, 0, 0.0
        self.start: Any = None  # the reset's arguments, and the attributes from before it
        self.log = bytearray()  # one MessagePack entry for each step
        self.last: Any = None
        self.rng: Any = None

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def in_use(self) -> bool:
        if self.recording is None and not self.busy and not self.self_saving:
            self.visible()
        return self.busy or bool(self.hidden if self.recording is None else self.recording)

    def visible(self, limit: float = np.inf) -> dict[str, Any]:
        """The attributes that can be saved, and are within `limit` bytes."""
        found = {}
        adapter: Any = registry.adapter_for(type(self.env))
        with self.aside():
            for name, value in adapter.attributes(self.env).items():
                if name in self.hidden or name in BASE[2:]:
                    continue
                try:
                    if type(value) in nodes.SCALARS or sum(b.data.nbytes for b in tree.capture(value).blobs) <= limit:
                        found[name] = value
                except UnsupportedState:
                    self.hidden.add(name)
        return found

    def pack(self, values: dict[str, Any]) -> Any:
        with self.aside():
            return [list(values), freeze(list(values.values()))]

    def unpack(self, packed: Any) -> None:
        own, (names, value) = self.visible(), packed
        adapter: Any = registry.adapter_for(type(self.env))
        with self.aside():
            values = zip(names, thaw([own.get(name) for name in names], value), strict=True)
        adapter.assign(self.env, {name: value for name, value in values if name not in self.hidden})

    def generator(self) -> Any:
        bits = getattr(vars(self.env).get("_np_random"), "bit_generator", None)
        return bits.state if type(bits) is np.random.PCG64 else None

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        if self.busy or self.recording is False or (self.self_saving and not self.recording):
            return self.own["reset"](*args, **kwargs)
        start = None
        if self.method != "fresh":
            before = self.visible(_LARGE)
            if kwargs.get("seed") is not None:  # what the seed replaces may hold entropy
                before = {name: before[name] for name in before.keys() - {*BASE, "ale" * self.atari}}
            try:
                start = {"before": self.pack(dict(sorted(before.items()))), "call": freeze([args, kwargs])}
            except UnsupportedState as error:
                start = {"error": f"the options of its last reset cannot be saved ({error}). {FRESH}"}
        with self.aside():
            result = self.own["reset"](*args, **kwargs)
        self.start, self.log, self.last, self.rng = start, bytearray(), _copy(result[0]), self.generator()
        self.resets, self.steps, self.total, self.missed, self.cut = self.resets + 1, 0, 0.0, False, False
        if self.recording is None:
            self.recording = self.in_use()
        return result

    def step(self, action: Any) -> Any:
        if self.busy or self.recording is False or not self.resets:
            self.missed = self.missed or not (self.busy or self.resets)
            return self.own["step"](action)
        if self.cut:
            self.cut = False
            return _copy(self.last), 0.0, False, True, {}
        if self.start is not None:
            rng = self.generator()  # a wrapper may have drawn on it
            entry = msgspec.msgpack.encode((_encode(action), None if rng == self.rng else json.dumps(rng)))
        self.busy = True
        try:
            result = self.own["step"](action)
        finally:
            self.busy = False
        self.last = _copy(result[0])
        if self.start is not None:
            self.log += entry
            self.steps, self.total, self.rng = self.steps + 1, self.total + result[1], self.generator()
        return result

    def render(self, *args: Any, **kwargs: Any) -> Any:
        if self.recording and self.start is not None and not (self.busy or self.atari):
            self.log += msgspec.msgpack.encode(None)  # LunarLander's drawing removes bodies from its world
            self.steps += 1
        return self.own["render"](*args, **kwargs)

    def digest(self) -> str:
        outcome = freeze([self.last, self.total])
        return xxhash.xxh3_128_hexdigest(outcome["structure"] + outcome["arrays"].tobytes())

    def save(self) -> dict[str, Any]:
        if self.missed:
            raise UnsupportedState("its episode began before it was wrapped. Apply Resumable before the first reset")
        saved = {"method": self.method, "resets": self.resets, "last": freeze(self.last), "cut": self.cut}
        if self.method == "fresh":
            return saved
        if getattr(self.env.spec, "nondeterministic", False):
            raise UnsupportedState(f"an exact resume is not possible: it is registered as nondeterministic. {FRESH}")
        if self.start and "error" in self.start:
            raise UnsupportedState(self.start["error"])
        now, log = self.pack(self.visible()), np.frombuffer(bytes(self.log), np.uint8)
        return saved | {"now": now, "start": self.start, "log": log, "steps": self.steps, "digest": self.digest()}

    def load(self, saved: dict[str, Any] | None) -> None:
        if self.busy:
            return
        if saved is None:
            if self.method != "auto":
                raise StateMismatch(f'it was saved from its attributes, so use method="auto", not {self.method!r}')
            self.recording, self.hidden = None if not self.resets else False, set()
            return
        if saved["method"] == "fresh" and self.method != "fresh":
            raise StateMismatch(f"the checkpoint does not hold its episode. {FRESH}")
        self.recording = True
        if not self.resets and saved["resets"] > (self.method != "fresh"):
            self.reset()  # to build its parts
        if self.method == "fresh":
            self.last, self.cut = thaw(None, saved["last"]), bool(saved["resets"])
            _log.info("%s goes on with a fresh episode", type(self.env).__name__)
        else:
            self.start, self.log, self.steps, self.total, self.last = None, bytearray(), 0, 0.0, None
            if saved["start"]:
                self.replay(saved)
            self.unpack(saved["now"])
        self.resets, self.missed = saved["resets"], False

    def replay(self, saved: dict[str, Any]) -> None:
        self.unpack(saved["start"]["before"])
        args, kwargs = thaw(None, saved["start"]["call"])
        self.reset(*args, **kwargs)
        for entry in msgspec.msgpack.decode(b"\xdd" + saved["steps"].to_bytes(4) + saved["log"].tobytes()):  # an array
            if entry is None:
                if self.env.render_mode is not None:
                    self.render()
                continue
            if entry[1] is not None:
                self.env.np_random.bit_generator.state = json.loads(entry[1])
            self.step(_decode(entry[0]))
        if self.digest() != saved["digest"]:
            raise StateMismatch(
                f"an exact resume is not possible: replaying the episode of this {type(self.env).__name__} ended "
                "somewhere else than the saved run did. It depends on something besides its generator and its actions "
                f"(a clock, a network, a global generator, earlier episodes), or was built differently. {FRESH}"
            )
        self.start = saved["start"]


def _copy(observation: Any) -> Any:
    """Wrappers and loops may write into what they are given."""
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)


def _encode(action: Any) -> Any:
    """An action with its exact type, which can decide how an environment rounds."""
    if type(action) is int:
        return action
    if (type(action) is np.ndarray or isinstance(action, np.generic)) and action.dtype.kind in "biuf":
        return action.dtype.str, action.shape if type(action) is np.ndarray else None, action.tobytes()
    value = freeze(action)
    return value | {"arrays": value["arrays"].tobytes()}


def _decode(code: Any) -> Any:
    if isinstance(code, list):
        array = np.frombuffer(code[2], nodes.raw_dtype(code[0])).copy()
        return array[0] if code[1] is None else array.reshape(code[1])
    return code if isinstance(code, int) else thaw(None, code)

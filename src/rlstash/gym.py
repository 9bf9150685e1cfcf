"""Exact resume for Gymnasium environments whose state is out of reach: native simulators and worker processes."""

import contextlib
import copy
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import msgspec
import numpy as np
import xxhash

from rlstash import tree
from rlstash.errors import Error, StateMismatch, UnsupportedState
from rlstash.tree import adapters, nodes, registry
from rlstash.tree.adapters.gymnasium import BASE, FRESH, TAPE, Env, comes_from, why_inexact

__all__ = ["Resumable"]

_log = logging.getLogger("rlstash")
_LARGE = 1 << 20  # an attribute of more bytes is taken for a constant, and not copied at each reset


class Resumable(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):  # type: ignore[misc]
    """Lets a checkpoint hold an environment that lives in a worker process or has a native simulator.

    Put it anywhere among the wrappers, before the first `reset`. It changes nothing that the environment does.
    `method` says how the simulator gets back to where it was:

    - "auto": from its attributes if they can all be saved, and otherwise as "replay".
    - "replay": a restore plays the episode's actions again, and checks the outcome against a stored digest.
    - "fresh": it does not. The first step after a restore repeats the last observation with no reward and
      `truncated=True`, so the loop starts a new episode. For robots, networked games and BipedalWalker.
    """

    def __new__(cls, env: Any = None, *, method: str = "auto") -> Any:
        if method == "auto" and comes_from(type(env), "pettingzoo."):
            return env  # it is saved through its attributes
        return super().__new__(cls)

    def __init__(self, env: Any, *, method: str = "auto") -> None:
        if method not in ("auto", "replay", "fresh"):
            raise ValueError(f'method must be "auto", "replay" or "fresh", not {method!r}')
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"Resumable takes a single gymnasium.Env, not a {type(env).__name__}. "
                "For a vector environment, wrap each environment in the function that makes it"
            )
        gymnasium.utils.RecordConstructorArgs.__init__(self, method=method)
        gymnasium.Wrapper.__init__(self, env)
        self._rlstash_rng = tree.plain(tree.global_rng())
        self._attach()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()  # a copy of an EzPickle environment is a new one

    def _attach(self) -> None:
        base, method = self.unwrapped, self._saved_kwargs["method"]
        if TAPE not in vars(base) or method not in ("auto", vars(base)[TAPE].method):
            running = any(vars(layer).get("_has_reset") for layer in _chain(self))
            _Tape(base, method, running)

    # For worker processes. Look these up with `get_wrapper_attr` on the outermost environment, as `AsyncVectorEnv.call`
    # and `SubprocVecEnv.env_method` do: they then cover that whole chain, wrappers outside this one included.
    # Since an exception would end the worker, they *return* an `rlstash.Error`, which the parent must raise.

    @property
    def _rlstash_get_state(self) -> Callable[[], Any]:
        """`()` gives a plain value: `_get_state` of the outermost environment, and the process's global generators."""
        return functools.partial(_answer, self._get_worker, _outermost(self))

    @property
    def _rlstash_set_state(self) -> Callable[[Any], Any]:
        """`(value)` puts that back, and gives None."""
        return functools.partial(_answer, self._set_worker, _outermost(self))

    @property
    def _rlstash_fake_step(self) -> Callable[[Any, bool], None]:
        """`(observation, done)` is how the next `step` or `reset` answers, without reaching the environment."""
        return functools.partial(_fake_step, _outermost(self))

    def _rlstash_autoreset(self) -> bool | Error:
        """Whether an AsyncVectorEnv's worker will reset at its next step. It keeps that in a local variable."""
        found = next((names["autoreset"] for names in _callers() if "autoreset" in names), None)
        why = "a custom worker hides whether it is about to reset. Use same-step autoreset"
        return UnsupportedState(why) if found is None else bool(found)

    def _get_worker(self, env: Any) -> dict[str, Any]:
        # Generators that nothing has drawn on may hold entropy, which would make equal runs look different.
        now = tree.plain(tree.global_rng())
        return _get_state(env) | {"rng": {key: now[key] for key in now if now[key] != self._rlstash_rng.get(key)}}

    def _set_worker(self, env: Any, value: dict[str, Any]) -> None:
        _set_state(env, value)
        rng = tree.global_rng()
        registry.adapter_for(type(rng)).set(rng, copy.deepcopy(self._rlstash_rng | value.get("rng", {})))


def _get_state(env: Any) -> dict[str, Any]:
    """Any environment, with all that it wraps, as a plain value that shares nothing with it and holds no pickle.

    Pass the outermost wrapper. From another process, `Resumable._rlstash_get_state` finds that for you.
    """
    structure, blobs = tree.capture([env])
    starts, size = [0] * len(blobs), 0
    for index in sorted(range(len(blobs)), key=lambda index: -blobs[index].data.nbytes):  # large ones do not shift
        starts[index], size = size, size + blobs[index].data.nbytes
    raw = np.empty(size, np.uint8)
    for start, (_, data, _) in zip(starts, blobs, strict=True):
        if isinstance(data, np.ndarray):
            raw[start : start + data.nbytes] = data.reshape(-1).view(np.uint8)
            continue
        for low in range(0, data.nbytes, _LARGE):
            high = min(low + _LARGE, data.nbytes)
            raw[start + low : start + high] = data.read(low, high)
    return {"structure": msgspec.msgpack.encode([structure, starts]), "arrays": raw}


def _set_state(env: Any, value: dict[str, Any]) -> Any:
    """Put what `_get_state` gave into an environment that was built the same way. Returns it."""
    structure, starts = msgspec.msgpack.decode(value["structure"])
    raw = np.frombuffer(value["arrays"], np.uint8)

    def fill(requests: list[tuple[int, int, np.ndarray]]) -> None:
        for index, offset, out in requests:
            out.reshape(-1).view(np.uint8)[:] = raw[starts[index] + offset :][: out.nbytes]

    return tree.restore(structure, fill, [env])[0]


def _answer(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Error as error:
        return error


def _chain(env: Any) -> Iterator[Any]:
    yield env
    while isinstance(env, gymnasium.Wrapper):
        env = env.env
        yield env


def _callers() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame.f_locals


def _outermost(env: Any) -> Any:
    """`get_wrapper_attr` recurses from the outermost wrapper inwards, so during a look-up they are all on the stack."""
    for names in _callers():
        caller = names.get("self")
        if isinstance(caller, gymnasium.Wrapper) and any(layer is env for layer in _chain(caller)):
            env = caller
    return env


def _fake_step(env: Any, observation: Any, done: bool) -> None:
    own = {name: vars(env)[name] for name in ("step", "reset") if name in vars(env)}

    def once(*answer: Any) -> Any:
        del env.step, env.reset
        vars(env).update(own)
        return answer

    env.step, env.reset = lambda _: once(observation, 0.0, done, False, {}), lambda: once(observation, {})


class _Tape:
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
            return [list(values), _get_state(list(values.values()))]

    def unpack(self, packed: Any) -> None:
        own, (names, value) = self.visible(), packed
        adapter: Any = registry.adapter_for(type(self.env))
        with self.aside():
            values = zip(names, _set_state([own.get(name) for name in names], value), strict=True)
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
                start = {"before": self.pack(dict(sorted(before.items()))), "call": _get_state([args, kwargs])}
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
        outcome = _get_state([self.last, self.total])
        return xxhash.xxh3_128_hexdigest(outcome["structure"] + outcome["arrays"].tobytes())

    def save(self) -> dict[str, Any]:
        if self.missed:
            raise UnsupportedState("its episode began before it was wrapped. Apply Resumable before the first reset")
        saved = {"method": self.method, "resets": self.resets, "last": _get_state(self.last), "cut": self.cut}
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
            self.last, self.cut = _set_state(None, saved["last"]), bool(saved["resets"])
            _log.info("%s goes on with a fresh episode", type(self.env).__name__)
        else:
            self.start, self.log, self.steps, self.total, self.last = None, bytearray(), 0, 0.0, None
            if saved["start"]:
                self.replay(saved)
            self.unpack(saved["now"])
        self.resets, self.missed = saved["resets"], False

    def replay(self, saved: dict[str, Any]) -> None:
        self.unpack(saved["start"]["before"])
        args, kwargs = _set_state(None, saved["start"]["call"])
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
    value = _get_state(action)
    return value | {"arrays": value["arrays"].tobytes()}


def _decode(code: Any) -> Any:
    if isinstance(code, list):
        array = np.frombuffer(code[2], nodes.raw_dtype(code[0])).copy()
        return array[0] if code[1] is None else array.reshape(code[1])
    return code if isinstance(code, int) else _set_state(None, code)

"""`Resumable`, and the methods through which an AsyncVectorEnv's adapter reaches into a worker."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from rlstash import tree
from rlstash.errors import Error, UnsupportedState
from rlstash.gym.episode_log import EpisodeLog
from rlstash.gym.serialized import deserialize, serialize
from rlstash.tree import registry
from rlstash.tree.adapters.gymnasium import EPISODE_LOG, comes_from
from rlstash.tree.packed import in_passing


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
        self.__dict__.update(state)
        self._attach()  # a copy of an EzPickle environment is a new one

    def _attach(self) -> None:
        method = self._saved_kwargs["method"]
        log = vars(self.unwrapped).get(EPISODE_LOG)
        if log is None or method not in ("auto", log.method):
            running = any(vars(layer).get("_has_reset") for layer in _chain(self))
            EpisodeLog(self.unwrapped, method, running)  # the environment holds it

    # For worker processes. Look these up with `get_wrapper_attr` on the outermost environment, as `AsyncVectorEnv.call`
    # does: they then cover that whole chain, wrappers outside this one included.
    # Since an exception would end the worker, they *return* an `rlstash.Error`, which the parent must raise.

    @property
    def _rlstash_get_state(self) -> Callable[[], Any]:
        """`()` gives a plain value: the serialized outermost environment, and the process's global generators."""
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
        """Say whether an AsyncVectorEnv's worker will reset at its next step. It keeps that in a local variable."""
        found = next((names["autoreset"] for names in _callers() if "autoreset" in names), None)
        if found is None:
            return UnsupportedState("a custom worker hides whether it is about to reset. Use same-step autoreset")
        return bool(found)

    def _get_worker(self, env: Any) -> dict[str, Any]:
        # Generators that nothing has drawn on may hold entropy, which would make equal runs look different.
        now = tree.plain(tree.global_rng())
        used = {key: state for key, state in now.items() if state != self._rlstash_rng.get(key)}
        return serialize(env, in_passing()) | {"rng": used}

    def _set_worker(self, env: Any, value: dict[str, Any]) -> None:
        deserialize(value, env, in_passing())
        rng = tree.global_rng()
        registry.adapter_for(type(rng)).set(rng, copy.deepcopy(self._rlstash_rng | value.get("rng", {})))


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

    env.step = lambda _: once(observation, 0.0, done, False, {})
    env.reset = lambda: once(observation, {})
